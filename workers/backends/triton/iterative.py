"""Triton's `iterative_sequence`: `execute` gets a request again for as long as it asks to."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Hashable
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from ....core.errors import InvalidRequest
from ....core.messages import failure
from ...scheduling.sequences import control_inputs
from ...spec import InstanceSpec
from ...streams import ResponseStream
from .decoupled import DecoupledBackend
from .event_loop import run_on
from .requests import InferenceRequest
from .senders import StreamSender


class IterativeBackend(DecoupledBackend):
    """Runs each request as a sequence of its own, with one `execute` for each step.

    It keeps each stream's sender from one step to the next.
    """

    batches_streams = True

    def __init__(self, spec: InstanceSpec, model_class: Any, pb_utils: ModuleType) -> None:
        super().__init__(spec, model_class, pb_utils)
        self._senders: dict[ResponseStream, StreamSender] = {}
        #: The streams that a thread of the model's may go on with, after their last step.
        self._left_to_threads: weakref.WeakSet[ResponseStream] = weakref.WeakSet()
        self._spare_ids = itertools.count(1)

    def begin(self, streams: list[ResponseStream]) -> list[ResponseStream]:
        for stream in streams:
            try:
                sequence_id = self._unused_sequence_id(stream.task.request.sequence_id)
                self._set_sequence_controls(stream, sequence_id, start=True)
            except InvalidRequest as error:
                stream.send(failure(error))
            self._senders[stream] = StreamSender(stream, functools.partial(self._on_send, stream))
        return streams

    def step_key(self, stream: ResponseStream) -> Hashable:
        return stream.task.batch_key

    def advance(self, streams: list[ResponseStream]) -> None:
        requests = [self._request_class._of(stream.task)[0] for stream in streams]
        for request, stream in zip(requests, streams, strict=True):
            request._sender = self._senders[stream]
            request._is_rescheduled = False
        responses = self._execute(requests, streams)
        for request, stream, response in zip(requests, streams, responses, strict=True):
            if response is not None and request._is_rescheduled:
                raise self.fault("execute must return None for a request that it reschedules")
            if response is not None:
                self._send(stream, response, final=True)
            elif stream.task.request.sequence_start:
                self._set_sequence_controls(stream, stream.task.request.sequence_id, start=False)
        for request, stream in zip(requests, streams, strict=True):
            stream.takes_steps = request._is_rescheduled

    def restart(self, stream: ResponseStream) -> None:
        self._set_sequence_controls(stream, stream.task.request.sequence_id, start=True)

    def release(self, stream: ResponseStream) -> None:
        """A thread of the model's may still hold the sender, and go on with the stream."""
        sender = self._senders.pop(stream)
        if not stream.has_ended:
            self._left_to_threads.add(stream)
            self._leave_to_threads(sender, stream)

    def _execute(self, requests: list[InferenceRequest], streams: list[ResponseStream]) -> Any:
        """Call `execute`, and return a response or None for each request."""
        with self._runtime.serving(streams), self._runtime.occupied_by(streams):
            returned = self._model.execute(requests.copy())
            if inspect.iscoroutine(returned):
                returned = run_on(self._asyncio_runner, returned)
        if returned is None:
            return [None] * len(requests)
        if self.config.decoupled:
            raise self.fault("it is decoupled, so execute must send its responses and return None")
        if not isinstance(returned, list | tuple) or len(returned) != len(requests):
            raise self.fault("execute must return a list with a response or None for each request")
        return returned

    def _on_send(self, stream: ResponseStream, response: object, final: bool) -> None:
        """Take a response from a sender. Unless the model is decoupled, the first is the last."""
        self._send(stream, response, final or not self.config.decoupled)

    def _unused_sequence_id(self, asked: int | str | None) -> int | str:
        """The id that was asked for, or a spare number if there is none or it is in use.

        Models keep their state by this id, so two requests under way must never share one.
        """
        under_way = [*self._senders, *(s for s in self._left_to_threads if not s.closed)]
        used = {str(stream.task.request.sequence_id) for stream in under_way}
        candidates = itertools.chain([asked], self._spare_ids)
        return next(each for each in candidates if each and str(each) not in used)

    def _set_sequence_controls(
        self, stream: ResponseStream, sequence_id: int | str | None, *, start: bool
    ) -> None:
        """Set the sequence's id and flags, on the task's request and in its control inputs.

        As in Triton, the first step has the START flag, and none has END.
        """
        assert self.config.iteration is not None
        task = stream.task
        task.request = replace(
            task.request, sequence_id=sequence_id, sequence_start=start, sequence_end=False
        )
        controls = control_inputs(self.config, self.config.iteration.controls, task.request)
        task.inputs = task.inputs | controls
