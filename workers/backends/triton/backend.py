"""Runs a `TritonPythonModel`, which sees a batch as a list of separate requests."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import logging
import operator
import weakref
from collections.abc import AsyncIterator, Coroutine, Hashable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ....core import errors
from ....core.messages import Result, failure
from ....core.outputs import output_problem, reshape_output
from ....core.shapes import Shape
from ....core.tensor import LARGE_BYTES, Tensor
from ...scheduling.task import Task
from ...spec import InstanceSpec
from ...streams import ResponseStream
from ..base import EXITS, Backend, as_model_error, explain
from .errors import from_triton
from .event_loop import BackgroundLoop, run_on
from .requests import InferenceRequest
from .responses import InferenceResponse
from .senders import SingleReply, StreamSender
from .tensors import TritonTensor

log = logging.getLogger(__name__)

_SENDER = operator.attrgetter("_sender")


class TritonBackend(Backend[list[InferenceRequest], Any]):
    """Owns the model, and the event loops on which an `async` one runs."""

    def __init__(self, spec: InstanceSpec, model_class: Any, pb_utils: ModuleType) -> None:
        super().__init__(spec)
        self._request_class: type[InferenceRequest] = pb_utils.InferenceRequest
        self._runtime = runtime = self._request_class._runtime
        if not hasattr(model_class, "execute"):
            raise errors.ConfigError(f"TritonPythonModel in {spec.model_file} has no execute")
        if spec.config.document["batch_input"] or spec.config.document["batch_output"]:
            log.warning(
                "batch_input and batch_output are ignored: this model gets separate requests"
            )
        self.takes_gpu_inputs = not _forces_cpu_inputs(spec)
        if self.takes_gpu_inputs:
            runtime.to_array = self.device.array_in_place
        self._shape_to_send = functools.lru_cache(maxsize=1024)(self._check_output)
        self._loop = asyncio.Runner()
        self._background: BackgroundLoop | None = None
        self._model = model_class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(spec.config.document),
                    "model_instance_kind": spec.kind.removeprefix("KIND_"),
                    "model_instance_name": spec.name,
                    "model_instance_device_id": str(spec.gpu or 0),
                    "model_repository": str(spec.model_directory),
                    "model_version": str(spec.version),
                    "model_name": spec.config.name,
                }
            )
        runtime.on_call = self._note_call

    def gather(self, tasks: list[Task]) -> list[InferenceRequest]:
        self._runtime.batch = tasks
        of = self._request_class._of
        return [request for task in tasks for request in of(task)]

    def compute(self, inputs: list[InferenceRequest]) -> Any:
        if self._runtime.batch[0].may_share_outputs:
            TritonTensor._copy_large = self.device.copy_to_arena
        try:
            responses = self._model.execute(inputs.copy())
            by_tasks = False
            if inspect.iscoroutine(responses):
                responses = run_on(self._loop, responses)
                by_tasks = _has_gaps(responses) and bool(asyncio.all_tasks(self._loop.get_loop()))
            if by_tasks or any(map(_SENDER, inputs)):
                return self._with_sent(inputs, responses, by_tasks)
            return responses
        except EXITS as raised:
            raise self.as_exception(raised) from None
        finally:
            self._runtime.batch, TritonTensor._copy_large = (), None

    def scatter(self, inputs: object, outputs: Any, tasks: list[Task]) -> list[Result]:
        if not isinstance(outputs, list | tuple):
            raise self.fault(f"execute must return a list, not {type(outputs).__name__}")
        if len(outputs) != (requests := sum([task.count for task in tasks])):
            raise self.fault(f"execute returned {len(outputs)} responses for {requests} requests")
        results, end = [], 0
        for task in tasks:
            responses, end = outputs[end : end + task.count], end + task.count
            if task.filler:
                results.append(Result({}))
            elif task.count == 1:
                results += self._results(responses, task)
            else:
                for _, alike in itertools.groupby(responses, _layout):
                    results += self._results(list(alike), task)
        return results

    def _with_sent(self, requests: list[InferenceRequest], returned: Any, by_tasks: bool) -> Any:
        """A model that is not decoupled may still answer through senders, from a thread or task."""
        tasks = [member for task in self._runtime.batch for member in task.members()]
        # A task may take its sender later. If it drops the request instead, that is an answer too.
        sender_of = InferenceRequest.get_response_sender if by_tasks else _SENDER
        replies = [SingleReply.of(sender_of(request)) for request in requests]
        if returned is None:
            returned = [None] * len(tasks)
        if not isinstance(returned, list | tuple) or len(returned) != len(tasks):
            return returned
        requests.clear()  # Or a sender that the model has dropped would look as if it were in use.

        def collect() -> list[Any]:
            return [
                reply.wait() if response is None and reply and not task.filler else response
                for response, reply, task in zip(returned, replies, tasks, strict=True)
            ]

        return run_on(self._loop, asyncio.to_thread(collect)) if by_tasks else collect()

    def begin(self, streams: list[ResponseStream]) -> list[ResponseStream]:
        requests = self._with_senders(streams)
        with self._runtime.serving(streams):
            self._runtime.batch = [stream.task for stream in streams]
            try:
                returned = self._model.execute(requests.copy())
            finally:
                self._runtime.batch = ()
            if inspect.iscoroutine(returned):
                self._background = self._background or BackgroundLoop()
                self._background.start(self._await(returned, requests, streams))
            else:
                self._let_go(returned, requests, streams)
        return []

    def wait_until_free(self) -> None:
        if self._background is not None:
            self._background.wait_until_free()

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
            async with self._bounded(streams):
                returned = await execution
            self._let_go(returned, requests, streams)
            return
        except (Exception, *EXITS) as raised:
            tasks = [stream.task for stream in streams if not stream.closed]
            if not tasks and isinstance(raised, asyncio.CancelledError):  # The model is unloading.
                return
            error = explain(self, self.as_exception(raised), tasks)
        # As with a plain `execute`, a request that the model has not touched starts afresh.
        is_final = self.config.stateful or isinstance(error, errors.Postponed)
        may_repeat = len(streams) > 1 and not is_final
        again = [stream for stream in streams if may_repeat and not stream.touched]
        for stream in streams:
            if stream not in again:
                stream.send(failure(error))
        await asyncio.gather(*map(self._await_alone, again))

    @contextlib.asynccontextmanager
    async def _bounded(self, streams: list[ResponseStream]) -> AsyncIterator[None]:
        """`execution_timeout_seconds` for a coroutine, which can be ended without its process."""
        if not (limit_s := self.config.execution_timeout_s):
            yield
            return
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left_s := limit_s - min(stream.silent_s for stream in streams)) > 0:
                timer = loop.call_later(left_s, look)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_later(limit_s, look)
        try:
            async with asyncio.timeout(None) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise self.fault(f"it ran past its execution_timeout_seconds of {limit_s:g}") from None
        finally:
            timer.cancel()

    async def _await_alone(self, stream: ResponseStream) -> None:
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
            weakref.finalize(request._sender, self._end_dropped, stream)

    def _end_dropped(self, stream: ResponseStream) -> None:
        """Once the model lets go of a sender, nothing else could ever end its request."""
        if stream.has_just_failed:  # The reader has been told what went wrong.
            stream.send(Result({}))
        elif not stream.closed:
            forgotten = self.fault("it dropped a request without sending the final flag")
            stream.send(failure(as_model_error(self.config, forgotten)))

    def _note_call(self) -> None:
        self.calls_models = True

    def _send(self, stream: ResponseStream, response: object, final: bool) -> None:
        try:
            result = Result({}) if response is None else self._result([response], stream.task)
        except errors.ModelError as error:
            result, final = failure(as_model_error(self.config, error)), True
        final |= isinstance(result.error, errors.Postponed)
        result.final = final or not (result.error is None or stream.task.request.survives_errors)
        result.explicit = final and response is not None and not result.outputs
        stream.send(self.device.deliver_now(stream.task, result))

    def unload(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()
        self._loop.close()
        if self._background is not None:
            self._background.close()

    def _results(self, alike: Sequence[object], task: Task) -> list[Result]:
        """One result for all of these responses, or if any has a fault, one for each."""
        try:
            return [self._result(alike, task)]
        except errors.ModelError as error:
            if len(alike) == 1:
                return [failure(error)]
        return [result for response in alike for result in self._results([response], task)]

    def _result(self, alike: Sequence[Any], task: Task) -> Result:
        response = alike[0]
        if isinstance(response, errors.Retry):
            return failure(as_model_error(self.config, response))
        if not isinstance(response, InferenceResponse):
            raise self.fault(
                f"execute returned {type(response).__name__}, not an InferenceResponse"
            )
        if (error := response._error) is not None:
            return failure(from_triton(error).within(str(self.config)))
        outputs, count = {}, len(alike)
        for at, returned in enumerate(response._tensors):
            if not isinstance(returned, TritonTensor):
                raise self.fault(f"output_tensors holds {type(returned).__name__}, not a Tensor")
            if (name := returned._name) not in task.outputs:
                if name not in self.config.model_outputs:
                    self._shape_to_send(name, "", ())
                continue
            try:
                if count == 1:
                    tensor = returned._to_output(self.device)
                else:
                    rows = np.concatenate([each._tensors[at]._array for each in alike])
                    tensor = TritonTensor._around(name, rows)._to_output(self.device)
                    tensor = tensor.with_shape(returned._array.shape)
            except ValueError as problem:
                raise self.fault(f"output {name!r} {problem}") from None
            shape = self._shape_to_send(name, tensor.datatype, tensor.shape)
            outputs[name] = tensor if shape is None else tensor.with_shape(shape)
        result = Result(outputs, count=count)
        if response._parameters:
            result.parameters = self.response_parameters(response._parameters)
        return result

    def _check_output(self, name: str, datatype: str, shape: Shape) -> Shape | None:
        """The shape that the configuration gives the output instead, if any. An output that is
        unlike its configuration gets only a warning: Triton does not check outputs, and working
        repositories rely on that.
        """
        if problem := output_problem(self.config, name, datatype, shape):
            self.warn_once(name, problem)
        if (spec := self.config.model_outputs.get(name)) is None:
            return None
        final = reshape_output(self.config, spec, Tensor(datatype, shape, b"")).shape
        return None if final == shape else final


def _layout(response: Any) -> Hashable:
    """Equal for responses that can share a result. Any other gets what equals nothing else."""
    if type(response) is not InferenceResponse or response._error or response._parameters:
        return object()
    layout: tuple[Hashable, ...] = ()
    for tensor in response._tensors:
        array: Any = type(tensor) is TritonTensor and tensor._array
        if type(array) is not np.ndarray or not array.ndim or array.nbytes >= LARGE_BYTES:
            return object()
        layout += (tensor._name, array.dtype, array.shape)
    return layout


def _has_gaps(returned: object) -> bool:
    return returned is None or (isinstance(returned, list | tuple) and None in returned)


def _forces_cpu_inputs(spec: InstanceSpec) -> bool:
    parameter = spec.config.document["parameters"].get("FORCE_CPU_ONLY_INPUT_TENSORS")
    if (text := parameter["string_value"] if parameter else "yes") not in ("yes", "no"):
        raise errors.ConfigError(f"FORCE_CPU_ONLY_INPUT_TENSORS must be yes or no, not {text!r}")
    return text == "yes"
