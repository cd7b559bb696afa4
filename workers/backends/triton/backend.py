"""Runs a `TritonPythonModel`, which sees a batch as a list of separate requests."""

import asyncio
import inspect
import json
import logging
import operator
from types import ModuleType
from typing import Any

from ....core import errors
from ....core.messages import Result
from ...scheduling.task import Task
from ...spec import InstanceSpec
from ..base import EXITS, Backend
from .event_loop import run_on
from .requests import InferenceRequest
from .results import ResponseConverter
from .senders import SingleReply
from .tensors import TritonTensor

log = logging.getLogger(__name__)

#: A request's sender, or None. Unlike `get_response_sender`, it does not make one.
_sender_if_taken = operator.attrgetter("_sender")


class TritonBackend(Backend[list[InferenceRequest], Any]):
    """Owns the model, and the event loop on which an `async` one runs."""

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
        self._converter = ResponseConverter(self)
        self._asyncio_runner = asyncio.Runner()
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
        requests_of = self._request_class._of
        return [request for task in tasks for request in requests_of(task)]

    def compute(self, inputs: list[InferenceRequest]) -> Any:
        if self._runtime.batch[0].may_share_outputs:
            TritonTensor._copy_large = self.device.copy_to_arena
        try:
            responses = self._model.execute(inputs.copy())
            loop_may_answer = False
            if inspect.iscoroutine(responses):
                responses = run_on(self._asyncio_runner, responses)
                if _has_gaps(responses):
                    loop_may_answer = bool(asyncio.all_tasks(self._asyncio_runner.get_loop()))
            if loop_may_answer or any(map(_sender_if_taken, inputs)):
                return self._fill_from_senders(inputs, responses, loop_may_answer)
            return responses
        except EXITS as raised:
            raise self.as_exception(raised) from None
        finally:
            self._runtime.batch = ()
            TritonTensor._copy_large = None

    def scatter(self, inputs: object, outputs: Any, tasks: list[Task]) -> list[Result]:
        if not isinstance(outputs, list | tuple):
            raise self.fault(f"execute must return a list, not {type(outputs).__name__}")
        if len(outputs) != (requests := sum([task.count for task in tasks])):
            raise self.fault(f"execute returned {len(outputs)} responses for {requests} requests")
        results = []
        end = 0
        for task in tasks:
            start, end = end, end + task.count
            responses = outputs[start:end]
            results += [Result({})] if task.filler else self._converter.for_task(responses, task)
        return results

    def _fill_from_senders(
        self, requests: list[InferenceRequest], returned: Any, loop_may_answer: bool
    ) -> Any:
        """What `execute` returned, with each gap filled by the response that its sender gets.

        A model that is not decoupled may still answer through senders, from a thread or an asyncio
        task. `loop_may_answer` says that asyncio tasks are pending, so the event loop has to run.
        """
        tasks = [member for task in self._runtime.batch for member in task.members()]
        # An asyncio task may ask for its sender later, so make them all now. If it drops the
        # request instead, the sender's finalizer fails that request.
        sender_of = InferenceRequest.get_response_sender if loop_may_answer else _sender_if_taken
        replies = [SingleReply.of(sender_of(request)) for request in requests]
        if returned is None:
            returned = [None] * len(tasks)
        if not isinstance(returned, list | tuple) or len(returned) != len(tasks):
            return returned  # `scatter` reports the fault.
        requests.clear()  # These references would keep alive a sender that the model has dropped.

        def collect() -> list[Any]:
            return [
                reply.wait() if response is None and reply and not task.filler else response
                for response, reply, task in zip(returned, replies, tasks, strict=True)
            ]

        return (
            run_on(self._asyncio_runner, asyncio.to_thread(collect))
            if loop_may_answer
            else collect()
        )

    def _note_call(self) -> None:
        self.calls_models = True

    def unload(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()
        self._asyncio_runner.close()


def _has_gaps(returned: object) -> bool:
    """Whether `execute` has left any request without a response."""
    return returned is None or (isinstance(returned, list | tuple) and None in returned)


def _forces_cpu_inputs(spec: InstanceSpec) -> bool:
    parameter = spec.config.document["parameters"].get("FORCE_CPU_ONLY_INPUT_TENSORS")
    if (text := parameter["string_value"] if parameter else "yes") not in ("yes", "no"):
        raise errors.ConfigError(f"FORCE_CPU_ONLY_INPUT_TENSORS must be yes or no, not {text!r}")
    return text == "yes"
