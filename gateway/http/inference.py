"""The HTTP routes that run a model while the caller waits. Hanging up cancels the request."""

import contextlib

from aiohttp import web

from ...core.errors import BatchlineError
from .. import statuses
from ..calls import Answer, Call
from ..inference import Inference
from . import bodies, generate_codec, infer_codec
from .base import MODEL_PATHS, event, event_stream, model_of, tensor_response
from .json_values import dump


class InferenceRoutes:
    """Serves `/infer`, `/generate` and `/generate_stream`, each named by its method."""

    def __init__(self, inference: Inference, limits: bodies.Limits) -> None:
        self._inference, self._limits = inference, limits

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{path}/{handler.__name__}", handler)
            for path in MODEL_PATHS
            for handler in (self.infer, self.generate, self.generate_stream)
        ]

    async def read_call(self, request: web.Request) -> tuple[Call, infer_codec.Encoding]:
        call = await self._inference.open(*model_of(request), request.headers.get("traceparent"))
        with self._inference.decoding(call):
            json_size = bodies.json_size(request)
            body = await bodies.read_body(request, self._limits, json_size)
            return call, infer_codec.decode(call, body, json_size)

    async def infer(self, request: web.Request) -> web.Response:
        call, encoding = await self.read_call(request)
        answer = await self._inference.infer(call)
        return await tensor_response(request, *infer_codec.encode(answer, encoding))

    async def generate(self, request: web.Request) -> web.Response:
        call = await self._read_generate(request)
        if call.config.decoupled:
            answer = await self._only_answer(call)
        else:
            answer = await self._inference.infer(call)
        return await tensor_response(request, generate_codec.encode(answer))

    async def generate_stream(self, request: web.Request) -> web.StreamResponse:
        """An error that comes first sets the status. A later one is the last event."""
        call, response = await self._read_generate(request), event_stream()
        try:
            async with contextlib.aclosing(self._inference.stream(call)) as answers:
                async for answer in answers:
                    data = None if answer.is_bare_end else generate_codec.encode(answer)
                    await response.prepare(request)
                    if data:
                        await response.write(event(data))
        except BatchlineError as error:
            if not response.prepared:
                raise
            await response.write(event(dump({"error": statuses.message(error)})))
        return response

    async def _read_generate(self, request: web.Request) -> Call:
        call = await self._inference.open(*model_of(request), request.headers.get("traceparent"))
        with self._inference.decoding(call):
            generate_codec.decode(call, await bodies.read_body(request, self._limits))
        return call

    async def _only_answer(self, call: Call) -> Answer:
        found: list[Answer] = []
        async with contextlib.aclosing(self._inference.stream(call)) as answers:
            async for answer in answers:
                if not answer.is_bare_end:
                    found.append(answer)
                if len(found) > 1:
                    break
        if len(found) != 1:
            count = "more than one" if found else "none"
            raise call.invalid(
                f"/generate needs one response but got {count}; use /generate_stream"
            )
        return found[0]
