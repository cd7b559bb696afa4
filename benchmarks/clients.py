"""Each server's own asyncio client, behind one kind of call."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from multiprocessing.shared_memory import SharedMemory

import aiohttp
import numpy as np
import tritonclient.grpc.aio as triton
from servers import Server
from workloads import Call, Measurement, Workload, measure

import batchline

Connect = Callable[[Server], contextlib.AbstractAsyncContextManager[Call]]
_STREAMING = ("stream", "engine")


async def load(
    connect: Connect, server: Server, workload: Workload, callers: int, seconds: float
) -> Measurement:
    async with connect(server) as call:
        return await measure(call, workload, callers, seconds)


def _names(model: str) -> tuple[str, str]:
    return ("TEXT", "EMBEDDING") if model.startswith("embed") else ("X", "Y")


def _options(number: int, deadline_option: str) -> dict:
    """An id, a parameter and a deadline of 20 s or more, which no other request has."""
    timeout_s = 20 + number / 1000
    return {"request_id": str(number), "parameters": {"n": number}, deadline_option: timeout_s}


def _check_id(answered: str, number: int) -> None:
    if answered != str(number):
        raise AssertionError(f"request {number} was answered with the id {answered!r}")


def through(client: batchline.AsyncClient) -> Call:
    async def call(model: str, x: np.ndarray, number: int | None) -> np.ndarray:
        source, target = _names(model)
        if number is not None:
            response = await client.infer(model, {source: x}, **_options(number, "timeout"))
            _check_id(response.id, number)
            return response[target]
        if model not in _STREAMING:
            return (await client.infer(model, {source: x}))[target]
        async with client.stream(model, {source: x}) as responses:
            return np.stack([response[target] async for response in responses])

    return call


@contextlib.asynccontextmanager
async def over_redis(server: Server) -> AsyncIterator[Call]:
    async with batchline.AsyncClient(server.redis) as client:
        yield through(client)


@contextlib.asynccontextmanager
async def over_grpc(server: Server) -> AsyncIterator[Call]:
    async with triton.InferenceServerClient(server.grpc) as client:

        async def call(model: str, x: np.ndarray, number: int | None) -> np.ndarray:
            source, target = _names(model)
            datatype = "BYTES" if x.dtype.hasobject else "FP32"
            inputs = [triton.InferInput(source, x.shape, datatype).set_data_from_numpy(x)]
            if number is not None:
                result = await client.infer(model, inputs, **_options(number, "client_timeout"))
                _check_id(result.get_response().id, number)
                return result.as_numpy(target)
            if model not in _STREAMING:
                return (await client.infer(model, inputs)).as_numpy(target)

            async def requests() -> AsyncIterator[dict]:
                yield {"model_name": model, "inputs": inputs}

            return np.stack([r.as_numpy(target) async for r, _ in client.stream_infer(requests())])

        yield call


@contextlib.asynccontextmanager
async def sorting(server: Server) -> AsyncIterator[Call]:
    """To the twin of Triton's `embed` that sorts its batch by length, and runs it in fours."""
    async with over_grpc(server) as call:
        yield lambda _model, x, number: call("embed_sorted", x, number)


@contextlib.asynccontextmanager
async def in_sequences(server: Server) -> AsyncIterator[Call]:
    """gRPC, with each call going on with a sequence that has no request under way."""
    async with (
        triton.InferenceServerClient(server.grpc) as client,
        contextlib.AsyncExitStack() as cleanup,
    ):
        resting: list[int] = []

        async def call(model: str, x: np.ndarray, _number: None) -> np.ndarray:
            inputs = [triton.InferInput("X", x.shape, "FP32").set_data_from_numpy(x)]
            starts = not resting
            sequence = 1 + secrets.randbits(62) if starts else resting.pop()
            if starts:
                ending = {"sequence_id": sequence, "sequence_end": True}
                cleanup.push_async_callback(client.infer, model, inputs, **ending)
            result = await client.infer(model, inputs, sequence_id=sequence, sequence_start=starts)
            resting.append(sequence)
            return result.as_numpy("Y")

        yield call


@contextlib.asynccontextmanager
async def over_system_shm(server: Server) -> AsyncIterator[Call]:
    """gRPC, with each input copied into a registered region that later requests use again."""
    async with (
        triton.InferenceServerClient(server.grpc) as client,
        contextlib.AsyncExitStack() as cleanup,
    ):
        free: list[SharedMemory] = []

        async def new_region(size: int) -> SharedMemory:
            region = SharedMemory(create=True, size=size)
            cleanup.callback(region.unlink)
            await client.register_system_shared_memory(region.name, f"/{region.name}", size)
            cleanup.push_async_callback(client.unregister_system_shared_memory, region.name)
            return region

        async def call(model: str, x: np.ndarray, _number: None) -> np.ndarray:
            region = free.pop() if free else await new_region(x.nbytes)
            region.buf[: x.nbytes] = x.data.cast("B")
            tensor = triton.InferInput("X", x.shape, "FP32")
            result = await client.infer(model, [tensor.set_shared_memory(region.name, x.nbytes)])
            free.append(region)
            return result.as_numpy("Y")

        yield call


@contextlib.asynccontextmanager
async def over_bare_http(server: Server) -> AsyncIterator[Call]:
    async with aiohttp.ClientSession(f"http://{server.http}", raise_for_status=True) as session:

        async def call(model: str, x: np.ndarray, _number: None) -> np.ndarray:
            body = x.item() if x.dtype.hasobject else x.tobytes()
            async with session.post(f"/{model}", data=body) as response:
                data = await response.read()
            if model == "stream":
                data = bytes.fromhex(data.decode().replace("data:", ""))
            return np.frombuffer(data, np.float32)

        yield call
