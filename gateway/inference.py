"""Runs calls, for every protocol, through an `AsyncClient`.

A route gets an empty `Call` from `open_now` or `open`, and has its codec fill it in. It then runs
the call with `start` (a callback), `infer` (a coroutine) or `stream` (any number of responses).
"""

import asyncio
import functools
import logging
from collections.abc import AsyncGenerator, Callable
from typing import TypeAlias

from msgspec import Struct

from ..broker.queue.cancelling import has_had_work
from ..broker.telemetry.statistics import OTHER
from ..client.aio import AsyncClient
from ..client.coalescer import settle
from ..client.internals import job_board
from ..client.job_board import JobBoard
from ..client.pending import Pending
from ..client.streams import StreamReader
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, InvalidRequest, NotFound, Unsupported
from ..core.messages import Result
from ..core.names import is_safe_name
from ..core.tracing import Parent
from ..monitoring.otel import sampler
from .callers import Caller
from .calls import Answer, Call, parse_version
from .registry_cache import RegistryCache
from .shared_memory import Regions
from .statuses import OWN_FAULT

log = logging.getLogger(__name__)

#: What a call ends with.
AnswerOrError: TypeAlias = Answer | BatchlineError


class Inference:
    """Opens a `Call` on a registered model, and runs it once a codec has filled it in."""

    def __init__(self, client: AsyncClient, registry: RegistryCache, regions: Regions) -> None:
        self._client = client
        self._registry = registry
        self._regions = regions
        #: May start a trace for a request that has none. None unless this process exports traces.
        self._sample = sampler()
        self._channel_of = functools.cache(lambda model: job_board(client, model).channel)

    def open_now(
        self, model: str, version_text: str, traceparent: str | None, caller: Caller
    ) -> Call | None:
        """An empty call, with no IO. None if the cached registry lacks the model: use `open`."""
        version = parse_version(version_text) if version_text else None
        if (config := self._registry.view.find(model, version)) is None:
            return None
        return self._empty_call(config, version, traceparent, caller)

    async def open(
        self, model: str, version_text: str, traceparent: str | None, caller: Caller
    ) -> Call:
        """An empty call. Raises `NotFound`, so that no channel is made for an unknown model."""
        version = parse_version(version_text)
        return self._empty_call(
            await self._registry.model(model, version), version, traceparent, caller
        )

    async def open_for_reading(self, model: str, version_text: str, caller: Caller) -> Call:
        """Like `open`, but also for an unloaded or removed model, whose jobs are still there."""
        try:
            return await self.open(model, version_text, None, caller)
        except NotFound:
            view = self._registry.view
            if model in view.models or not is_safe_name(model):
                raise
            is_on_disk = view.is_on_disk(model)
            if not (is_on_disk or await self._registry.run(lambda b: has_had_work(b, model))):
                raise
        # The model has no registered configuration now, so an empty one carries its name.
        document = {"name": model, "backend": "", "max_batch_size": 0, "input": [], "output": []}
        return Call(ModelConfig(document, (0,)), {}, caller=caller)

    def counting_refusals(self, call: Call) -> "_RefusalCounter":
        """A context manager that calls `count_refusal` if its block rejects the request."""
        return _RefusalCounter(self, call)

    def count_refusal(self, call: Call) -> None:
        """Count a call that was rejected before it was sent as a failure of its model."""
        channel = self._channel_of(call.config.name)
        channel.count_refusal(call.options.get("version"), OTHER, call.config)

    def board(self, call: Call) -> JobBoard:
        return job_board(self._client, call.config.name)

    def start(
        self, call: Call, receiver: Callable[[AnswerOrError], None], *, keeps_order: bool = False
    ) -> Pending:
        """Send the request. Raises `BatchlineError` if its options or its model rule that out.

        Otherwise `receiver` is called once, in a later turn of the loop, unless the request is
        cancelled first. It must not raise. Without `keeps_order`, the request may pass others that
        leave for Redis with it, to join a cohort.

        This empties `call.inputs`. To send the call again later, pass a copy.
        """
        if call.config.decoupled:
            self.count_refusal(call)
            raise Unsupported(
                f"{call.config} is decoupled; use gRPC streaming, /generate_stream or a job"
            )

        def on_result(result: Result) -> None:
            """Must not raise, or the responses that were read along with this one are lost."""
            try:
                ending = result.error or call.answer(result)
            except BatchlineError as error:
                ending = error
            except Exception:
                log.exception("a response of %s could not be prepared", call.config)
                ending = BatchlineError(OWN_FAULT)
            receiver(ending)

        try:
            fields = call.fields()
        except InvalidRequest:
            self.count_refusal(call)
            raise
        # The call is kept until its answer comes, and should not keep the inputs in memory.
        inputs, call.inputs = call.inputs, {}
        return self._channel_of(call.config.name).start(inputs, fields, on_result, keeps_order)

    async def infer(self, call: Call) -> Answer:
        """`start`, for a coroutine. Cancelling this cancels the request."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        pending = self.start(call, lambda ending: settle(answer, ending))
        try:
            return await answer
        except asyncio.CancelledError:
            pending.cancel()
            raise

    async def stream(
        self, call: Call, *, shows_end: bool = False
    ) -> AsyncGenerator[Answer | BatchlineError, None]:
        """Send the request, and yield its responses. The last is final, and may be empty.

        Closing the generator cancels the request. Like `start`, this empties `call.inputs`.
        An error after which the model goes on is yielded. One that ends the request is raised.

        A decoupled ensemble's stream ends with a separate, empty answer that `is_bare_end`.
        `shows_end` makes it end as in Triton instead. If the end has arrived along with the last
        response, that response is marked final. If a step sent an empty final response, the empty
        answer stands for that response, and so is not a bare end.
        """
        with self.counting_refusals(call):
            fields = call.fields() | {"survives_errors": True}
        reader = StreamReader(self._channel_of(call.config.name), call.inputs, fields)
        call.inputs = {}
        last = Result({}, final=False)
        try:
            while results := await reader.take(1):
                last = results[0]
                if shows_end and (end := reader.end_if_next()):
                    last.final |= not (last.error or end.error or end.step_explicit)
                yield last.error or call.answer(last)
        finally:
            reader.cancel()
        if not last.final:
            final = reader.final
            assert final is not None
            ending = call.answer(final)
            is_from_model = final.explicit or (shows_end and final.step_explicit)
            ending.is_bare_end = call.config.decoupled and not is_from_model
            yield ending

    def _empty_call(
        self, config: ModelConfig, version: int | None, traceparent: str | None, caller: Caller
    ) -> Call:
        call = Call(config, {} if version is None else {"version": version}, self._regions, caller)
        if self._sample:
            traceparent = traceparent or self._sample()
        elif not self._registry.has_seen_exporter:
            # Nobody exports spans, so ignore the header. Many callers send it without meaning to,
            # and a traced request is slower, because it cannot join a cohort.
            return call
        if traceparent and (parent := Parent.parse(traceparent)):
            call.options["traceparent"] = str(parent)
        return call


class _RefusalCounter(Struct):
    """Counts a call that is refused inside its `with`."""

    _inference: Inference
    _call: Call

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and isinstance(error, InvalidRequest | Unsupported):
            self._inference.count_refusal(self._call)
