"""Starts each server, and says where it listens."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

BATCHLINE, RELEASE, TRITON, MOSEC = "Batchline", "Batchline 0.1.0", "Triton", "mosec"
TWO_INSTANCES = "Batchline, two instances of one thread"
ONE_STREAM = "Batchline, one stream a pass"
#: What a server's processes do. The main process is `serve`, or all of Triton but its models.
ROLES = ["gateway", "Redis", "coordinator", "instances", "main process"]
COMMAND = [sys.executable, "-m", "batchline"]
_HERE = Path(__file__).parent
_RELEASE_COMMIT = "75422142025226b93bccb32460ad8c1f123a7d78"
_ENVIRONMENT = {
    # Keeps glibc from handing large buffers back to the kernel after each request.
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "268435456",
    "ORT_DISABLE_TELEMETRY": "1",
}
_FREE_PORTS = [f"--{protocol}-port=0" for protocol in ("http", "grpc", "metrics")]


class Server(NamedTuple):
    pid: int
    http: str = ""
    grpc: str = ""
    redis: str = ""
    #: What makes a Python process import the client of this server's release.
    client_env: Mapping[str, str] = {}


@contextlib.contextmanager
def batchline_role(scratch: Path, *arguments: object, **env: str) -> Iterator[Server]:
    with _running([*COMMAND, *arguments], scratch, **env) as (process, log):
        # The lines that it prints when it is ready come in one write.
        places = dict(line.split() for line in process.stdout.read1().decode().splitlines())
        if "ready" not in places:
            raise RuntimeError(f"Batchline did not start:\n{log.read_text()}")
        yield Server(process.pid, places.get("http", ""), places.get("grpc", ""), places["ready"])


def batchline(
    repository: Path, scratch: Path, *flags: str, **env: str
) -> contextlib.AbstractContextManager:
    """With its default durability: an append-only file, synced once a second."""
    return batchline_role(scratch, "serve", repository, *_FREE_PORTS, *flags, **env)


def checkout(commit: str, scratch: Path) -> dict[str, str]:
    """Unpacks a commit of the project, and returns the environment in which Python imports it."""
    archive = subprocess.check_output(["git", "archive", "--format=zip", commit], cwd=_HERE.parent)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(source := scratch / "release")
    for folder in {path.parent for path in source.glob("*/__init__.py")} - {source / "batchline"}:
        folder.rename(source / "batchline" / folder.name)
    return {"PYTHONPATH": str(source)}


@contextlib.contextmanager
def release(repository: Path, scratch: Path) -> Iterator[Server]:
    """The last release, from the project's history, on this environment's libraries."""
    env = checkout(_RELEASE_COMMIT, scratch)
    with batchline_role(scratch, "serve", repository, *_FREE_PORTS, "--gateway=0", **env) as server:
        yield server._replace(client_env=env)


@contextlib.contextmanager
def triton(repository: Path, scratch: Path) -> Iterator[Server]:
    http, grpc, metrics = _free_ports(3)
    command = [_HERE / "run-triton", repository, http, "--grpc-port", grpc]
    with _running([*command, "--metrics-port", metrics], scratch) as running:
        _await(f"http://127.0.0.1:{http}/v2/health/ready", *running)
        yield Server(running[0].pid, f"127.0.0.1:{http}", f"127.0.0.1:{grpc}")


@contextlib.contextmanager
def mosec(scratch: Path, delay_us: int, embed_files: Path | None = None) -> Iterator[Server]:
    [port] = _free_ports(1)
    command = [sys.executable, _HERE / "mosec_server.py", "--address", "127.0.0.1", "--port", port]
    env = {"QUEUE_DELAY_US": str(delay_us)} | (
        {"EMBED_FILES": str(embed_files)} if embed_files else {}
    )
    with _running(
        [*command, "--timeout", 60_000, "--log-level", "error"], scratch, **env
    ) as running:
        _await(f"http://127.0.0.1:{port}/", *running)
        yield Server(running[0].pid, f"127.0.0.1:{port}")


def cpu_s_by_role(server: Server) -> Counter[str]:
    main = psutil.Process(server.pid)
    used = Counter({"main process": sum(main.cpu_times()[:4])})
    for child in main.children():
        for process in (child, *child.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):  # Redis forks to rewrite its log.
                used[_role(child)] += sum(process.cpu_times()[:4])
    return used


def _role(process: psutil.Process) -> str:
    if process.name().startswith(("redis", "valkey")):
        return "Redis"
    if process.name() == "mosec":
        return "gateway"
    return next((word for word in process.cmdline() if word in ROLES), "instances")


def _await(url: str, process: subprocess.Popen, log: Path) -> None:
    while process.poll() is None:
        with contextlib.suppress(OSError), urllib.request.urlopen(url):
            return
        time.sleep(0.2)
    raise RuntimeError(f"{process.args[:2]} did not start:\n{log.read_text()}")


@contextlib.contextmanager
def _running(
    command: Sequence[object], scratch: Path, **env: str
) -> Iterator[tuple[subprocess.Popen, Path]]:
    scratch.mkdir(exist_ok=True)
    with (log := scratch / "server.log").open("a") as errors:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=scratch,
            env=os.environ | _ENVIRONMENT | env,
            stdout=subprocess.PIPE,
            stderr=errors,
        )
    try:
        yield process, log
    finally:
        _stop(process)


def _stop(process: subprocess.Popen) -> None:
    """Triton sometimes gives up on a model's process as it exits, and leaves that one behind."""
    children = (
        psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    )
    process.send_signal(signal.SIGINT)
    process.wait()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.stdout.close()


def _free_ports(count: int) -> list[int]:
    """All are held at once, or the system could give the same one twice."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]
