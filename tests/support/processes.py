"""Real servers and real roles, each in a process that the test owns."""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import redis

from batchline.broker.connection.embedded import find_server

from . import PATIENCE_S, eventually
from .template import fork_role, nursery

COMMAND = [sys.executable, "-P", "-m", "batchline"]
_QUICK_START = str(Path(__file__).with_name("quick_start"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clean_environment(**more):
    """Ports are picked freely, so that no test depends on what else the machine runs."""
    ports = {f"BATCHLINE_{protocol}_PORT": "0" for protocol in ("HTTP", "GRPC", "METRICS")}
    dropped = ("BATCHLINE_", "OTEL_", "PYTHONDONTWRITEBYTECODE")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
    env = kept | ports | more
    return env | {
        "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), _QUICK_START]))
    }


class RedisServer:
    def __init__(self, directory, *options):
        self._directory, self._options = directory, options
        for _ in range(5):  # Something else can take a free port before the server does.
            self.port = free_port()
            self.url = f"redis://127.0.0.1:{self.port}"
            self.connection = redis.Redis.from_url(self.url, protocol=2)
            if self.start():
                return
        raise AssertionError("Redis would not start")

    def start(self):
        command = [find_server(), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [*command, *self._options], cwd=self._directory, stdout=subprocess.DEVNULL
        )
        eventually(lambda: self.process.poll() is not None or self._answers(), "Redis")
        return self.process.poll() is None

    def stop(self):
        self.process.terminate()
        self.process.wait()
        self.connection.close()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.connection.ping()


class Role:
    """A `batchline` command, with its output in a file. `forked` is explained in template/."""

    def __init__(self, arguments, cwd, command=COMMAND, env=None, *, forked=False):
        self._log = Path(cwd, f"{arguments[0]}-{os.urandom(3).hex()}.log")
        words, env = list(map(str, arguments)), clean_environment(**env or {})
        with self._log.open("w") as output:
            if forked:
                self.process = fork_role(words, cwd, env, output)
            else:
                streams = {"stdout": output, "stderr": output}
                self.process = subprocess.Popen(
                    [*command, *words], cwd=cwd, env=env, start_new_session=True, **streams
                )

    @property
    def output(self):
        return self._log.read_text()

    def ready(self, patience_s=PATIENCE_S):
        def look():
            ended = self.process.poll() is not None
            found = re.search(r"^ready (\S+)\n", self.output, re.MULTILINE)
            assert found or not ended, self.output
            return found

        self.url = eventually(look, "the role to be ready", patience_s)[1]
        return self

    def listens(self, protocol):
        """The `host:port` of a gateway's `http`, `grpc` or `metrics`."""
        return re.search(rf"^{protocol} (\S+)$", self.output, re.MULTILINE)[1]

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *itertools.filterfalse(_is_nursery, parent.children(recursive=True))]

    def signal_all(self, number):
        """Every process but an embedded Redis, which has a session of its own."""
        groups = {}
        for process in self.family():
            with contextlib.suppress(ProcessLookupError):
                groups[os.getpgid(process.pid)] = os.getsid(process.pid)
        for group in (group for group, session in groups.items() if session == self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            family = self.family()
            self.signal_all(signal.SIGKILL)
            self.wait()
            eventually(lambda: all(map(is_gone, family)), "the role's children to die")


def _is_nursery(process):
    """One that has ended since it was listed may have been."""
    try:
        return process.name() == nursery.NAME
    except psutil.NoSuchProcess:
        return True


def is_gone(process):
    """A process shows as a zombie once its main thread ends. Any other keeps its sockets open."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return not process.is_running() or (is_zombie and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True


def run_cli(*arguments, cwd, command=COMMAND, env=None):
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env=clean_environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


#: A model's side of a `Gate`, to `exec` where `parameters` are those of a request.
WAIT_AT_GATE = """
if gate := parameters.get("gate"):
    pathlib.Path(own := gate + str(os.getpid())).write_text(str(os.getpid()))
    os.replace(own, gate + ".entered")
    while not os.path.exists(gate):
        time.sleep(0.005)
"""


class Gate:
    """Holds a model inside a call, so that a test can line requests up behind it."""

    def __init__(self, path):
        self._path = path
        self.parameters = {"gate": str(path)}

    def entered(self):
        """Waits for a call to arrive, and returns its process's id."""
        mark = Path(f"{self._path}.entered")
        eventually(mark.exists, "the model to be called")
        pid = int(mark.read_text())
        mark.unlink()
        return pid

    def saw_cancellation(self):
        return eventually(Path(f"{self._path}.cancelled").exists, "the model to see a cancellation")

    def open(self):
        self._path.touch()
