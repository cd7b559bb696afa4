"""Starts each server, and calls it through its own asyncio client."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

import numpy as np
import tritonclient.grpc.aio as triton
from tritonclient.utils import InferenceServerException

import batchline

Call = Callable[[str, np.ndarray], Awaitable[np.ndarray]]

# Keeps glibc from handing large buffers back to the kernel after each request.
_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "268435456"}
_LOG = "server.log"


@contextlib.asynccontextmanager
async def batchline_client(repository: Path, scratch: Path) -> AsyncIterator[batchline.AsyncClient]:
    """With its default durability: an append-only file, synced once a second."""
    command = [sys.executable, "-m", "batchline", "serve", str(repository)]
    with _running(command, scratch) as process:
        words = (await asyncio.to_thread(process.stdout.readline)).split()
        if words[:1] != ["ready"]:
            raise RuntimeError(f"Batchline did not start:\n{(scratch / _LOG).read_text()}")
        async with batchline.AsyncClient(words[1]) as client:
            yield client


def caller(client: batchline.AsyncClient) -> Call:
    async def call(model: str, x: np.ndarray) -> np.ndarray:
        return (await client.infer(model, {"X": x}))["Y"]

    return call


@contextlib.asynccontextmanager
async def batchline_server(repository: Path, scratch: Path) -> AsyncIterator[Call]:
    async with batchline_client(repository, scratch) as client:
        yield caller(client)


@contextlib.asynccontextmanager
async def triton_server(repository: Path, scratch: Path) -> AsyncIterator[Call]:
    http, grpc = _free_port(), _free_port()
    command = [str(Path(__file__).parent / "run-triton"), str(repository), str(http)]
    command += ["--grpc-port", str(grpc), "--metrics-port", str(_free_port())]
    with _running(command, scratch) as process:
        while not await _triton_is_ready(grpc):
            if process.poll() is not None:
                raise RuntimeError(f"Triton did not start:\n{(scratch / _LOG).read_text()}")
            await asyncio.sleep(0.2)
        async with triton.InferenceServerClient(f"127.0.0.1:{grpc}") as client:

            async def call(model: str, x: np.ndarray) -> np.ndarray:
                tensor = triton.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)
                return (await client.infer(model, [tensor])).as_numpy("Y")

            yield call


SERVERS = {"Triton": triton_server, "Batchline": batchline_server}


async def _triton_is_ready(port: int) -> bool:
    try:
        async with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            return await client.is_server_ready()
    except InferenceServerException:
        return False


@contextlib.contextmanager
def _running(command: list[str], scratch: Path) -> Iterator[subprocess.Popen]:
    with (scratch / _LOG).open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=scratch,
            env=os.environ | _ENVIRONMENT,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGINT)  # SIGKILL would leave Triton's model processes behind.
        process.communicate()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
