"""A cohort of requests inside an instance, wherever it came from."""

import functools
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from ...broker.queue.delivery import QueueCohort, QueueOrigin
from ...core import cohorts
from ...core.config import ModelConfig
from ...core.convert import to_tensor
from ...core.errors import BatchlineError, ModelError
from ...core.messages import NO_COST, Request, Result, add_costs, failure
from ...core.scheduling import Control
from ...core.shapes import Shape
from ...core.tensor import Tensor, row_offsets, zeros
from ...core.tracing import Parent
from ...transport.steps import StepOrigin

#: Whom to answer: one entry in Redis, several, or a coordinator.
Origin: TypeAlias = QueueOrigin | StepOrigin


class Task(Struct, eq=False):
    """A cohort that has been checked, with all that its batcher and its model need to know."""

    config: ModelConfig
    #: None for a warm-up or a filler.
    origin: Origin | None
    request: Request
    #: In the shapes that the model takes.
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    #: Of all members together.
    rows: int
    #: Only tasks with equal keys may share a batch.
    batch_key: Hashable = None
    #: The size of the dimension that is padded.
    length: int = 0
    #: When the request was enqueued in Redis, or the step became ready in its coordinator.
    arrived_s: float = 0.0
    #: The earliest of the members' deadlines.
    deadline_s: float | None = None
    #: The request must share no batch: it is a retry, a suspect step or a last attempt.
    alone: bool = False
    #: The request came from Redis, and is not an ensemble's step.
    pulled: bool = False
    #: Says, on any thread, why the task should stop now, if it should.
    check_stop: Callable[["Task"], BatchlineError | None] = lambda _: None
    #: Lower ranks run first. `core.scheduling.rank` makes it from the priority level.
    rank: int = 0
    #: How many requests the cohort has.
    count: int = 1
    #: When the queue timeout passes.
    start_by_s: float | None = None
    #: For a step: the time that the rest of its ensemble will need before the deadline.
    reserve_s: float = 0.0
    #: The task only fills rows of a batch. Nobody gets its outputs, and it is in no statistics.
    filler: bool = False
    #: The row and the `request.state` of the request's sequence.
    slot: int = 0
    state: dict[str, Any] | None = None
    cache_key: bytes | None = None
    #: Set once the request is split over batches. The tasks of all its parts share it.
    parts: "Parts | None" = None
    #: Whether large outputs may be sent as references to this instance's shared memory.
    has_readers_nearby: bool = False
    #: For a step: the names of the outputs that may stay on the GPU.
    kept_on_gpu: Sequence[str] = ()
    #: The task's own span, if it is traced and has begun.
    span: Parent | None = None
    #: The task's place in the order in which tenants take turns. The batcher sets it.
    turn: float = 0.0
    _members: "list[Task] | None" = None

    @property
    def tenant(self) -> str:
        return self.request.tenant

    @property
    def cancelled(self) -> bool:
        return self.check_stop(self) is not None

    @property
    def has_started(self) -> bool:
        """Whether an earlier part of a split request has run."""
        return self.parts is not None and self.parts.started

    @property
    def entries(self) -> int:
        """How many entries of a queue the task was read from, if it was pulled."""
        return self.count if isinstance(self.origin, QueueCohort) else 1

    @property
    def may_share_outputs(self) -> bool:
        """Whether large outputs may stay in the instance's arena."""
        return self.has_readers_nearby and self.parts is None

    @property
    def is_split(self) -> bool:
        return self.parts is not None

    @property
    def padded_shapes(self) -> list[Shape]:
        """The shape of a row of each input that may be padded."""
        return [self.inputs[name].shape[1:] for name in self.config.pad if name in self.inputs]

    def members(self) -> "Sequence[Task]":
        """A task for each request. They are the same ones each time."""
        if self.count == 1:
            return (self,)
        self._members = self._members or self.divide(range(self.count + 1))
        return self._members

    def divide(self, cuts: Sequence[int]) -> "list[Task]":
        """Divide a cohort: a task for the members between each position and the next."""
        origin = self.origin
        assert origin is not None
        member_rows = self.rows // self.count
        tasks = []
        requests = cohorts.divide_request(replace(self.request, inputs=self.inputs), cuts)
        for request, (start, stop) in zip(requests, pairwise(cuts), strict=True):
            task = replace(self, request=request, inputs=request.inputs, _members=None)
            task.origin = origin.part(start, stop)
            task.count = stop - start
            task.rows = member_rows * task.count
            task.deadline_s = cohorts.deadline_s(self.request.members[start:stop])
            if isinstance(origin, QueueCohort):
                task.arrived_s += origin.deliveries[start].enqueued_s - origin.enqueued_s
            tasks.append(task)
        return tasks

    def take(self, rows: int) -> "Task":
        """Split a request: a task for its next `rows` rows. This task keeps the rest."""
        if self.parts is None:
            if rows == self.rows:
                return self
            self.parts = Parts(self.config, self.inputs, self.rows)
        self.rows -= rows
        return replace(self, inputs=self.parts.cut(rows), rows=rows)

    def slot_filler(self) -> "Task":
        """A stand-in for an empty slot of a sequence batch: zeros in the same shapes, and false
        for each control. Shape tensors keep their values, since they are shapes.
        """
        assert self.config.sequencing is not None
        specs = self.config.model_inputs
        inputs = {
            name: tensor if specs[name].is_shape_tensor else zeros(tensor.datatype, tensor.shape)
            for name, tensor in self.inputs.items()
        }
        for control in self.config.sequencing.controls:
            if control.kind != "CORRID":  # A model may use values other than zero for false.
                inputs[control.name] = control_flag(control, False, inputs[control.name].shape)
        return self._filler(inputs, self.rows)

    def padding(self, rows: int, repeat: Callable[[Tensor, int], Tensor]) -> "Task":
        """A filler of `rows` copies of the first row, which unlike zeros is sure to be valid."""
        inputs = dict(self.inputs)
        for name, (datatype, shape, data) in inputs.items():
            if self.config.model_inputs[name].batched:
                first = data[: row_offsets(cohorts.stacked(inputs[name], self.count))[1]]
                inputs[name] = repeat(Tensor(datatype, (1, *shape[1:]), first), rows)
        return self._filler(inputs, rows, self.request.parameters)

    def _filler(self, inputs: dict[str, Tensor], rows: int, parameters: Any = None) -> "Task":
        request = Request("", "", inputs, parameters=parameters or {})
        return Task(self.config, None, request, inputs, (), rows, filler=True)


def divided_like(tasks: Sequence[Task], results: Sequence[Result]) -> list[Task]:
    """One task for each result, where a cohort's members have got different results."""
    matched = []
    counts = (result.count for result in results)
    for task in tasks:
        cuts = [0]
        while cuts[-1] < task.count:
            cuts.append(cuts[-1] + next(counts))
        matched += task.divide(cuts) if len(cuts) > 2 else [task]
    return matched


@functools.cache
def control_flag(control: Control, value: bool, shape: Shape) -> Tensor:
    return to_tensor(control.false_true[value], control.datatype).with_shape(shape)


class Parts(Struct, eq=False):
    """A request that is spread over batches. Its parts run, and are answered, in order."""

    _config: ModelConfig
    _inputs: dict[str, Tensor]
    _rows: int
    #: The request has had its answer, which is an error if any part is still to run.
    settled: bool = False
    #: Where each row starts in the data, by input.
    _offsets: dict[str, Sequence[int]] = field(default_factory=dict)
    #: How many rows have been handed out so far.
    cut_rows: int = 0
    _results: list[Result] = field(default_factory=list)

    @property
    def started(self) -> bool:
        return bool(self._results)

    def cut(self, rows: int) -> dict[str, Tensor]:
        """The inputs of the next part, which has this many rows."""
        start = self.cut_rows
        self.cut_rows += rows
        inputs = dict(self._inputs)
        for name, tensor in inputs.items():
            if self._config.inputs[name].batched:
                if name not in self._offsets:
                    self._offsets[name] = row_offsets(tensor)
                offsets = self._offsets[name]
                data = tensor.data[offsets[start] : offsets[self.cut_rows]]
                inputs[name] = Tensor(tensor.datatype, (rows, *tensor.shape[1:]), data)
        return inputs

    def add(self, result: Result) -> Result | None:
        """Take a part's result. Returns the request's answer at its last part or first error."""
        if self.settled:
            return None
        self._results.append(result)
        if result.error is None and self.cut_rows < self._rows:
            return None
        self.settled = True
        try:
            joined = result if result.error else self._joined()
        except ModelError as error:
            joined = failure(error)
        cost = NO_COST
        for part in self._results:
            cost = add_costs(cost, part.cost)
        joined.cost = cost._replace(queue_seconds=self._results[0].cost.queue_seconds)
        return joined

    def _joined(self) -> Result:
        config, first = self._config, self._results[0]
        outputs: dict[str, Tensor] = {}
        parameters: dict[str, Any] = {}
        for part in self._results:
            parameters.update(part.parameters or {})
        for name in dict.fromkeys(name for part in self._results for name in part.outputs):
            parts = [part.outputs[name] for part in self._results if name in part.outputs]
            kinds = {(tensor.datatype, tensor.shape[1:]) for tensor in parts}
            if len(parts) < len(self._results) or len(kinds) > 1 or not parts[0].shape:
                raise ModelError(
                    f"{config}: output {name!r} cannot be joined from the parts of a split "
                    f"request, whose shapes are {[list(tensor.shape) for tensor in parts]}"
                )
            outputs[name] = parts[0]
            if config.outputs[name].batched:
                shape = (sum(tensor.shape[0] for tensor in parts), *parts[0].shape[1:])
                outputs[name] = Tensor(parts[0].datatype, shape, b"".join(t.data for t in parts))
        return Result(outputs, None, parameters, version=first.version)
