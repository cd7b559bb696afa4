"""One request's way through an ensemble: results in, and out come the steps that can now run."""

from collections.abc import Mapping
from operator import add
from typing import TypeAlias

from ..core.errors import BatchlineError, InvalidRequest
from ..core.messages import NO_COST, Request, Result, as_cost
from ..core.outputs import reshape_output
from ..core.tensor import Tensor
from .plan import Ensemble, PlannedStep, Read

Dispatch: TypeAlias = tuple[PlannedStep, Request]


class Context:
    """The methods return the steps to run. Once `result` is set, the context is over."""

    __slots__ = (
        "_awaited",
        "_config",
        "_cost",
        "_plan",
        "_reads_left",
        "_request",
        "_unfinished",
        "result",
        "tensors",
    )

    def __init__(self, ensemble: Ensemble, request: Request, outputs: tuple[str, ...]) -> None:
        self._config, self._request = ensemble.config, request
        self._plan = plan = ensemble.plan(outputs)
        self._awaited = plan.awaited.copy()
        self._reads_left = plan.read_counts.copy()
        self._unfinished = len(plan.awaited)
        self._cost = NO_COST
        #: What something has yet to read. An optional input that was left out is None.
        self.tensors: dict[str, Tensor | None] = {}
        self.result: Result | None = None

    def start(self, inputs: Mapping[str, Tensor]) -> list[Dispatch]:
        ready: list[Dispatch] = []
        for name in self._config.inputs:
            if name in self._reads_left:
                self._write(name, inputs.get(name), ready)
        return ready

    def step_finished(self, step: PlannedStep, result: Result) -> list[Dispatch]:
        if self.result is not None:
            return []  # Another branch has failed.
        self._cost = as_cost(map(add, self._cost, result.cost))
        if result.error is not None:
            return self._fail(result.error.within(f"{self._config}, {step.step}"))
        ready: list[Dispatch] = []
        for name, tensor in step.writes.items():
            if name not in result.outputs:
                return self._fail(
                    InvalidRequest(
                        f"{self._config}: deadlock: {step.step} did not return its output "
                        f"{name!r}, so tensor {tensor!r} is never written"
                    )
                )
            self._write(tensor, result.outputs[name], ready)
        self._unfinished -= 1
        if not self._unfinished:
            self._respond()
        return ready

    def _write(self, name: str, tensor: Tensor | None, ready: list[Dispatch]) -> None:
        self.tensors[name] = tensor
        for step in self._plan.readers.get(name, ()):
            self._awaited[step] -= 1
            if not self._awaited[step]:
                request = self._request.for_step(self._read(step.reads), step.outputs)
                ready.append((step, request))

    def _read(self, reads: tuple[Read, ...]) -> dict[str, Tensor]:
        found = {}
        for read in reads:
            self._reads_left[read.tensor] -= 1
            if self._reads_left[read.tensor]:
                tensor = self.tensors[read.tensor]
            else:
                tensor = self.tensors.pop(read.tensor)
            if tensor is not None:
                found[read.name] = read.adapt(tensor)
        return found

    def _respond(self) -> None:
        config = self._config
        try:
            outputs = {
                name: reshape_output(config, config.outputs[name], tensor)
                for name, tensor in self._read(self._plan.outputs).items()
            }
        except BatchlineError as error:
            self._fail(error)
        else:
            version = config.resolve_version(self._request.version)
            self.result = Result(outputs, cost=self._cost, version=version)

    def _fail(self, error: BatchlineError) -> list[Dispatch]:
        self.tensors.clear()
        self.result = Result({}, error, cost=self._cost)
        return []
