"""The interface of every backend, and how a model's exceptions become its callers' errors."""

import asyncio
import logging
import os
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from ...core.config import ModelConfig
from ...core.errors import BatchlineError, InvalidRequest, ModelError, Postponed, Retry
from ...core.messages import Parameters, Result, check_parameters, failure
from ...core.outputs import OutputError
from ...core.tensor import TensorLost
from ..devices.base import Device
from ..scheduling.sequences import loss_of_sequences
from ..scheduling.task import Task
from ..spec import InstanceSpec
from ..streams import ResponseStream

log = logging.getLogger(__name__)

#: What a backend's `gather` returns, and what its `compute` returns.
Gathered = TypeVar("Gathered")
Computed = TypeVar("Computed")

#: What a model may raise that is no `Exception`, and would end the instance if it got through.
EXITS = (SystemExit, asyncio.CancelledError)
#: How much of a model's traceback travels with its error.
_TRACEBACK_CHARACTERS = 8000


class Backend(ABC, Generic[Gathered, Computed]):
    """Owns one loaded model and its device.

    An ordinary batch goes through `gather`, `compute` and `scatter`, which are timed separately.
    A decoupled batch goes to `begin` instead, and its streams then to `advance` and `release`.
    """

    #: Whether the model has called another. If so, its instance drains before the others do.
    calls_models = False
    #: Whether an input that is on a GPU reaches the model there.
    takes_gpu_inputs = True
    #: Whether the model advances many streams in one step, which others may join at any time.
    batches_streams = False
    #: Whether a decoupled model's streams are generators, which take turns on one thread.
    has_generators = True

    def __init__(self, spec: InstanceSpec) -> None:
        self.spec = spec
        self.config = spec.config
        self.device = Device()
        if spec.gpu is not None:
            from ..devices.gpu import Gpu

            self.device = Gpu(spec.gpu, spec.cuda_ipc)
        self._pid = os.getpid()
        self._warned_of: set[str] = set()

    @abstractmethod
    def gather(self, tasks: list[Task]) -> Gathered:
        """Put the requests in the form that the model takes."""

    @abstractmethod
    def compute(self, inputs: Gathered) -> Computed:
        """Run the model."""

    @abstractmethod
    def scatter(self, inputs: Gathered, outputs: Computed, tasks: list[Task]) -> list[Result]:
        """Split the outputs into results for the tasks' members, in order.

        A result may cover several members of one task, but never two tasks. Its tensors may still
        be views of the model's arrays, until `Device.deliver` copies them.
        """

    def begin(self, streams: list[ResponseStream]) -> list[ResponseStream]:
        """Start a decoupled batch. Returns the streams that need calls to `advance` to go on."""
        return streams

    def step_key(self, stream: ResponseStream) -> Hashable:
        """Only streams with equal keys are advanced together."""
        return stream

    def advance(self, streams: list[ResponseStream]) -> None:
        """Take one step with these streams."""
        raise NotImplementedError

    def restart(self, stream: ResponseStream) -> None:
        """Reset a stream that has sent nothing yet, so that its next step is like its first."""

    def release(self, stream: ResponseStream) -> None:
        """Called once for each stream that `begin` returned, after its last step."""

    def wait_until_free(self, timeout_s: float | None, on_blocked: Callable[[], None]) -> None:
        """Called after `begin`. Returns once the model could start another decoupled batch.

        `on_blocked` is called each time the model has blocked its event loop for `timeout_s`.
        """

    def unload(self) -> None:
        """Called at a clean shutdown."""

    def response_parameters(self, parameters: Parameters | None) -> Parameters | None:
        """A checked copy of the parameters that a model has put on a response."""
        if not parameters:
            return None
        try:
            check_parameters(parameters)
        except ValueError as error:
            raise self.fault(f"response {error}") from None
        return dict(parameters)

    def as_exception(self, raised: BaseException) -> Exception:
        """Wrap one of `EXITS` in an ordinary exception, so that it fails only its requests."""
        if isinstance(raised, Exception):
            return raised
        if os.getpid() != self._pid:  # In a child that the model has forked, let the exit happen.
            raise raised
        return RuntimeError(f"the model ended with {raised!r}").with_traceback(raised.__traceback__)

    def warn_once(self, output: str, problem: str) -> None:
        if output not in self._warned_of:
            self._warned_of.add(output)
            log.warning("%s: %s", self.config, problem)

    def fault(self, problem: str) -> OutputError:
        """An error, for the caller to raise, that blames the model for `problem`."""
        return OutputError(f"{self.config}: {problem}")


def as_model_error(config: ModelConfig, raised: Exception) -> BatchlineError:
    """What the caller sees of an exception from a model."""
    if isinstance(raised, InvalidRequest):
        return InvalidRequest(str(raised))
    if isinstance(raised, TensorLost):
        return TensorLost(str(raised))
    if isinstance(raised, OutputError):
        return ModelError(str(raised))
    error: BatchlineError = ModelError(f"{config}: {type(raised).__name__}: {raised}")
    if isinstance(raised, Retry):
        error = Postponed.of(raised, str(config), config.max_attempts)
    # A traceback's end says the most. It may hold anything, including what UTF-8 cannot encode.
    text = "".join(traceback.format_exception(raised))[-_TRACEBACK_CHARACTERS:]
    error.traceback = text.encode(errors="backslashreplace").decode()
    return error


def error_for_callers(
    backend: Backend[Any, Any], raised: Exception, tasks: Sequence[Task]
) -> BatchlineError:
    """Turn an exception from running `tasks` into the error that their callers get.

    An unexpected one is also logged with its traceback, and the device is checked for a fault.
    """
    if not isinstance(raised, InvalidRequest | OutputError | Retry | TensorLost):
        ids = " ".join(filter(None, (task.request.id for task in tasks)))
        log.error("a request failed", exc_info=raised, extra={"request_id": ids})
        backend.device.check()
    return loss_of_sequences(tasks, raised) or as_model_error(backend.config, raised)


def may_run_again(config: ModelConfig, error: Exception) -> bool:
    """Whether the requests of a batch that raised may be rerun separately, to find the bad one.

    Not after a `Retry`, which applies to the whole batch. Nor for a stateful model, since the
    failed run may have changed its sequences' state.
    """
    return not (config.stateful or isinstance(error, Retry))


def error_for_each(config: ModelConfig, count: int, error: BatchlineError) -> BatchlineError:
    """The error to give each of `count` streams that failed together.

    An `InvalidRequest` may be about any one of them, so it becomes a `ModelError`, which blames
    no caller.
    """
    if count > 1 and isinstance(error, InvalidRequest):
        return ModelError(f"{config}: one of the requests that ran together was bad: {error}")
    return error


def fail_or_rerun(
    config: ModelConfig, batch: list[ResponseStream], error: BatchlineError
) -> list[ResponseStream]:
    """Fail the streams of an `execute` that has raised, except those that can run again alone.

    Returns the latter. They are the ones whose senders the model had not taken (`touched`), so no
    reader has seen any of their responses.
    """
    may_repeat = len(batch) > 1 and may_run_again(config, error)
    again = [stream for stream in batch if may_repeat and not stream.touched]
    error = error_for_each(config, sum(not stream.closed for stream in batch), error)
    for stream in batch:
        if stream not in again:
            stream.send(failure(error))
    return again
