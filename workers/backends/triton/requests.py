"""`InferenceRequest`, which a model both gets and makes in order to call another."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from ....client.requests import request_options
from ....core.cohorts import stacked
from ....core.errors import BatchlineError, InvalidRequest
from ....core.messages import Request, Result, failure
from ...bls.caller import ModelCall
from ...scheduling.task import Task
from .errors import TritonModelException
from .output_names import OutputNames
from .responses import InferenceResponse, ResponseIterator, as_parameters
from .runtime import Runtime
from .senders import ResponseSender, SingleSender, StreamSender
from .tensors import TritonTensor
from .text import as_text

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1


@dataclass(frozen=True)
class PreferredMemory:
    """Only a preference, and outputs always come in main memory."""

    preferred_memory_type: int = TRITONSERVER_MEMORY_CPU
    preferred_device_id: int = 0


@dataclass(frozen=True)
class InferenceTrace:
    """Passed to a call, it says which request the call is for."""

    _task: Task | None = None

    def get_context(self, mode: str = "opentelemetry") -> None:
        """None, as in Triton when tracing is off."""


class InferenceRequest:
    """A request that was passed to `execute`, or one that the model makes for another model."""

    __slots__ = (
        "_callee",
        "_cohort",
        "_inputs",
        "_is_rescheduled",
        "_position",
        "_request",
        "_sender",
    )

    #: Each model has a subclass that sets its runtime.
    _runtime: ClassVar[Runtime]

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[TritonTensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        """`timeout` is Triton's: microseconds in the queue, if the queue's policy allows that."""
        for tensor in (inputs := list(inputs)):
            if not isinstance(tensor, TritonTensor):
                raise TritonModelException(f"inputs holds {type(tensor).__name__}, not a Tensor")
        self._inputs = {tensor._name: tensor for tensor in inputs}
        if len(self._inputs) < len(inputs):
            raise TritonModelException(f"inputs repeats a name: {[t._name for t in inputs]}")
        model_name, outputs = as_text(model_name), as_text(requested_output_names)
        if isinstance(outputs, Iterable) and not isinstance(outputs, str):
            outputs = tuple(map(as_text, outputs))
        options = {
            "request_id": as_text(request_id),
            "sequence_id": as_text(correlation_id) or None,
            "outputs": outputs,
            "version": None if model_version == -1 else model_version,
            "queue_timeout": timeout / 1e6 or None,
            "parameters": as_parameters(parameters or {}),
        }
        try:
            self._request = Request("", "", {}, **request_options(model_name, options))
        except InvalidRequest as error:
            raise TritonModelException(str(error)) from None
        #: The model to call. None in a request that was passed to `execute`.
        self._callee: str | None = model_name
        #: In a request that was passed to `execute`: its task, and which member of that it is.
        #: In a call: the task that `trace` names, if any, which has only one member.
        self._cohort = trace._task if trace else None
        self._position = 0
        self._sender: ResponseSender | None = None
        self.set_flags(flags)

    @classmethod
    def _of(cls, task: Task) -> list[Self]:
        """Make the requests that `execute` gets for a task: one for each member.

        Their tensors are views of one array for each input. This runs for every request, so it
        skips `__init__`, with its checks and copies.
        """
        requests = []
        new = object.__new__
        count, cohort_request = task.count, task.request
        for position in range(count):
            request = new(cls)
            request._cohort = task
            request._position = position
            request._request = cohort_request
            request._callee = request._sender = None
            request._inputs = {}
            requests.append(request)
        for name, wire_tensor in task.inputs.items():
            whole = cls._runtime.to_array(stacked(wire_tensor, count))
            arrays = whole.reshape(count, *wire_tensor.shape) if count > 1 else (whole,)
            for request, array in zip(requests, arrays, strict=True):
                tensor = request._inputs[name] = new(TritonTensor)
                tensor._name, tensor._array = name, array
        return requests

    @property
    def _task(self) -> Task | None:
        """The task for this one member of `_cohort`. Only asking for it divides the cohort."""
        return self._cohort and self._cohort.members()[self._position]

    def inputs(self) -> list[TritonTensor]:
        return list(self._inputs.values())

    def request_id(self) -> str:
        return self._request.member(self._position).id

    def requested_output_names(self) -> OutputNames:
        passed_in = self._cohort if self._callee is None else None
        return OutputNames((passed_in or self._request).outputs)

    def parameters(self) -> str:
        return json.dumps(self._request.member(self._position).parameters)

    def correlation_id(self) -> int | str:
        return self._request.sequence_id or 0

    def flags(self) -> int:
        return (
            self._request.sequence_start * TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
            | self._request.sequence_end * TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
        )

    def set_flags(self, flags: int) -> None:
        # Change a copy, since the instance still needs the flags with which the request came.
        self._request = replace(
            self._request,
            sequence_start=bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_START),
            sequence_end=bool(flags & TRITONSERVER_REQUEST_FLAG_SEQUENCE_END),
        )

    def timeout(self) -> int:
        return round((self._request.queue_timeout or 0) * 1e6)

    def trace(self) -> InferenceTrace:
        return InferenceTrace(self._task)

    def is_cancelled(self) -> bool:
        return self._task is not None and self._task.cancelled

    def set_release_flags(self, flags: int) -> None:
        self._is_rescheduled = flags == TRITONSERVER_REQUEST_RELEASE_RESCHEDULE
        if self._is_rescheduled and not self._runtime.model().config.iteration:
            raise TritonModelException(
                "rescheduling a request needs sequence_batching { iterative_sequence: true }"
            )

    def get_response_sender(self) -> ResponseSender:
        if self._task is None or self._callee is not None:
            raise TritonModelException("only a request that was passed to execute has a sender")
        if self._sender is None:
            self._sender = SingleSender(self._task)
        elif isinstance(self._sender, StreamSender):
            self._sender._stream.touched = True
        return self._sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | ResponseIterator:
        """A call that fails gives a response with an error, and does not raise."""
        if decoupled:
            return self._stream()
        with self._runtime.waiting():
            return _response_of(self._infer())

    def async_exec(self, decoupled: bool = False) -> asyncio.Future[Any]:
        """Starts the call at once. Cancelling the future cancels the call.

        As in Triton, a decoupled call's future is done when its first response has come.
        """
        loop = asyncio.get_running_loop()
        if decoupled:
            responses = self._stream()
            opened = loop.create_task(responses._ready())
            opened.add_done_callback(lambda task: responses.cancel() if task.cancelled() else None)
            return opened
        call = asyncio.wrap_future(self._infer())

        async def respond() -> InferenceResponse:
            with contextlib.suppress(BatchlineError):
                await call
            return _response_of(call)

        outcome = loop.create_task(respond())
        outcome.add_done_callback(lambda _: call.cancel())
        return outcome

    def _infer(self) -> Future[Result]:
        try:
            return self._runtime.caller.infer(self._call())
        except BatchlineError as error:
            refused: Future[Result] = Future()
            refused.set_exception(error)
            return refused

    def _stream(self) -> ResponseIterator:
        try:
            return ResponseIterator(self._runtime.caller.stream(self._call()), self._runtime)
        except BatchlineError as error:
            return ResponseIterator(error, self._runtime)

    def _call(self) -> ModelCall:
        if self._callee is None:
            raise TritonModelException(
                "this request was passed to execute; make a new InferenceRequest to call a model"
            )
        tasks = self._runtime.begin_call(self._task)
        inputs = {}
        for name, tensor in self._inputs.items():
            try:
                inputs[name] = tensor._to_wire()
            except ValueError as error:
                raise InvalidRequest(f"model {self._callee!r}: input {name!r} {error}") from None
        fields = {name: getattr(self._request, name) for name in _CALL_FIELDS}
        # A call that is clearly for one request joins that request's trace, and has its tenant.
        owner = self._task or (tasks[0] if len(tasks) == 1 else None)
        if owner and owner.span:
            fields["traceparent"] = str(owner.span)
        if owner and owner.request.tenant:
            fields["tenant"] = owner.request.tenant
        blocks = functools.partial(self._runtime.holds_up_instance, self._runtime.batch)
        return ModelCall(self._callee, inputs, fields, tasks, blocks)


#: The fields of a `Request` that a model can set on a call.
_CALL_FIELDS = (
    "id",
    "outputs",
    "version",
    "parameters",
    "queue_timeout",
    "sequence_id",
    "sequence_start",
    "sequence_end",
)


def _response_of(call: Future[Result] | asyncio.Future[Result]) -> InferenceResponse:
    try:
        return InferenceResponse._of(call.result())
    except BatchlineError as error:
        return InferenceResponse._of(failure(error))
