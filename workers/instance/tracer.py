"""Records a span for each traced request that an instance runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from ...broker.connection.client import RedisClient
from ...broker.telemetry.spans import HOST, record_spans
from ...core import wire
from ...core.messages import Result
from ...core.tensor import Tensor
from ...core.tracing import Parent, Span
from ..scheduling.task import Task

_traceparent = attrgetter("request.traceparent")


@dataclass(slots=True)
class _Run:
    """What a span needs beside its task and its final result."""

    started_s: float
    batch: tuple[int, ...]
    phases_s: tuple[float, float, float] = (0.0, 0.0, 0.0)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    responses: int | None = None


class Tracer:
    def __init__(self, broker: RedisClient, instance: str) -> None:
        self._broker, self._instance = broker, instance
        self._batches = 0
        self._streams: dict[Task, _Run] = {}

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
            (task, result, _Run(started_s, batch, phases_s, result.outputs))
            for task, result in zip(tasks, results, strict=True)
        )

    def launched(self, tasks: Sequence[Task]) -> None:
        """A decoupled batch starts."""
        self._batches += 1
        self.begin(tasks)
        for task in tasks:
            if task.span:
                self._streams[task] = _Run(self._broker.now(), self._batch(tasks))

    def streamed(self, task: Task, result: Result) -> None:
        if (run := self._streams.get(task)) is None:
            return
        run.phases_s = (0.0, run.phases_s[1] + result.cost.compute_seconds, 0.0)
        run.outputs.update(result.outputs)
        run.responses = (run.responses or 0) + bool(result.outputs)
        if result.final:
            self._record([(task, result, self._streams.pop(task))])

    def _batch(self, tasks: Sequence[Task]) -> tuple[int, ...]:
        real = [task for task in tasks if not task.filler]
        return self._batches, len(real), sum(task.rows for task in real)

    def _record(self, runs: Iterable[tuple[Task, Result, _Run]]) -> None:
        spans = []
        for task, result, run in runs:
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
                run.started_s,
                self._broker.now(),
                wire.error_fields(result.error)[1] if result.error else None,
                run.phases_s,
                run.batch,
                _shapes(task.inputs),
                _shapes(run.outputs),
                run.responses,
            )
            spans.append(span)
            if request.trace_tensors:
                whole = span._replace(inputs=task.inputs, outputs=run.outputs)
                record_spans(self._broker, [whole], with_tensors=True)
        if spans:
            record_spans(self._broker, spans)


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.datatype, tensor.shape) for name, tensor in tensors.items()}
