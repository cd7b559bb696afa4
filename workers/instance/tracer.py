"""Records a span for each traced request that an instance runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from ...broker.connection.client import RedisClient
from ...broker.telemetry.spans import HOST, record_spans
from ...core import wire
from ...core.messages import Result
from ...core.tensor import Tensor
from ...core.tracing import Parent, Span
from ..runners.base import Progress
from ..scheduling.task import Task

_traceparent = attrgetter("request.traceparent")


@dataclass(slots=True)
class _OpenSpan:
    """What a span needs beside its task and its final result."""

    own: Parent
    parent: Parent
    started_s: float
    #: The batch's number, its requests and its rows.
    batch: tuple[int, ...]
    #: The batch's input, compute and output times. A stream has only its own compute time.
    phases_s: tuple[float, float, float] = (0.0, 0.0, 0.0)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    #: How many responses had outputs. None unless the model is decoupled.
    responses: int | None = None


class Tracer:
    """Owns the spans of the traced tasks that are running."""

    def __init__(self, broker: RedisClient, instance: str) -> None:
        self._broker, self._instance = broker, instance
        self._batches = 0
        self._open: dict[Task, _OpenSpan] = {}

    def begin(self, batch: Sequence[Task], started_s: float) -> None:
        """Call before the model runs, so that its calls to others can name their parent."""
        self._batches += 1
        if traced := list(filter(_traceparent, batch)):
            real = [task for task in batch if not task.filler]
            requests, rows = sum(task.count for task in real), sum(task.rows for task in real)
            summary = self._batches, requests, rows
            for task in traced:
                if parent := Parent.parse(task.request.traceparent):
                    task.span = parent.child()
                    self._open[task] = _OpenSpan(task.span, parent, started_s, summary)

    def record(self, progress: Progress) -> None:
        """Add results to their open spans, and write to Redis those whose results are final."""
        if not self._open:
            return
        pairs = list(zip(progress.tasks, progress.results, strict=True))
        costs = [r.cost for task, r in pairs if not task.filler for _ in range(task.count)]
        batch_phases_s = (
            sum(cost.input_seconds for cost in costs),
            sum(cost.compute_seconds_with_padding for cost in costs),
            sum(cost.output_seconds for cost in costs),
        )
        ended = []
        for task, result in pairs:
            if (span := self._open.get(task)) is None:
                continue
            span.outputs.update(result.outputs)
            if task.config.decoupled:
                span.phases_s = (0.0, span.phases_s[1] + result.cost.compute_seconds, 0.0)
                span.responses = (span.responses or 0) + bool(result.outputs)
            else:
                span.phases_s = batch_phases_s
            if result.final:
                ended.append(self._close(task, result))
        if ended:
            record_spans(self._broker, ended)

    def _close(self, task: Task, result: Result) -> Span:
        opened = self._open.pop(task)
        span = Span(
            trace_id=opened.own.trace_id,
            span_id=opened.own.span_id,
            parent_id=opened.parent.span_id,
            model=task.config.name,
            version=result.version,
            request_id=task.request.id,
            process=self._instance,
            host=HOST,
            queued_s=task.arrived_s,
            started_s=opened.started_s,
            ended_s=self._broker.now(),
            error=wire.error_fields(result.error)[1] if result.error else None,
            phases_s=opened.phases_s,
            batch=opened.batch,
            inputs=_shapes(task.inputs),
            outputs=_shapes(opened.outputs),
            responses=opened.responses,
        )
        if task.request.trace_tensors:
            whole = span._replace(inputs=task.inputs, outputs=opened.outputs)
            record_spans(self._broker, [whole], with_tensors=True)
        return span


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.datatype, tensor.shape) for name, tensor in tensors.items()}
