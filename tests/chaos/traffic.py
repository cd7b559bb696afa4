"""Callers of every kind. Each notes what it sent and what came back, and judges nothing."""

import asyncio
import contextlib
import functools
import itertools
import struct
import time
import traceback
from dataclasses import dataclass, field

import aiohttp
import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

import batchline

#: A call that has no final response after this long counts as lost.
PATIENCE_S = 90
#: The longest that a caller rests between its calls while traffic is to be quiet.
QUIET_S = 0.5
#: Enough for an input to go by reference.
_LARGE_LENGTH = 2**14
#: One count for all runs, since several may use one Redis in turn.
_NUMBERS = itertools.count(1)
_ERRORS_AS_STATUS = [("triton_grpc_error", "true")]
_RECONNECT_SOON = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


@dataclass
class Call:
    id: str
    model: str
    x: list[int]
    #: For a request of a sequence, a number that only that sequence has.
    sequence: int | None = None
    values: list[int] = field(default_factory=list)
    #: `ok`, or an error's code and message. None while there is no final response.
    ending: str | None = None
    sent_s: float = field(default_factory=time.monotonic)
    ended_s: float = 0.0
    #: The right `values`, for a model of a feature. With several, the call is a stream.
    expected: list[int] | None = None


class Traffic:
    def __init__(self, fleet, random):
        self._url, self._grpc_port, self.random = fleet.redis.url, fleet.grpc_port, random
        self.gateway_url, self._features = f"http://127.0.0.1:{fleet.http_port}", fleet.features
        self._models_url = f"{self.gateway_url}/v2/models"
        self._free_sequence_ids = []
        self.calls, self.complaints = [], []

    async def run(self, is_enough, is_quiet):
        async with (
            batchline.AsyncClient(self._url) as client,
            aiohttp.ClientSession() as http,
            grpc.aio.insecure_channel(f"127.0.0.1:{self._grpc_port}", _RECONNECT_SOON) as channel,
        ):
            self.client, self.http = client, http
            self._grpc = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            # With one request, because grpc.aio reports a stream's failed write as INTERNAL.
            self._stream_infer = channel.unary_stream(
                "/inference.GRPCInferenceService/ModelStreamInfer",
                service_pb2.ModelInferRequest.SerializeToString,
                service_pb2.ModelStreamInferResponse.FromString,
            )
            callers = {
                self._infer: 12,
                self._burst: 2,
                self._large: 3,
                self._job: 8,
                self._http_job: 4,
                self._http_infer: 4,
                self._grpc_infer: 3,
                self._grpc_stream: 2,
                self._stream: 8,
                self._sequence: 12,
            }
            callers |= {functools.partial(self._use, each): each.callers for each in self._features}

            async def repeat(caller):
                while not is_enough():
                    await caller()
                    if is_quiet():
                        await asyncio.sleep(self.random.uniform(0, QUIET_S))

            await asyncio.gather(*(repeat(c) for c, count in callers.items() for _ in range(count)))

    async def _use(self, feature):
        try:
            async with asyncio.timeout(2 * PATIENCE_S):
                await feature.call(self)
        except Exception:
            self.complaints.append(f"{type(feature).__name__}: {traceback.format_exc(limit=-3)}")
            await asyncio.sleep(QUIET_S)

    async def _infer(self):
        call = self.new(["affine", "twice"] * 4 + ["calling"])
        await self.note(call, self._ask(call))

    async def _burst(self):
        """Requests that leave together, and so may share entries. Some are large only together."""
        models = [self.random.choice(["affine", "twice", "light", "lightly"])]
        calls = [self.new(models) for _ in range(self.random.randrange(2, 17))]
        length = self.random.choice([1, _LARGE_LENGTH // 8])
        asked = [self._ask(call, np.full(length, call.x[0], np.int32)) for call in calls]
        await asyncio.gather(*map(self.note, calls, asked))

    async def _large(self):
        call = self.new(["affine", "twice"])
        await self.note(call, self._ask(call, np.full(_LARGE_LENGTH, call.x[0], np.int32)))

    async def _job(self):
        async def ask():
            job = await self.client.submit(call.model, {"X": [call.x]}, request_id=call.id)
            call.values += (await job.result())["Y"].ravel().tolist()

        call = self.new(["affine", "twice"])
        await self.note(call, ask())

    async def _http_job(self):
        async def insist(method, path, body=None):
            while True:
                try:
                    async with self.http.request(
                        method, f"{self._models_url}/{path}", json=body
                    ) as reply:
                        if reply.status != 503:
                            return await reply.json()
                except aiohttp.ClientError:
                    pass
                await asyncio.sleep(0.1)

        async def ask():
            tensor = {"name": "X", "datatype": "INT32", "shape": [1, 1], "data": call.x}
            report = await insist("POST", f"{call.model}/jobs", {"id": call.id, "inputs": [tensor]})
            while "error" not in report and "outputs" not in report:
                report = await insist("GET", f"{call.model}/jobs/{call.id}?wait=5")
            if "error" in report:
                raise batchline.BatchlineError(f"over HTTP: {report}")
            call.values += report["outputs"][0]["data"]

        call = self.new(["affine", "twice"])
        await self.note(call, ask())

    async def _http_infer(self):
        """A request ends with its gateway or its connection, so it is sent again as a new one."""

        async def ask():
            tensor = {"name": "X", "datatype": "INT32", "shape": [1, 1], "data": call.x}
            url = f"{self._models_url}/{call.model}/infer"
            while True:
                with contextlib.suppress(aiohttp.ClientConnectionError):
                    body = {"id": call.id, "inputs": [tensor]}
                    async with self.http.post(url, json=body) as reply:
                        if reply.status != 503:
                            report = await reply.json()
                            break
                call.id = f"r{next(_NUMBERS)}"
                await asyncio.sleep(0.1)
            if report.get("id") != call.id:
                raise batchline.BatchlineError(f"over HTTP: {report}")
            call.values += report["outputs"][0]["data"]

        call = self.new(["affine", "twice"])
        await self.note(call, ask())

    async def _grpc_infer(self):
        async def send(request):
            yield await self._grpc.ModelInfer(request)

        call = self.new(["affine", "twice"])
        await self.note(call, self._ask_by_grpc(call, send))

    async def _grpc_stream(self):
        async def send(request):
            async for message in self._stream_infer(request, metadata=_ERRORS_AS_STATUS):
                yield message.infer_response

        call = self.new(["count", "counted"])
        call.x.append(self.random.randrange(12))
        await self.note(call, self._ask_by_grpc(call, send))

    async def _ask_by_grpc(self, call, send):
        """A call ends with its gateway or its connection, so it is sent again as a new one."""
        tensor = {"name": "X", "datatype": "INT32", "shape": [1, len(call.x)]}
        tensor["contents"] = {"int_contents": call.x}
        while True:
            request = service_pb2.ModelInferRequest(
                model_name=call.model, id=call.id, inputs=[tensor]
            )
            try:
                async for response in send(request):
                    if response.id != call.id:
                        raise batchline.BatchlineError(f"over gRPC: {response}")
                    call.values += struct.unpack("<i", response.raw_output_contents[0])
                return
            except grpc.aio.AioRpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise batchline.BatchlineError(f"over gRPC: {error}") from None
            call.id, call.values = f"r{next(_NUMBERS)}", []
            await asyncio.sleep(0.1)

    async def _stream(self):
        async def ask():
            if self.random.random() < 0.3:
                job = await self.client.submit(call.model, {"X": [call.x]}, request_id=call.id)
                responses = job.stream()
            else:
                responses = self.client.stream(call.model, {"X": [call.x]}, request_id=call.id)
            async with responses:
                async for response in responses:
                    call.values.append(response["Y"].item())

        call = self.new(["count", "counted"])
        call.x.append(self.random.randrange(12))
        await self.note(call, ask())

    async def _sequence(self):
        """All at once or one by one. It is sent to its end, even after an error.

        Its id has just been used, so a stale step of the sequence before would land in it.
        """
        model, length = self.random.choice(["fold", "folded"]), self.random.randrange(1, 9)
        sequence, pipelined, asked = next(_NUMBERS), self.random.random() < 0.5, []
        sequence_id = self._free_sequence_ids.pop() if self._free_sequence_ids else sequence
        for position in range(length):
            call = self.new([model])
            call.sequence = sequence
            place = {"sequence_start": position == 0, "sequence_end": position == length - 1}
            asked.append(
                asyncio.create_task(
                    self.note(call, self._ask(call, sequence_id=sequence_id, **place))
                )
            )
            if not pipelined:
                await asked[-1]
        await asyncio.wait(asked)
        self._free_sequence_ids.append(sequence_id)

    async def _ask(self, call, row=None, **options):
        inputs = {"X": [call.x] if row is None else row[np.newaxis]}
        response = await self.client.infer(call.model, inputs, request_id=call.id, **options)
        call.values += response["Y"].ravel().tolist()

    def new(self, models):
        x = [self.random.randrange(10**6)]
        self.calls.append(Call(f"r{next(_NUMBERS)}", self.random.choice(models), x))
        return self.calls[-1]

    async def note(self, call, asking):
        try:
            async with asyncio.timeout(PATIENCE_S):
                await asking
            call.ending = "ok"
        except batchline.BatchlineError as error:
            call.ending = f"{error.code}: {error}"
        except TimeoutError:
            pass
        call.ended_s = time.monotonic()
