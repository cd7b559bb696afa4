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
from ..base import EXITS, as_model_error, error_for_callers, fail_or_rerun
from .backend import TritonBackend
from .event_loop import BackgroundLoop
from .requests import InferenceRequest
from .senders import StreamSender


class DecoupledBackend(TritonBackend):
    """Owns the event loop on which an `async` model's streams go on after `begin` has returned."""

    has_generators = False
    _background_loop: BackgroundLoop | None = None

    def begin(self, streams: list[ResponseStream]) -> list[ResponseStream]:
        requests = self._requests_with_senders(streams)
        with self._runtime.serving(streams), _muting_on_error(requests):
            with self._runtime.occupied_by(streams):
                returned = self._model.execute(requests.copy())
            if inspect.iscoroutine(returned):
                self._background_loop = self._background_loop or BackgroundLoop()
                self._background_loop.start(self._await_execute(returned, requests, streams))
            else:
                self._after_execute(returned, requests, streams)
        return []

    def wait_until_free(self, timeout_s: float | None, on_blocked: Callable[[], None]) -> None:
        if self._background_loop is not None:
            self._background_loop.wait_until_free(timeout_s, on_blocked)

    def unload(self) -> None:
        super().unload()
        if self._background_loop is not None:
            self._background_loop.close()

    def _requests_with_senders(self, streams: list[ResponseStream]) -> list[InferenceRequest]:
        requests = [self._request_class._of(stream.task)[0] for stream in streams]
        for request, stream in zip(requests, streams, strict=True):
            request._sender = StreamSender(stream, functools.partial(self._send, stream))
        return requests

    async def _await_execute(
        self,
        execution: Coroutine[Any, Any, object],
        requests: list[InferenceRequest],
        streams: list[ResponseStream],
    ) -> None:
        """Run an `async execute` to its end. If it raises, fail its streams or rerun each alone."""
        try:
            with _muting_on_error(requests):
                async with self._execution_timeout(streams):
                    returned = await execution
                self._after_execute(returned, requests, streams)
            return
        except (Exception, *EXITS) as raised:
            tasks = [stream.task for stream in streams if not stream.closed]
            if not tasks and isinstance(raised, asyncio.CancelledError):  # The model is unloading.
                return
            error = error_for_callers(self, self.as_exception(raised), tasks)
        await asyncio.gather(*map(self._rerun_alone, fail_or_rerun(self.config, streams, error)))

    @contextlib.asynccontextmanager
    async def _execution_timeout(self, streams: list[ResponseStream]) -> AsyncIterator[None]:
        """Cancel the body once all its streams have been silent for `execution_timeout_seconds`.

        A coroutine can be cancelled, so unlike a blocking `execute` it need not cost the process.
        """
        if not (limit_s := self.config.execution_timeout_s):
            yield
            return
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle
        overrun = self.fault(f"it ran past its execution_timeout_seconds of {limit_s:g}")

        def check_silence() -> None:
            nonlocal timer
            if (left_s := limit_s - min(stream.silent_s for stream in streams)) > 0:
                timer = loop.call_later(left_s, check_silence)
                return
            # The error goes first, since a `finally` of the model's may send the final flag.
            error = error_for_callers(self, overrun, [s.task for s in streams if not s.closed])
            for stream in streams:
                if stream.touched:
                    stream.send(failure(error))
            timeout.reschedule(loop.time())

        timer = loop.call_later(limit_s, check_silence)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise overrun from None
        finally:
            timer.cancel()

    async def _rerun_alone(self, stream: ResponseStream) -> None:
        """Run one stream of a failed `async` batch again, as a batch of its own."""
        try:
            requests = self._requests_with_senders([stream])
        except Exception as raised:
            stream.send(failure(error_for_callers(self, raised, [stream.task])))
            return
        with self._runtime.serving([stream]):
            await self._await_execute(self._model.execute(requests.copy()), requests, [stream])

    def _after_execute(
        self, returned: object, requests: list[InferenceRequest], streams: list[ResponseStream]
    ) -> None:
        if returned is not None:
            raise self.fault("it is decoupled, so execute must send its responses and return None")
        for request, stream in zip(requests, streams, strict=True):
            self._leave_to_threads(request._sender, stream)

    def _leave_to_threads(self, sender: object, stream: ResponseStream) -> None:
        """Leave the stream to whatever in the model holds its sender, until that is dropped."""
        stream.is_left_to_threads = True
        weakref.finalize(sender, self._on_sender_dropped, stream)

    def _on_sender_dropped(self, stream: ResponseStream) -> None:
        """End the stream if it is still open, since without its sender the model never can."""
        if stream.has_just_failed:  # The reader has been told what went wrong.
            stream.send(Result({}))
        elif not stream.closed:
            forgotten = self.fault("it dropped a request without sending the final flag")
            stream.send(failure(as_model_error(self.config, forgotten)))

    def _send(self, stream: ResponseStream, response: object, final: bool) -> None:
        """Convert and send a response of the model's. None stands for a bare final flag."""
        try:
            result = (
                Result({}) if response is None else self._converter.result([response], stream.task)
            )
        except errors.ModelError as error:
            result, final = failure(as_model_error(self.config, error)), True
        final |= isinstance(result.error, errors.Postponed)
        # An error ends the stream, unless its reader has said that it can read on after one.
        result.final = final or not (result.error is None or stream.task.request.survives_errors)
        result.explicit = final and response is not None and not result.outputs
        result.left_out = stream.is_partial(result)
        stream.send(self.device.deliver_now(stream.task, result))


@contextlib.contextmanager
def _muting_on_error(requests: list[InferenceRequest]) -> Iterator[None]:
    """If the body raises, make the requests' senders ignore whatever is sent from then on."""
    try:
        yield
    except BaseException:
        for request in requests:
            assert isinstance(request._sender, StreamSender)
            request._sender.mute()
        raise
