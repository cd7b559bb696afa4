"""Records a span for each traced request that an instance runs."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from ..broker.connection import Broker
from ..broker.spans import HOST, record_spans
from ..core import wire
from ..core.messages import Result
from ..core.tensor import Tensor
from ..core.tracing import Parent, Span
from .task import Task

_traceparent = attrgetter("request.traceparent")


class Tracer:
    def __init__(self, broker: Broker, instance: str) -> None:
        self._broker, self._instance = broker, instance
        self._batches = 0
        #: For each traced stream: when it started, its batch, and its compute time so far.
        self._streams: dict[Task, tuple[float, tuple[int, ...], float]] = {}

    def begin(self, tasks: Sequence[Task]) -> None:
        """Call before the model runs, so that its calls to others can name their parent."""
        for task in filter(_traceparent, tasks):
            if parent := Parent.parse(task.request.traceparent):
                task.span = parent.child()

    def ran(self, tasks: Sequence[Task], results: Sequence[Result], started_s: float) -> None:
        """Call before the answers are sent, so that whoever gets one can find its span."""
        self._batches += 1
        if not any(map(_traceparent, tasks)):
            return
        costs = [r.cost for task, r in zip(tasks, results, strict=True) if not task.filler]
        phases_s = (
            sum(cost.input_seconds for cost in costs),
            sum(cost.compute_seconds_with_padding for cost in costs),
            sum(cost.output_seconds for cost in costs),
        )
        batch = self._batch(tasks)
        self._record(
            [(t, r, started_s, phases_s, batch) for t, r in zip(tasks, results, strict=True)]
        )

    def launched(self, tasks: Sequence[Task]) -> None:
        """A decoupled batch starts."""
        self._batches += 1
        self.begin(tasks)
        for task in tasks:
            if task.span:
                self._streams[task] = (self._broker.now(), self._batch(tasks), 0.0)

    def streamed(self, task: Task, result: Result) -> None:
        if task in self._streams:
            started_s, batch, compute_s = self._streams.pop(task)
            compute_s += result.cost.compute_seconds
            if result.final:
                self._record([(task, result, started_s, (0.0, compute_s, 0.0), batch)])
            else:
                self._streams[task] = (started_s, batch, compute_s)

    def _batch(self, tasks: Sequence[Task]) -> tuple[int, ...]:
        real = [task for task in tasks if not task.filler]
        return self._batches, len(real), sum(task.rows for task in real)

    def _record(
        self, runs: list[tuple[Task, Result, float, tuple[float, ...], tuple[int, ...]]]
    ) -> None:
        spans = []
        for task, result, started_s, phases_s, batch in runs:
            request = task.request
            if task.span is None or (parent := Parent.parse(request.traceparent)) is None:
                continue
            span = Span(
                *task.span,
                parent.span_id,
                task.config.name,
                result.version,
                request.id,
                self._instance,
                HOST,
                task.arrived_s,
                started_s,
                self._broker.now(),
                wire.error_fields(result.error)[1] if result.error else None,
                phases_s,
                batch,
                _shapes(task.inputs),
                _shapes(result.outputs),
            )
            spans.append(span)
            if request.trace_tensors:
                whole = span._replace(inputs=task.inputs, outputs=result.outputs)
                record_spans(self._broker, [whole], with_tensors=True)
        if spans:
            record_spans(self._broker, spans)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.datatype, tensor.shape) for name, tensor in tensors.items()}
