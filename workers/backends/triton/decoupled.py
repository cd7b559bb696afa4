"""Runs a decoupled `TritonPythonModel`, which answers each request through its sender."""

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from ....core import errors
from ....core.messages import Result, failure
from ...streams import ResponseStream
from ..base import EXITS, as_model_error, explain, fail_touched
from .backend import TritonBackend
from .event_loop import BackgroundLoop
from .requests import InferenceRequest
from .senders import StreamSender


class DecoupledBackend(TritonBackend):
    """Owns the event loop on which an `async` model's streams go on after `begin` has returned."""

    has_generators = False
    _background: BackgroundLoop | None = None

    def begin(self, streams: list[ResponseStream]) -> list[ResponseStream]:
        requests = self._with_senders(streams)
        with self._runtime.serving(streams), _muting_on_error(requests):
            with self._runtime.occupied_by(streams):
                returned = self._model.execute(requests.copy())
            if inspect.iscoroutine(returned):
                self._background = self._background or BackgroundLoop()
                self._background.start(self._await(returned, requests, streams))
            else:
                self._let_go(returned, requests, streams)
        return []

    def wait_until_free(self, timeout_s: float | None, on_blocked: Callable[[], None]) -> None:
        if self._background is not None:
            self._background.wait_until_free(timeout_s, on_blocked)

    def unload(self) -> None:
        super().unload()
        if self._background is not None:
            self._background.close()

    def _with_senders(self, streams: list[ResponseStream]) -> list[InferenceRequest]:
        requests = [self._request_class._of(stream.task)[0] for stream in streams]
        for request, stream in zip(requests, streams, strict=True):
            request._sender = StreamSender(stream, functools.partial(self._send, stream))
        return requests

    async def _await(
        self,
        execution: Coroutine[Any, Any, object],
        requests: list[InferenceRequest],
        streams: list[ResponseStream],
    ) -> None:
        try:
            with _muting_on_error(requests):
                async with self._bounded(streams):
                    returned = await execution
                self._let_go(returned, requests, streams)
            return
        except (Exception, *EXITS) as raised:
            tasks = [stream.task for stream in streams if not stream.closed]
            if not tasks and isinstance(raised, asyncio.CancelledError):  # The model is unloading.
                return
            error = explain(self, self.as_exception(raised), tasks)
        await asyncio.gather(*map(self._await_alone, fail_touched(self.config, streams, error)))

    @contextlib.asynccontextmanager
    async def _bounded(self, streams: list[ResponseStream]) -> AsyncIterator[None]:
        """`execution_timeout_seconds` for a coroutine, which can be ended without its process."""
        if not (limit_s := self.config.execution_timeout_s):
            yield
            return
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle
        overrun = self.fault(f"it ran past its execution_timeout_seconds of {limit_s:g}")

        def look() -> None:
            nonlocal timer
            if (left_s := limit_s - min(stream.silent_s for stream in streams)) > 0:
                timer = loop.call_later(left_s, look)
                return
            # The error goes first, since a `finally` of the model's may send the final flag.
            error = explain(self, overrun, [s.task for s in streams if not s.closed])
            for stream in streams:
                if stream.touched:
                    stream.send(failure(error))
            timeout.reschedule(loop.time())

        timer = loop.call_later(limit_s, look)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise overrun from None
        finally:
            timer.cancel()

    async def _await_alone(self, stream: ResponseStream) -> None:
        """On the background loop, where it holds up no other batch."""
        try:
            requests = self._with_senders([stream])
        except Exception as raised:
            stream.send(failure(explain(self, raised, [stream.task])))
            return
        with self._runtime.serving([stream]):
            await self._await(self._model.execute(requests.copy()), requests, [stream])

    def _let_go(
        self, returned: object, requests: list[InferenceRequest], streams: list[ResponseStream]
    ) -> None:
        if returned is not None:
            raise self.fault("it is decoupled, so execute must send its responses and return None")
        for request, stream in zip(requests, streams, strict=True):
            self._leave_to_threads(request._sender, stream)

    def _leave_to_threads(self, sender: object, stream: ResponseStream) -> None:
        """No call of ours is under way for the stream, but the model may still hold its sender."""
        stream.is_left_to_threads = True
        weakref.finalize(sender, self._end_dropped, stream)

    def _end_dropped(self, stream: ResponseStream) -> None:
        """Once the model lets go of a sender, nothing else could ever end its request."""
        if stream.has_just_failed:  # The reader has been told what went wrong.
            stream.send(Result({}))
        elif not stream.closed:
            forgotten = self.fault("it dropped a request without sending the final flag")
            stream.send(failure(as_model_error(self.config, forgotten)))

    def _send(self, stream: ResponseStream, response: object, final: bool) -> None:
        try:
            result = (
                Result({}) if response is None else self._converter.result([response], stream.task)
            )
        except errors.ModelError as error:
            result, final = failure(as_model_error(self.config, error)), True
        final |= isinstance(result.error, errors.Postponed)
        result.final = final or not (result.error is None or stream.task.request.survives_errors)
        result.explicit = final and response is not None and not result.outputs
        result.left_out = stream.is_partial(result)
        stream.send(self.device.deliver_now(stream.task, result))


@contextlib.contextmanager
def _muting_on_error(requests: list[InferenceRequest]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for request in requests:
            assert isinstance(request._sender, StreamSender)
            request._sender.mute()
        raise
