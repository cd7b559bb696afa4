"""The context of an ensemble that has decoupled steps.

Each read of a tensor is a queue, and a step runs whenever all of its queues have a value. A step's
results enter the queues in the order in which its runs were started, however they came back. So
the n-th values of all tensors belong together, and an error takes its place behind what came first.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...core.errors import BatchlineError, ModelError
from ...core.messages import Result, add_costs
from ...core.tensor import Tensor
from ...core.window import DEFAULT_WINDOW, WINDOW_BYTES, Window
from .context import ABSENT, SKIPPED, Context, Gap, Run, Steering, Value
from .plan import PlannedStep, Read

#: How many runs of one step a request may have under way. A decoupled step gets fewer, since only
#: its oldest run can pass results on, while each of the others buffers a whole window of them.
_MAX_RUNS, _MAX_DECOUPLED_RUNS = 32, 4
#: How many values a queue holds before the step that writes it has to wait.
_MAX_QUEUED_VALUES = 32
#: How far a queue may grow beyond that, for a join whose other side is behind.
_MAX_UNPAIRED_VALUES, _MAX_UNPAIRED_BYTES = 100_000, 64 * 2**20


@dataclass(slots=True, eq=False)
class _Edge:
    """The queue of one tensor's values for one reader. `size` is in bytes."""

    values: deque[tuple[Value, Steering | None]] = field(default_factory=deque)
    size: int = 0
    #: The tensor's writer will add no more values.
    closed: bool = False
    #: The reader will take no more values.
    dropped: bool = False
    #: One value serves every run: a single condition, an input that was left out, or the gap in
    #: place of a stream that was skipped whole.
    repeats: bool = False

    def put(self, value: Value, steering: Steering | None) -> None:
        if not self.dropped:
            self.values.append((value, steering))
            self.size += _size(value)


@dataclass(slots=True, eq=False)
class _Reader:
    """A step, or the ensemble's response."""

    edges: list[_Edge]
    #: The reader has taken all that it ever will.
    exhausted: bool = False

    def has_values(self) -> bool:
        """Whether every edge has a value. If an empty edge is closed, this exhausts the reader."""
        if self.exhausted:
            return False
        waiting = [edge for edge in self.edges if not edge.values]
        if any(edge.closed for edge in waiting):
            self.exhaust()
        return not waiting

    def take(self) -> tuple[list[Value], Steering | None]:
        values, steering = [], None
        for edge in self.edges:
            value, steered = edge.values[0]
            if not edge.repeats:
                edge.values.popleft()
                edge.size -= _size(value)
            values.append(value)
            steering = steering or steered
        self.exhausted = all(edge.repeats for edge in self.edges)
        return values, steering

    def exhaust(self) -> None:
        """Take no more values. Those still queued have no partner, so are dropped, as in Triton."""
        self.exhausted = True
        for edge in self.edges:
            edge.dropped, edge.size = True, 0
            edge.values.clear()


@dataclass(slots=True, eq=False)
class _Stage:
    """One step in one context: the queues that it reads, and its runs under way, oldest first."""

    step: PlannedStep
    reader: _Reader
    runs: deque[Run] = field(default_factory=deque)
    done: bool = False
    error: BatchlineError | None = None

    def is_whole_stream(self) -> bool:
        """Whether the step's one run stands for all the values of a stream."""
        reads = self.step.reads
        edges = zip(reads, self.reader.edges, strict=True)
        streams = self.step.config.decoupled or any(read.is_streamed for read in reads)
        return streams and all(edge.repeats or not read.is_streamed for read, edge in edges)


class StreamingContext(Context):
    """For an ensemble with a decoupled step: steps may run many times, and responses stream."""

    def start(self, inputs: Mapping[str, Tensor]) -> None:
        self._edges: defaultdict[str, list[_Edge]] = defaultdict(list)
        self._stages = [_Stage(step, self._reader(step.reads)) for step in self._plan.awaited]
        self._output = self._reader(self._plan.outputs)
        self._window = Window(self._request.window or DEFAULT_WINDOW)
        self._sent = 0
        #: The latest result of a step was an empty final response.
        self._ends_explicitly = False
        for name in self._config.inputs:
            for edge in self._edges[name]:
                edge.put(inputs.get(name, ABSENT), None)
                edge.closed = True
                edge.repeats |= name not in inputs

    def step_result(self, run: Run, result: Result) -> None:
        self._costs[0] = add_costs(self._costs[0], result.cost)
        if run.buffer is not None and not self.over:
            run.buffer.append(result)
            self._ends_explicitly = result.explicit or result.step_explicit

    def acknowledge(self, count: int) -> None:
        self._window.acknowledge(count)

    def advance(self) -> None:
        while not self.over and (self._flow() or self._unjam()):
            pass

    def discard(self) -> None:
        super().discard()
        self._drop_values()

    def _reader(self, reads: Sequence[Read]) -> _Reader:
        reader = _Reader([_Edge(repeats=r.is_condition and not r.is_streamed) for r in reads])
        for read, edge in zip(reads, reader.edges, strict=True):
            self._edges[read.tensor].append(edge)
        return reader

    def _flow(self) -> bool:
        """One pass: start the runs that have values, pass on results, close the queues of finished
        steps, and respond. Returns whether anything happened.
        """
        moved = False
        for stage in self._stages:
            while self._may_run(stage) and stage.reader.has_values():
                self._run(stage)
                moved = True
            while (
                stage.runs
                and stage.runs[0].buffer
                and self._has_room(stage, stage.runs[0].buffer[0])
            ):
                self._pass_on_result(stage)
                moved = True
            if (
                not (stage.done or stage.runs or stage.reader.has_values())
                and stage.reader.exhausted
            ):
                stage.done = moved = True
                for edge in self._outgoing(stage):
                    edge.closed = True
        return self._emit() or moved

    def _unjam(self) -> bool:
        """If every running step waits for room in a full queue, let each pass on a result anyway.

        A join can lack a value that is stuck behind a full queue, and would otherwise wait for
        ever. Returns whether any result was passed on.
        """
        running = [stage for stage in self._stages if stage.runs]
        if not self._window.is_open or not all(stage.runs[0].buffer for stage in running):
            return False  # No deadlock: the stream waits for its reader, or for a model.
        for tensor, edges in self._edges.items():
            if any(
                e.size > _MAX_UNPAIRED_BYTES or len(e.values) > _MAX_UNPAIRED_VALUES for e in edges
            ):
                self._end(
                    ModelError(
                        f"{self._config}: too many values of tensor {tensor!r} are waiting for "
                        "those of the tensors that they are joined with"
                    )
                )
                return False
        for stage in running:
            self._pass_on_result(stage)
        return bool(running)

    def _may_run(self, stage: _Stage) -> bool:
        most = _MAX_DECOUPLED_RUNS if stage.step.config.decoupled else _MAX_RUNS
        if len(stage.runs) >= min(self._config.max_inflight or most, self._queue_limit(stage.step)):
            return False
        return sum(run.input_bytes for run in stage.runs) < WINDOW_BYTES

    def _queue_limit(self, step: PlannedStep) -> float:
        """The most runs that the model's queue limits allow, so that a request cannot overflow that
        queue all by itself.
        """
        queueing = step.config.queueing
        if not queueing.has_policies:
            return math.inf
        size = queueing.policy(queueing.level(self._request.priority)).max_size
        return min(size or math.inf, queueing.max_rows // step.config.batching.max_rows or math.inf)

    def _has_room(self, stage: _Stage, result: Result) -> bool:
        most = 1 if self._config.max_inflight else _MAX_QUEUED_VALUES
        return not self._values(stage.step, result) or all(
            len(edge.values) < most and edge.size < WINDOW_BYTES for edge in self._outgoing(stage)
        )

    def _values(self, step: PlannedStep, result: Result) -> Mapping[str, Value]:
        """What a result adds to the queues, by output.

        A gap keeps the place of an output that was left out, so that later values pair up rightly.
        But if a step could not run without that output, it waits for a later response to bring it.
        """
        if len(result.outputs) >= len(step.writes):
            return result.outputs
        left_out = step.writes.keys() - result.outputs.keys() - set(result.skipped)
        keeps_places = result.left_out if step.config.decoupled or step.nested else result.outputs
        if not keeps_places or any(step.writes[name] in self._plan.required for name in left_out):
            left_out = set()
        gaps = dict.fromkeys(left_out, ABSENT) | dict.fromkeys(result.skipped, SKIPPED)
        return {**gaps, **result.outputs}

    def _outgoing(self, stage: _Stage) -> list[_Edge]:
        return [edge for tensor in stage.step.writes.values() for edge in self._edges[tensor]]

    def _run(self, stage: _Stage) -> None:
        values, steering = stage.reader.take()
        buffer: deque[Result] = deque()
        run = Run(self, stage.step, steering, buffer, input_bytes=sum(map(_size, values)))
        stage.runs.append(run)
        try:
            request = self._step_request(stage.step, values, steering)
        except BatchlineError as error:
            buffer.append(Result({}, error))
            return
        if request is None:
            buffer.append(Result({}, skipped=stage.step.outputs))
            # Repeat the gap for a skipped stream: a single one would end any that it is joined to.
            if stage.is_whole_stream():
                for edge in self._outgoing(stage):
                    edge.repeats = True
            return
        if stage.step.config.decoupled:
            request.window = 1 if self._config.max_inflight else DEFAULT_WINDOW
            request.survives_errors = False  # As in Triton, a step's error ends its ensemble.
        self.ready.append((run, request))

    def _pass_on_result(self, stage: _Stage) -> None:
        """Move the next result of the stage's oldest run into the queues. An error ends the stage,
        and `_emit` reports it once the values ahead of it have gone out.
        """
        run = stage.runs[0]
        assert run.buffer is not None
        result = run.buffer.popleft()
        try:
            if result.error is not None:
                raise self._blame(run, result.error)
            steering = self._steering(run, result.parameters)
        except BatchlineError as error:
            stage.error = error.with_traceback(None)
            stage.reader.exhaust()
            while stage.runs:
                stage.runs.pop().buffer = None
            return
        values = self._values(stage.step, result)
        for name, tensor in stage.step.writes.items():
            if name in values:
                for edge in self._edges[tensor]:
                    edge.put(values[name], steering)
        run.taken += 1
        if result.final:
            stage.runs.popleft()
        elif run not in self.acks:
            self.acks.append(run)

    def _emit(self) -> bool:
        """Make the responses that the window has room for, and the final one if all is done.
        Returns whether any values were taken.
        """
        emitted, error = False, None
        try:
            while self._output.has_values() and self._window.is_open:
                result = self._response(*self._output.take())
                emitted = True
                if result.outputs or self.parent is not None:
                    self._send(result, final=False)
        except BatchlineError as fault:
            error = fault
        if error is None and self._output.exhausted:
            # The error furthest downstream is about the earliest value, so it is what ended things.
            error = next((stage.error for stage in reversed(self._stages) if stage.error), None)
        if error or (self._output.exhausted and all(stage.done for stage in self._stages)):
            self._end(error)
        return emitted

    def _end(self, error: BatchlineError | None) -> None:
        self._send(Result({}, error, step_explicit=self._ends_explicitly), final=True)
        self._drop_values()

    def _drop_values(self) -> None:
        self._output.exhaust()
        self._stages.clear()
        self._edges.clear()
        self.ready.clear()

    def _send(self, result: Result, *, final: bool) -> None:
        result.index, result.final = self._sent, final
        self._sent += 1
        self._window.add(result.size)
        self._respond(result)


def _size(value: Value) -> int:
    return 0 if isinstance(value, Gap) else len(value.data)
