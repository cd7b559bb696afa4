"""One `ModelStreamInfer` call, which carries any number of requests for any models."""

import asyncio
import contextlib
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from ...core.errors import BatchlineError, Unavailable
from .. import statuses
from ..calls import Answer, Call
from ..inference import Inference
from ..waits import Waits
from . import codec

#: With this many requests unfinished, the stream is not read, and so its client waits.
_MAX_OPEN_REQUESTS = 4096


class InferStream:
    """Requests enter their queues in the order in which they came. Those of models that are not
    decoupled are also answered in that order. Ending the call cancels all that are unfinished.
    """

    def __init__(self, inference: Inference, waits: Waits, context: Any) -> None:
        self._inference, self._waits, self._context = inference, waits, context
        self._room = asyncio.Semaphore(_MAX_OPEN_REQUESTS)
        self._writing = asyncio.Lock()
        metadata = codec.metadata(context)
        self._traceparent = metadata.get("traceparent")
        #: The client wants the first error to end the call, as its status.
        self._ends_at_error = metadata.get("triton_grpc_error") == "true"

    async def run(self) -> None:
        """Raises `BatchlineError` if the gateway stops, or an error is to end the call."""
        read_all = False
        try:
            async with asyncio.TaskGroup() as tasks, self._waits.until(None):
                await self._read(tasks)
                read_all = True
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if not read_all:
            raise Unavailable(
                "the gateway is stopping; send what has had no answer on a new stream"
            )

    async def _read(self, tasks: asyncio.TaskGroup) -> None:
        last: asyncio.Task[None] | None = None
        while (
            await self._room.acquire()
            and (request := await self._context.read()) is not grpc.aio.EOF
        ):
            try:
                call = await self._inference.open(
                    request.model_name, request.model_version, self._traceparent
                )
                with self._inference.decoding(call):
                    wants_empty_final = codec.decode(call, request)
            except BatchlineError as error:
                task = last = tasks.create_task(self._reply(request.id, error, last))
            else:
                if call.config.decoupled:
                    task = tasks.create_task(self._stream(call, wants_empty_final))
                else:
                    task = last = tasks.create_task(self._infer(call, last))
            task.add_done_callback(lambda _: self._room.release())

    async def _infer(self, call: Call, after: "asyncio.Task[None] | None") -> None:
        outcome: Answer | BatchlineError
        try:
            outcome = await self._inference.infer(call)
        except BatchlineError as error:
            outcome = error
        await self._reply(call.id, outcome, after)

    async def _stream(self, call: Call, wants_empty_final: bool) -> None:
        try:
            async with contextlib.aclosing(self._inference.stream(call)) as answers:
                async for answer in answers:
                    if wants_empty_final or not answer.is_bare_end:
                        await self._reply(call.id, answer)
        except BatchlineError as error:
            await self._reply(call.id, error)

    async def _reply(
        self,
        request_id: str,
        outcome: Answer | BatchlineError,
        after: "asyncio.Task[None] | None" = None,
    ) -> None:
        if after is not None and not after.done():
            await asyncio.wait([after])
        message, final = service_pb2.ModelStreamInferResponse(), True
        if isinstance(outcome, Answer):
            codec.encode(outcome, message.infer_response)
            final = outcome.final
        elif self._ends_at_error:
            raise outcome
        else:
            message.error_message, message.infer_response.id = statuses.message(outcome), request_id
        message.infer_response.parameters["triton_final_response"].bool_param = final
        async with self._writing:
            await self._context.write(message)
