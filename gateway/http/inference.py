"""The HTTP routes that run a model while the caller waits. Hanging up cancels the request."""

import contextlib

from ...core.errors import BatchlineError
from .. import statuses
from ..calls import Answer, Call
from ..inference import AnswerOrError, Inference
from . import generate_codec, infer_codec
from .exchange import Exchange, ReplyCoroutine
from .json_values import dump
from .replies import Reply, error_reply, event, tensor_reply
from .routes import MODEL, Route


class InferenceRoutes:
    """Serves `/infer`, `/generate` and `/generate_stream`."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{MODEL}/infer", self._infer, may_be_binary=True),
            Route("POST", f"{MODEL}/generate", self._generate),
            Route("POST", f"{MODEL}/generate_stream", self._generate_stream),
        ]

    async def _open_call(self, exchange: Exchange) -> Call:
        target = exchange.target
        return await self._inference.open(
            target.model, target.version, target.traceparent, target.caller
        )

    def _decode(self, call: Call, exchange: Exchange) -> infer_codec.Encoding:
        """Fill in the call from a body like that of `/infer`."""
        with self._inference.counting_refusals(call):
            text, binary = exchange.take_body()
            target = exchange.target
            if not text and target.is_raw:
                encoding = infer_codec.decode_raw(call, binary)
            else:
                encoding = infer_codec.decode(call, text, binary)
        if target.forwarded:
            call.forward(target.forwarded)
        return encoding

    def _infer(self, exchange: Exchange) -> ReplyCoroutine | None:
        """Creates no asyncio task, unless the model has to be looked for in Redis."""
        target = exchange.target
        call = self._inference.open_now(
            target.model, target.version, target.traceparent, target.caller
        )
        if call is None:
            return self._open_and_start(exchange)
        self._start(call, exchange)
        return None

    async def _open_and_start(self, exchange: Exchange) -> None:
        self._start(await self._open_call(exchange), exchange)

    def _start(self, call: Call, exchange: Exchange) -> None:
        def respond(ending: AnswerOrError) -> None:
            try:
                if isinstance(ending, Answer):
                    reply = tensor_reply(infer_codec.encode(ending, encoding))
                else:
                    reply = error_reply(ending)
            except Exception as error:
                reply = error_reply(error)
            exchange.send(reply)

        encoding = self._decode(call, exchange)
        exchange.work = self._inference.start(call, respond)

    async def _generate(self, exchange: Exchange) -> Reply:
        call = await self._read_generate(exchange)
        if call.config.decoupled:
            answer = await self._only_answer(call)
        else:
            answer = await self._inference.infer(call)
        return tensor_reply([generate_codec.encode(answer)])

    async def _generate_stream(self, exchange: Exchange) -> None:
        """An error that ends the request before any response sets the status. Others are events."""
        call = await self._read_generate(exchange)
        try:
            async with contextlib.aclosing(self._inference.stream(call)) as answers:
                async for answer in answers:
                    if isinstance(answer, BatchlineError):
                        await exchange.send_piece(_error_event(answer))
                    elif not answer.is_bare_end:
                        await exchange.send_piece(event(generate_codec.encode(answer)))
            exchange.ensure_streaming()
        except BatchlineError as error:
            if not exchange.is_streaming:
                raise
            await exchange.send_piece(_error_event(error))

    async def _read_generate(self, exchange: Exchange) -> Call:
        call = await self._open_call(exchange)
        with self._inference.counting_refusals(call):
            generate_codec.decode(call, exchange.take_body()[0])
        call.forward(exchange.target.forwarded)
        return call

    async def _only_answer(self, call: Call) -> Answer:
        """Run a decoupled model for `/generate`, which needs it to send exactly one response."""
        found: list[Answer] = []
        async with contextlib.aclosing(self._inference.stream(call)) as answers:
            async for answer in answers:
                if isinstance(answer, BatchlineError):
                    raise answer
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


def _error_event(error: BatchlineError) -> bytes:
    return event(dump({"error": statuses.message(error)}))
