"""One cohort's way through an ensemble: results in, and out come the steps that can now run."""

import copy
import enum
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from ...core.cohorts import cuts_between, divide_request, divide_tensors
from ...core.errors import BatchlineError, InvalidRequest
from ...core.messages import NO_COST, Cost, Parameters, Request, Result, as_cost, checked_options
from ...core.outputs import reshape_output
from ...core.tensor import Tensor
from .plan import Ensemble, PlannedStep, Read


class Gap(enum.Enum):
    """Why there is no tensor."""

    ABSENT = "it was left out, by the caller or by a step of a stream"
    SKIPPED = "its step did not run, because of a `when`"


class Steering(NamedTuple):
    """The sequence that a step has put its outputs in, for the steps that read them."""

    sequence_id: int | str | None
    sequence_start: bool
    sequence_end: bool


Value: TypeAlias = Tensor | Gap
ABSENT, SKIPPED = Gap.ABSENT, Gap.SKIPPED


class Run(Struct, eq=False):
    """One run of a step. In a streaming ensemble, a step runs once for each set of inputs."""

    context: "Context"
    planned: PlannedStep
    steering: Steering | None
    #: Only in a streaming context: the results that wait for their turn, how many have been passed
    #: on, and the size of the run's inputs. The buffer is None once the results are unwanted.
    buffer: deque[Result] | None = None
    taken: int = 0
    input_bytes: int = 0
    #: Set by the scheduler: the `RoutedStep` or the nested `Context` that carries this run out.
    carrier: Any = None
    #: Set by the scheduler if the step is an ensemble: when it began, and each request's rows.
    opened_s: float = 0.0
    rows: int = 0


class Context:
    """Call `start`, then `step_result` and `acknowledge` as things happen, then `advance`. What
    is to be done gathers in `ready`, `responses` and `acks`, for the caller to take.
    """

    __slots__ = (
        "_config",
        "_costs",
        "_plan",
        "_request",
        "acks",
        "over",
        "parent",
        "ready",
        "responses",
        "root",
        "undecided",
    )

    def __init__(self, ensemble: Ensemble, request: Request, outputs: tuple[str, ...]) -> None:
        self._config, self._request = ensemble.config, request
        self._plan = ensemble.plan(outputs)
        #: What has been spent since the last response.
        self._costs: list[Cost] = [NO_COST]
        self.ready: list[tuple[Run, Request]] = []
        self.responses: list[Result] = []
        #: The streaming runs whose results have been taken, and which may therefore send more.
        self.acks: list[Run] = []
        #: The steps on whose `when` the cohort's members disagree. They wait for it to divide.
        self.undecided: list[PlannedStep] = []
        #: The final response has been made.
        self.over = False
        #: Set by the scheduler: the `Root`, and if this context is nested, the run that it is.
        self.root: Any = None
        self.parent: Run | None = None

    def start(self, inputs: Mapping[str, Tensor]) -> None:
        raise NotImplementedError

    def step_result(self, run: Run, result: Result) -> None:
        raise NotImplementedError

    def acknowledge(self, count: int) -> None:
        """The reader has taken this many responses in all."""

    def advance(self) -> None:
        """Do all that has become possible."""

    def disagreement(self) -> list[int]:
        """Where to divide the cohort so that an undecided step can go on."""
        raise NotImplementedError

    def divide(self, cuts: Sequence[int]) -> "list[Context]":
        """A copy of this context for each part of the cohort. `ready` and `responses` must be
        empty, since they are not copied.
        """
        raise NotImplementedError

    def discard(self) -> None:
        """Let go of everything, because the request has ended without this context."""
        self.over, self.parent = True, None
        self.ready.clear()
        self.responses.clear()
        self.acks.clear()

    def _step_request(
        self, step: PlannedStep, values: Sequence[Value], steering: Steering | None
    ) -> Request | None:
        """The step's request, given a value for each of its reads. None if the step is skipped."""
        inputs = {}
        for read, value in zip(step.reads, values, strict=True):
            if read.is_condition:
                if isinstance(value, Gap) or not self._is_true(step, read.tensor, value):
                    self._check_may_skip(step, steering)
                    return None
            elif not isinstance(value, Gap):
                inputs[read.name] = read.adapt(value) if read.crossing else value
            elif value is SKIPPED and not step.config.inputs[read.name].optional:
                self._check_may_skip(step, steering)
                return None
        request = self._request.for_step(inputs, step.outputs)
        if steering is not None:
            request.sequence_id, request.sequence_start, request.sequence_end = steering
        return request

    def _check_may_skip(self, step: PlannedStep, steering: Steering | None) -> None:
        sequence = steering or self._request
        if step.config.stateful and (sequence.sequence_start or sequence.sequence_end):
            raise InvalidRequest(
                f"{self._config}: {step.declared} is stateful, so it cannot be skipped at the "
                "start or the end of a sequence"
            )

    def _is_true(self, step: PlannedStep, name: str, tensor: Tensor) -> bool:
        if not _is_flag(tensor):
            raise InvalidRequest(
                f"{self._config}: tensor {name!r}, the condition of {step.declared}, must be one "
                f"BOOL but is {tensor.datatype} {list(tensor.shape)}"
            )
        return tensor.data[0] != 0

    def _steering(self, run: Run, parameters: Parameters | None) -> Steering | None:
        """The sequence of a run's outputs: as its response's parameters say, or else its own."""
        if not parameters or parameters.keys().isdisjoint(Steering._fields):
            return run.steering
        try:
            given = checked_options({name: parameters.get(name) for name in Steering._fields})
        except ValueError as error:
            place = f"{self._config}, {run.planned.declared}"
            raise InvalidRequest(f"{place}: the response parameter {error}") from None
        inherited = (run.steering or self._request).sequence_id
        start, end = given.get("sequence_start", False), given.get("sequence_end", False)
        return Steering(given.get("sequence_id", inherited), start, end)

    def _response(self, values: Sequence[Value], steering: Steering | None) -> Result:
        config, request = self._config, self._request
        result = Result({}, version=config.resolve_version(request.version))
        for read, value in zip(self._plan.outputs, values, strict=True):
            if value is ABSENT:
                result.left_out = True
            elif isinstance(value, Gap):
                result.skipped += (read.name,)
            else:
                result.outputs[read.name] = reshape_output(
                    config, config.outputs[read.name], read.adapt(value)
                )
        if (sequence := steering or request).sequence_id:
            result.parameters = {name: getattr(sequence, name) for name in Steering._fields}
        return result

    def _respond(self, result: Result) -> None:
        result.cost = as_cost(map(sum, zip(*self._costs)))  # noqa: B905
        self._costs = [NO_COST]
        self.responses.append(result)
        self.over = result.final

    def _blame(self, run: Run, error: BatchlineError) -> BatchlineError:
        return error.within(f"{self._config}, {run.planned.declared}")


class UnaryContext(Context):
    """For an ensemble with no decoupled step: each step runs once, and there is one response."""

    __slots__ = ("_awaited", "_has_gaps", "_reads_left", "_steered", "_unfinished", "tensors")

    def start(self, inputs: Mapping[str, Tensor]) -> None:
        plan = self._plan
        self._awaited, self._reads_left = plan.awaited.copy(), plan.read_counts.copy()
        # Writing the inputs counts as a step, since the response may need any of them.
        self._unfinished = len(plan.awaited) + 1
        #: The tensors whose steps have put them in a sequence.
        self._steered: dict[str, Steering] = {}
        self._has_gaps = len(inputs) < len(self._config.inputs)
        #: The tensors that have been written, each until its last reader has taken it.
        self.tensors: dict[str, Value] = {}
        try:
            for name in self._config.inputs:
                if name in self._reads_left:
                    self._write(name, inputs.get(name, ABSENT))
            self._finished_one()
        except BatchlineError as error:
            self._fail(error)

    def step_result(self, run: Run, result: Result) -> None:
        if self.over:
            return  # Another branch has failed.
        self._costs.append(result.cost)
        try:
            if result.error is not None:
                raise self._blame(run, result.error)
            if (result.parameters or run.steering) and (
                steering := self._steering(run, result.parameters)
            ):
                self._steered |= dict.fromkeys(run.planned.writes.values(), steering)
            for name, tensor in run.planned.writes.items():
                if name in result.outputs:
                    self._write(tensor, result.outputs[name])
                elif name in result.skipped:
                    self._skip(tensor)
                elif result.left_out and run.planned.nested:
                    # The nested ensemble's output is an optional input, which it was not given.
                    self._has_gaps = True
                    self._write(tensor, ABSENT)
                else:
                    raise InvalidRequest(
                        f"{self._config}: deadlock: {run.planned.declared} did not return its "
                        f"output {name!r}, so tensor {tensor!r} is never written"
                    )
            self._finished_one()
        except BatchlineError as error:
            self._fail(error)

    def advance(self) -> None:
        if self.undecided and not self.over:
            steps, self.undecided = self.undecided, []
            try:
                for step in steps:
                    self._begin(step)
            except BatchlineError as error:
                self._fail(error)

    def disagreement(self) -> list[int]:
        return [0, *self._condition_cuts(self.undecided[0]), self._request.count]

    def divide(self, cuts: Sequence[int]) -> list[Context]:
        present = {name: v for name, v in self.tensors.items() if not isinstance(v, Gap)}
        parts: list[Context] = []
        for request, tensors in zip(
            divide_request(self._request, cuts), divide_tensors(present, cuts), strict=True
        ):
            part = copy.copy(self)
            part._request, part.tensors = request, self.tensors | tensors
            part._awaited, part._reads_left = self._awaited.copy(), self._reads_left.copy()
            part._costs, part._steered = self._costs.copy(), self._steered.copy()
            part.ready, part.responses, part.undecided = [], [], self.undecided.copy()
            parts.append(part)
        return parts

    def _condition_cuts(self, step: PlannedStep) -> list[int]:
        """The positions at which a member's condition for the step differs from that of the member
        before it. Empty if the whole cohort agrees.
        """
        flags = self.tensors[step.declared.condition] if step.declared.condition else SKIPPED
        if isinstance(flags, Gap) or not _is_flag(flags):
            return []
        return cuts_between(map(bool, flags.data))[1:-1]

    def _write(self, name: str, value: Value) -> None:
        self.tensors[name] = value
        for step in self._plan.readers.get(name, ()):
            self._awaited[step] -= 1
            if not self._awaited[step]:
                self._begin(step)

    def _begin(self, step: PlannedStep) -> None:
        """Make a step whose tensors have all been written ready, skipped or undecided."""
        if step.is_plain and not (self._has_gaps or self._steered):  # The usual case, kept fast.
            inputs: Any = {read.name: self._take(read.tensor) for read in step.reads}
            self.ready.append((Run(self, step, None), self._request.for_step(inputs, step.outputs)))
            return
        if self._condition_cuts(step):
            self.undecided.append(step)
            return
        values, steering = self._read(step.reads)
        if request := self._step_request(step, values, steering):
            self.ready.append((Run(self, step, steering), request))
            return
        for tensor in step.writes.values():
            self._skip(tensor)
        self._finished_one()

    def _skip(self, name: str) -> None:
        self._has_gaps = True
        self._write(name, SKIPPED)

    def _take(self, name: str) -> Value:
        self._reads_left[name] = left = self._reads_left[name] - 1
        return self.tensors[name] if left else self.tensors.pop(name)

    def _read(self, reads: Sequence[Read]) -> tuple[list[Value], Steering | None]:
        values = [self._take(read.tensor) for read in reads]
        if not self._steered:
            return values, None
        # If several of the tensors are in sequences, the first decides.
        return values, next(filter(None, (self._steered.get(read.tensor) for read in reads)), None)

    def _finished_one(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._respond(self._response(*self._read(self._plan.outputs)))

    def _fail(self, error: BatchlineError) -> None:
        self.tensors.clear()
        self.ready.clear()
        self.undecided.clear()
        self._respond(Result({}, error.with_traceback(None)))


def _is_flag(tensor: Tensor) -> bool:
    return tensor.datatype == "BOOL" and math.prod(tensor.shape) == 1
