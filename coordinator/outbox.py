"""Where one ensemble's responses go out to Redis."""

import contextlib
import logging
from collections.abc import Callable, Collection, Mapping

from ..broker.queue.cache import ResponseCache
from ..broker.queue.cohorts import replies
from ..broker.queue.delivery import QueueDelivery, QueueOrigin, Reply
from ..broker.queue.result_writer import Answer, ResultWriter
from ..broker.queue.session import QueueSession
from ..broker.telemetry.spans import HOST, record_spans
from ..broker.telemetry.statistics import Statistics
from ..core import wire
from ..core.errors import Cancelled, Lethal, Postponed, Stranded
from ..core.messages import Result
from ..core.outputs import with_bytes
from ..core.tensor import TensorLost
from ..core.tracing import Span
from ..transport.loans import OutputLoans
from .scheduling.root import Root
from .scheduling.scheduler import EnsembleScheduler
from .ticket import OpenSpan, RootResult, Ticket

log = logging.getLogger(__name__)


class EnsembleOutbox:
    """Owns an ensemble's response cache and statistics, and responses that wait for a store."""

    def __init__(
        self,
        queue: QueueSession,
        scheduler: EnsembleScheduler[Ticket],
        loans: OutputLoans,
        wake: Callable[[], None],
    ) -> None:
        self._queue, self._scheduler, self._loans = queue, scheduler, loans
        self.writer: ResultWriter[Root[Ticket]] = ResultWriter(queue, wake)
        self._instances: dict[str, Collection[str]] = {}
        self.configure()

    def configure(self) -> None:
        """Take up the queue's present configuration."""
        queue, version = self._queue, self._queue.config.resolve_version(None)
        self.statistics = Statistics(queue.broker, queue.keys, version)
        self._cache = ResponseCache.of(queue.broker, queue.config, version)
        self.note_instances({})

    def note_instances(self, by_model: Mapping[str, Collection[str]]) -> None:
        """Tie the response cache to the instances that run the steps. In a rolling upgrade any may
        have older files than the registry says, so a cached response lasts until they change.
        """
        # A model with no instances keeps its last ones here, so that the cache can still answer.
        self._instances |= {model: tuple(names) for model, names in by_model.items() if names}
        if self._cache is not None:
            self._cache.scope_to(self._instances)

    def look_up(
        self, deliveries: list[QueueDelivery]
    ) -> tuple[dict[QueueDelivery, Result], dict[QueueDelivery, bytes]]:
        """The response cache's hits, and each request's key in that cache."""
        if self._cache is None:
            return {}, {}
        config = self._queue.config
        hits, keys = {}, {}
        for delivery in deliveries:
            if delivery.request.version in (None, *config.versions):
                with contextlib.suppress(TensorLost):  # The loss is reported by the first step.
                    keys[delivery] = self._cache.digest(delivery.request)
        for delivery, hit in zip(keys, self._cache.look_up(list(keys.values())), strict=True):
            self.statistics.add("cache_hits" if hit else "cache_misses")
            if hit:  # All of an ensemble's versions run the same steps, and so share entries.
                hit.version = config.resolve_version(delivery.request.version)
                hits[delivery] = hit
        return hits, keys

    def send(self, responses: list[RootResult]) -> None:
        """Publish the scheduler's responses, or have their requests run again."""
        answers: list[Answer[Root[Ticket]]] = []
        ended: list[RootResult] = []
        for root, result in responses:
            if root.may_lend:
                self._loans.lend(root.ticket.delivery.request, result)
                result = with_bytes(root.config, result)
            if result.error is not None and self._requeue(root, result):
                continue
            if result.final:
                ended.append((root, result))
            parts = replies(_origin(root), result, root.ticket.origin.enqueued_s)
            answers += [(members, part, root) for members, part in parts]
        self._write_records(ended)
        self._publish(self.writer.pass_on(answers))

    def send_stored(self) -> None:
        """Publish the responses whose outputs have reached the payload store by now."""
        if self.writer:
            self._publish(self.writer.pass_on([]))

    def send_at_once(self, answers: list[Reply]) -> None:
        """Commit answers without the `writer`: refusals, cache hits, and a `Retry` that ends."""
        self._queue.commit(answers)
        for _, result in answers:
            self.statistics.add_result(result)
        self._count_overruled()

    def count(self, result: Result, rows: int, arrived_s: float) -> None:
        """Add a response to the statistics, whether it is for a caller or an outer ensemble."""
        self.statistics.add_result(result, rows)
        if result.final and result.error is None:
            self.statistics.add_untimed_batches(rows, result.count)
            self.statistics.add_duration(arrived_s, result.count)

    def _requeue(self, root: Root[Ticket], result: Result) -> bool:
        """Give a failed request back to Redis if a model raised `Retry`, a tensor was lost or a
        model is out of reach. Returns False if the failure is to be published instead.
        """
        if isinstance(result.error, Postponed):
            if ended := self._queue.postpone([(_origin(root), result)]):
                self.send_at_once(list(ended))
            return True
        # Once a stream has had a response, a second run would repeat it.
        is_lost = isinstance(result.error, TensorLost) and root.may_use_arena and not result.index
        if again := is_lost or isinstance(result.error, Stranded):
            log.warning("%s; its request will run again", result.error)
            for delivery in _origin(root).deliveries:
                self._queue.forward(delivery, self._queue.keys.retry, as_retry=True)
        return again

    def _write_records(self, ended: list[RootResult]) -> None:
        """Write cache entries, dead letters and spans. This comes before the commit, so that a
        caller that has its answer finds them.
        """
        if self._cache is not None:
            self._cache.store((key, r) for root, r in ended if (key := root.ticket.cache_key))
        spans = []
        for root, result in ended:
            # Only a step that ran alone can be `Lethal`, so such a root has one delivery.
            if isinstance(result.error, Lethal):
                self._queue.bury(_origin(root).deliveries[0], result.error)
            if root.ticket.span:
                spans.append(self._end_span(root.ticket.span, root, result))
        if spans:
            record_spans(self._queue.broker, spans)

    def _end_span(self, span: OpenSpan, root: Root[Ticket], result: Result) -> Span:
        delivery = root.ticket.delivery
        return Span(
            trace_id=span.own.trace_id,
            span_id=span.own.span_id,
            parent_id=span.parent.span_id,
            model=root.config.name,
            version=result.version,
            request_id=delivery.request.id,
            process=self._queue.name,
            host=HOST,
            queued_s=min(delivery.enqueued_s, span.started_s),
            started_s=span.started_s,
            ended_s=self._queue.broker.now(),
            error=wire.error_fields(result.error)[1] if result.error else None,
        )

    def _publish(self, answers: list[Answer[Root[Ticket]]]) -> None:
        """Commit the answers, and tell the scheduler which streams may go on and which must end."""
        over = self._queue.commit([(origin, result) for origin, result, _ in answers])
        for origin, result, root in answers:
            # Counted only now, since the commit can lower a result's `count`.
            self.count(result, root.rows, origin.enqueued_s)
            if result.final:
                continue
            if (delivery := root.ticket.delivery) in over:
                self._scheduler.abort(root, Cancelled())
            elif not delivery.request.window:  # No reader will acknowledge it, so the commit does.
                self._scheduler.acknowledge(root, result.index + 1)
        self._count_overruled()

    def _count_overruled(self) -> None:
        for result in self._queue.take_overruled():
            self.statistics.add_result(result)


def _origin(root: Root[Ticket]) -> QueueOrigin:
    """The deliveries that this root answers: all of its ticket's, unless the cohort has divided."""
    return root.ticket.origin.part(root.first, root.first + root.count)
