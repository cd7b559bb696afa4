"""The routes that run a model while the caller waits. Hanging up cancels all of its calls."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from ...client.pending import Pending
from ...core.errors import BatchlineError, Overloaded
from ..calls import Answer, Call
from ..http.exchange import Exchange, ReplyCoroutine
from ..http.json_values import dump, load_object
from ..http.replies import Reply, event, tensor_reply
from ..http.routes import Route
from ..inference import AnswerOrError, Inference
from .completions import Completion
from .endpoints import ENDPOINTS, OpenAiModels
from .errors import describe_error, openai_error_reply
from .fields import TEXT, Json, required
from .translation import Translation

#: The most model calls that one request has under way, so that a long list of texts does not fill
#: the model's queue. If a short queue fills even so, the refused call waits for another call of the
#: same request to end. The request fails as overloaded only if it has no other call under way.
_CALLS_AT_ONCE = 16


class OpenAiInferenceRoutes:
    def __init__(self, inference: Inference, models: OpenAiModels) -> None:
        self._inference, self._models = inference, models

    def routes(self) -> list[Route]:
        return [Route("POST", path, partial(self._serve, path)) for path in ENDPOINTS]

    def _serve(self, endpoint: str, exchange: Exchange) -> ReplyCoroutine | None:
        body = load_object(exchange.take_body()[0])
        model = required(body, "model", TEXT)
        target = exchange.target
        blank = self._inference.open_now(model, "", target.traceparent, target.caller)
        if blank is None:
            return self._look_up_and_serve(endpoint, exchange, model, body)
        return self._start(endpoint, exchange, blank, body)

    async def _look_up_and_serve(
        self, endpoint: str, exchange: Exchange, model: str, body: Json
    ) -> Reply | None:
        await self._models.find(model)  # For an unknown model, raises OpenAI's `model_not_found`.
        target = exchange.target
        blank = await self._inference.open(model, "", target.traceparent, target.caller)
        answering = self._start(endpoint, exchange, blank, body)
        return await answering if answering else None

    def _start(
        self, endpoint: str, exchange: Exchange, blank: Call, body: Json
    ) -> ReplyCoroutine | None:
        with self._inference.counting_refusals(blank):
            translation = self._models.translate(endpoint, blank, body)
        for call in translation.calls:
            call.forward(exchange.target.forwarded)
        if not isinstance(translation, Completion):
            exchange.work = gathering = _Gathering(self._inference, translation, exchange)
            gathering.start()
            return None
        if translation.streams:
            return self._stream(translation, exchange)
        return self._complete(translation)

    async def _complete(self, completion: Completion) -> Reply:
        async def take(index: int, answer: Answer) -> None:
            completion.take(index, answer)

        await self._generate(completion, take)
        return tensor_reply([dump(completion.response())])

    async def _stream(self, completion: Completion, exchange: Exchange) -> None:
        """An error before the first chunk sets the HTTP status. A later one is the last event."""

        async def send(index: int, answer: Answer) -> None:
            for chunk in completion.chunks(index, answer):
                await exchange.send_piece(event(dump(chunk)))

        try:
            await self._generate(completion, send)
        except BatchlineError as error:
            if not exchange.is_streaming:
                raise
            await exchange.send_piece(event(dump(describe_error(error)[1])))
            return
        for chunk in completion.last_chunks():
            await exchange.send_piece(event(dump(chunk)))
        await exchange.send_piece(event(b"[DONE]"))

    async def _generate(
        self, completion: Completion, receive: Callable[[int, Answer], Awaitable[None]]
    ) -> None:
        """Run the calls side by side. The first error ends them all, and is raised."""
        waiting = deque(enumerate(completion.calls))
        runners = min(len(waiting), _CALLS_AT_ONCE)

        async def run_calls() -> None:
            nonlocal runners
            while waiting:
                index, call = waiting.popleft()
                # A copy, since starting a call takes its inputs away and it may be sent again.
                answers = self._inference.stream(replace(call))
                has_begun = False
                try:
                    async with contextlib.aclosing(answers):
                        async for answer in answers:
                            if isinstance(answer, BatchlineError):
                                raise answer
                            has_begun = True
                            await receive(index, answer)
                except Overloaded:
                    if has_begun or runners == 1:
                        raise
                    # The model's queue is full: leave the call to another runner, and end this one.
                    waiting.appendleft((index, call))
                    break
            runners -= 1

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(runners):
                    group.create_task(run_calls())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


class _Gathering:
    """Runs calls that have one answer each, and sends the response.

    It works by callbacks, as `/infer` does, since a task costs as much as a small request.
    """

    __slots__ = ("_exchange", "_inference", "_pending", "_translation", "_waiting")

    def __init__(self, inference: Inference, translation: Translation, exchange: Exchange) -> None:
        self._inference = inference
        self._translation = translation
        self._exchange = exchange
        #: The indexes of the calls that are still to be sent.
        self._waiting = deque(range(len(translation.calls)))
        self._pending: dict[int, Pending] = {}

    def start(self) -> None:
        try:
            while self._waiting and len(self._pending) < _CALLS_AT_ONCE:
                self._start_next()
        except Exception as error:
            self._end(openai_error_reply(error))

    def cancel(self) -> None:
        while self._pending:
            self._pending.popitem()[1].cancel()

    def _start_next(self) -> None:
        index = self._waiting.popleft()
        call = replace(self._translation.calls[index])  # Starting a call takes its inputs away.
        self._pending[index] = self._inference.start(call, partial(self._receive, index))

    def _receive(self, index: int, ending: AnswerOrError) -> None:
        del self._pending[index]
        try:
            if isinstance(ending, BatchlineError):
                if not (isinstance(ending, Overloaded) and self._pending):
                    raise ending
                self._waiting.appendleft(index)  # It is sent again when another call is answered.
                return
            self._translation.take(index, ending)
            if self._waiting:
                self._start_next()
            if self._pending:
                return
            reply = tensor_reply([dump(self._translation.response())])
        except Exception as error:
            reply = openai_error_reply(error)
        self._end(reply)

    def _end(self, reply: Reply) -> None:
        self.cancel()
        self._exchange.send(reply)
