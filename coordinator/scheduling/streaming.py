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

#: How many runs of one step a request may have under way. Of a decoupled step's, only the oldest
#: can pass anything on, while each of the others fills a window.
_RUNS, _DECOUPLED_RUNS = 32, 4
_QUEUED_VALUES = 32
#: How far a queue may grow beyond that, for a join whose other side is behind.
_MOST_UNPAIRED_VALUES, _MOST_UNPAIRED_BYTES = 100_000, 64 * 2**20


@dataclass(slots=True, eq=False)
class _Edge:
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
        """What is left on the other edges has no partner, and is dropped, as it is in Triton."""
        self.exhausted = True
        for edge in self.edges:
            edge.dropped, edge.size = True, 0
            edge.values.clear()


@dataclass(slots=True, eq=False)
class _Stage:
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
    def start(self, inputs: Mapping[str, Tensor]) -> None:
        self._edges: defaultdict[str, list[_Edge]] = defaultdict(list)
        self._stages = [_Stage(step, self._reader(step.reads)) for step in self._plan.awaited]
        self._output = self._reader(self._plan.outputs)
        self._window = Window(self._request.window or DEFAULT_WINDOW)
        self._count = 0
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
                self._release(stage)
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
        """A join can lack a value that is stuck behind a full queue. Then that queue must grow."""
        heads = [stage for stage in self._stages if stage.runs]
        if not self._window.is_open or not all(stage.runs[0].buffer for stage in heads):
            return False  # The reader, or a model, has yet to make its move.
        for tensor, edges in self._edges.items():
            if any(
                e.size > _MOST_UNPAIRED_BYTES or len(e.values) > _MOST_UNPAIRED_VALUES
                for e in edges
            ):
                self._end(
                    ModelError(
                        f"{self._config}: too many values of tensor {tensor!r} are waiting for "
                        "those of the tensors that they are joined with"
                    )
                )
                return False
        for stage in heads:
            self._release(stage)
        return bool(heads)

    def _may_run(self, stage: _Stage) -> bool:
        most = _DECOUPLED_RUNS if stage.step.config.decoupled else _RUNS
        if len(stage.runs) >= min(self._config.max_inflight or most, self._queue_room(stage.step)):
            return False
        return sum(run.input_bytes for run in stage.runs) < WINDOW_BYTES

    def _queue_room(self, step: PlannedStep) -> float:
        """A request must not overload a step all by itself."""
        queueing = step.config.queueing
        if not queueing.has_policies:
            return math.inf
        size = queueing.policy(queueing.level(self._request.priority)).max_size
        return min(size or math.inf, queueing.max_rows // step.config.batching.max_rows or math.inf)

    def _has_room(self, stage: _Stage, result: Result) -> bool:
        most = 1 if self._config.max_inflight else _QUEUED_VALUES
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
        stage.runs.append(
            run := Run(self, stage.step, steering, buffer, 0, sum(map(_size, values)))
        )
        try:
            request = self._step_request(stage.step, values, steering)
        except BatchlineError as error:
            buffer.append(Result({}, error))
            return
        if request is None:
            buffer.append(Result({}, skipped=stage.step.outputs))
            if stage.is_whole_stream():  # One gap would end the streams that it is joined with.
                for edge in self._outgoing(stage):
                    edge.repeats = True
            return
        if stage.step.config.decoupled:
            request.window = 1 if self._config.max_inflight else DEFAULT_WINDOW
            request.survives_errors = False  # As in Triton, a step's error ends its ensemble.
        self.ready.append((run, request))

    def _release(self, stage: _Stage) -> None:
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
        emitted, error = False, None
        try:
            while self._output.has_values() and self._window.is_open:
                result, emitted = self._response(*self._output.take()), True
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
        result.index, result.final = self._count, final
        self._count += 1
        self._window.add(result.size)
        self._respond(result)


def _size(value: Value) -> int:
    return 0 if isinstance(value, Gap) else len(value.data)
