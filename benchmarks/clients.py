"""Each server's own asyncio client, behind one kind of call."""

import contextlib
from collections.abc import AsyncIterator

import aiohttp
import numpy as np
import tritonclient.grpc.aio as triton
from workloads import Call

import batchline


def _names(model: str) -> tuple[str, str]:
    return ("TEXT", "EMBEDDING") if model.startswith("embed") else ("X", "Y")


def through(client: batchline.AsyncClient) -> Call:
    async def call(model: str, x: np.ndarray) -> np.ndarray:
        source, target = _names(model)
        if model != "stream":
            return (await client.infer(model, {source: x}))[target]
        async with client.stream(model, {source: x}) as responses:
            return np.stack([response[target] async for response in responses])

    return call


@contextlib.asynccontextmanager
async def over_redis(url: str) -> AsyncIterator[Call]:
    async with batchline.AsyncClient(url) as client:
        yield through(client)


@contextlib.asynccontextmanager
async def over_grpc(address: str) -> AsyncIterator[Call]:
    async with triton.InferenceServerClient(address) as client:

        async def call(model: str, x: np.ndarray) -> np.ndarray:
            source, target = _names(model)
            datatype = "BYTES" if x.dtype.hasobject else "FP32"
            inputs = [triton.InferInput(source, x.shape, datatype).set_data_from_numpy(x)]
            if model != "stream":
                return (await client.infer(model, inputs)).as_numpy(target)

            async def requests() -> AsyncIterator[dict]:
                yield {"model_name": model, "inputs": inputs}

            return np.stack([r.as_numpy(target) async for r, _ in client.stream_infer(requests())])

        yield call


@contextlib.asynccontextmanager
async def over_bare_http(address: str) -> AsyncIterator[Call]:
    async with aiohttp.ClientSession(f"http://{address}", raise_for_status=True) as session:

        async def call(model: str, x: np.ndarray) -> np.ndarray:
            body = x.item() if x.dtype.hasobject else x.tobytes()
            async with session.post(f"/{model}", data=body) as response:
                data = await response.read()
            if model == "stream":
                data = bytes.fromhex(data.decode().replace("data:", ""))
            return np.frombuffer(data, np.float32)

        yield call
