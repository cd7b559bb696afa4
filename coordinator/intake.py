"""Where one ensemble's requests come in from Redis, and its responses go out."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct

from ..broker.queue import routing
from ..broker.queue.cache import ResponseCache
from ..broker.queue.dead_letters import bury_entry
from ..broker.queue.notices import READER_SILENCE_S, Notices
from ..broker.queue.prefetcher import Prefetcher
from ..broker.queue.routing import RankedQueue
from ..broker.queue.session import SEQUENCE_ENDED, Answer, QueueDelivery, QueueSession
from ..broker.telemetry.spans import HOST, record_spans
from ..broker.telemetry.statistics import Statistics
from ..core import wire
from ..core.config import ModelConfig
from ..core.errors import Cancelled, ConfigError, Lethal, Stranded, Unavailable
from ..core.messages import Result, failure
from ..core.tensor import LARGE_BYTES, Tensor, TensorLost
from ..core.tracing import Parent, Span
from .scheduling.plan import Ensemble
from .scheduling.scheduler import EnsembleScheduler, Root

log = logging.getLogger(__name__)

#: An ensemble's requests stay in Redis, for any coordinator, once this many steps wait here.
_MAX_BACKLOG = 64

_numbers = itertools.count()


class Ticket(Struct, eq=False):
    desk: "EnsembleIntake"
    delivery: QueueDelivery
    cache_key: bytes | None
    heard_s: float
    #: If the request is traced: its own span, and when this coordinator took it.
    span: tuple[Parent, float] | None = None
    #: When Redis last showed that the request is this coordinator's, if it has been asked.
    owned_us: int = 0


class EnsembleIntake:
    def __init__(
        self,
        name: str,
        consumer: QueueSession,
        scheduler: EnsembleScheduler[Ticket],
        wake: Callable[[], None],
        share: Callable[[Tensor], Tensor],
    ) -> None:
        self._share = share
        self._name, self._consumer, self._scheduler = name, consumer, scheduler
        self._notices = Notices(consumer.broker, consumer.keys, wake)
        self._roots: dict[str, Root[Ticket]] = {}
        #: The graph; or why it cannot run; or None if the name is no longer an ensemble's.
        self.ensemble: Ensemble | str | None = None
        self.closed = self._is_cut_off = False
        self.feed: Prefetcher
        self._configure(consumer.config)

    def update(self, models: Mapping[str, ModelConfig]) -> None:
        config = models.get(self._consumer.config.name)
        try:
            self.ensemble = Ensemble(config, models) if config and config.is_ensemble else None
        except ConfigError as error:
            log.error("the registered models disagree: %s", error)
            self.ensemble = str(error)
        if self.ensemble is None or config != self._consumer.config:
            self.feed.withdraw()
        if config is not None and config.is_ensemble and config != self._consumer.config:
            self.feed.close()
            self.statistics.flush()
            self._configure(config)

    def close_intake(self) -> list[Root[Ticket]]:
        """Take only other models' calls from now on, which steps in flight may be waiting for.
        They come by the retry queue. Returns the requests in flight.
        """
        self.feed.withdraw()
        if self._consumer.config.stateful:  # Its sequences come by that queue too.
            self.closed = True
        else:
            self.feed.close()
            lines = [RankedQueue(self._consumer.keys.retry, 0)]
            self.feed = Prefetcher(self._consumer, self._name, lines, self._wanted, self._admit)
        return list(self._roots.values())

    def set_out_of_reach(self, models: Collection[str]) -> None:
        """Leave the requests to other coordinators while any step is among these."""
        ensemble = self.ensemble
        self._is_cut_off = isinstance(ensemble, Ensemble) and not ensemble.leaves.isdisjoint(models)
        if self._is_cut_off:
            self.feed.withdraw()

    def owns(self, ticket: Ticket) -> bool:
        return self._consumer.owns(ticket.delivery)

    def take_notices(self) -> None:
        while self._notices.news:
            token, count = self._notices.news.popleft()
            if (root := self._roots.get(token)) is None:
                continue
            if count is None:
                self._scheduler.abort(root, Cancelled(f"{root.config}: the request was cancelled"))
            else:
                root.ticket.heard_s = time.monotonic()
                self._scheduler.acknowledge(root, count)

    def drop_abandoned(self) -> None:
        silent_s = time.monotonic() - READER_SILENCE_S
        for root in self._roots.values():
            if root.ticket.delivery.request.window and root.ticket.heard_s < silent_s:
                self._scheduler.abort(
                    root, Cancelled(f"{root.config}: the stream's reader has gone")
                )

    def respond(self, responses: list[tuple[Root[Ticket], Result]]) -> None:
        responses = [pair for pair in responses if not (pair[1].error and self._runs_again(*pair))]
        if self._cache is not None:
            self._cache.store((key, r) for root, r in responses if (key := root.ticket.cache_key))
        self._account([pair for pair in responses if pair[1].final])
        over = self._commit([(root.ticket.delivery, result) for root, result in responses])
        for root, result in responses:
            delivery = root.ticket.delivery
            if result.final:
                self._roots.pop(delivery.token, None)
            elif delivery in over:
                self._scheduler.abort(root, Cancelled())
            elif not delivery.request.window:  # Nobody reads along, so Redis sets the pace.
                self._scheduler.acknowledge(root, result.index + 1)

    def _runs_again(self, root: Root[Ticket], result: Result) -> bool:
        """A lost tensor costs a second run, unless that would splice a stream."""
        is_lost = isinstance(result.error, TensorLost) and root.may_share and not result.index
        if again := is_lost or isinstance(result.error, Stranded):
            log.warning("%s; its request will run again", result.error)
            self._roots.pop(root.ticket.delivery.token, None)
            self._consumer.retry(root.ticket.delivery)
        return again

    def _account(self, ended: list[tuple[Root[Ticket], Result]]) -> None:
        consumer, now_s, total_s = self._consumer, self._consumer.broker.now(), 0.0
        for root, result in ended:
            if result.error is None:
                self.statistics.add_batch(root.rows)
                total_s += now_s - root.ticket.delivery.enqueued_s
            elif isinstance(result.error, Lethal):
                bury_entry(consumer, root.ticket.delivery, result.error)
        self.statistics.add_rows([root.rows for root, result in ended if result.error is None])
        if spans := [self._span(root, result, now_s) for root, result in ended if root.ticket.span]:
            record_spans(consumer.broker, spans)
        self.statistics.add("request_ns", max(0, round(total_s * 1e9)))

    def _span(self, root: Root[Ticket], result: Result, now_s: float) -> Span:
        delivery, request = root.ticket.delivery, root.ticket.delivery.request
        parent = Parent.parse(request.traceparent)
        assert parent is not None
        assert root.ticket.span is not None
        own, started_s = root.ticket.span
        about = (root.config.name, result.version, request.id, self._name, HOST)
        times_s = (min(delivery.enqueued_s, started_s), started_s, now_s)
        error = wire.error_fields(result.error)[1] if result.error else None
        return Span(own.trace_id, own.span_id, parent.span_id, *about, *times_s, error)

    def _configure(self, config: ModelConfig) -> None:
        consumer, version = self._consumer, config.resolve_version(None)
        consumer.config = config
        lines = routing.lines(consumer.keys, config, None, is_default=True)
        if config.stateful:
            lines.insert(1, RankedQueue(consumer.keys.starts(None), 0))
        self.feed = Prefetcher(consumer, self._name, lines, self._wanted, self._admit)
        self.statistics = Statistics(consumer.broker, consumer.keys, version)
        self._cache = None
        if config.fingerprint:
            self._cache = ResponseCache(consumer.broker, consumer.keys, config.fingerprint, version)

    def _wanted(self, line: RankedQueue) -> int:
        if self.closed or self._is_cut_off or self.ensemble is None:
            return 0
        if isinstance(self.ensemble, str):
            return _MAX_BACKLOG
        rank = line.rank if self._consumer.config.queueing.levels else 2**31
        return _MAX_BACKLOG - self._scheduler.backlog(self.ensemble, rank)

    def _admit(self, deliveries: list[QueueDelivery]) -> None:
        consumer, ensemble = self._consumer, self.ensemble
        if ensemble is None:
            for delivery in deliveries:
                consumer.forward(delivery, consumer.keys.retry)
            return
        if isinstance(ensemble, str):
            self._commit([(delivery, failure(Unavailable(ensemble))) for delivery in deliveries])
            return
        settled = consumer.start(deliveries, max_retries=None)
        cache_keys = self._look_up([d for d in deliveries if d not in settled], settled)
        now_s, heard_s, config = consumer.broker.now(), time.monotonic(), ensemble.config
        for delivery in deliveries:
            if delivery in settled:
                continue
            request, token = delivery.request, delivery.token
            if token in self._notices.cancelled:
                settled[delivery] = failure(Cancelled(f"{config}: the request was cancelled"))
            elif (
                config.stateful
                and (delivery.retried or delivery.lost)
                and not request.sequence_start
            ):
                # Its first run may have reached a stateful step, which must not be applied twice.
                settled[delivery] = failure(config.sequence_lost(request.sequence_id))
            else:
                delivery.next_owner = SEQUENCE_ENDED  # Any coordinator may have the next.
                ticket = Ticket(self, delivery, cache_keys.get(delivery), heard_s)
                waited_s = max(0.0, now_s - delivery.enqueued_s)
                root = self._roots[token] = Root(ticket, config, delivery.deadline_s, waited_s)
                # Steps get a key of this run's own, by which they can be cancelled.
                run = request.for_step(request.inputs, request.outputs)
                run.key, run.version = f"{self._name}-{next(_numbers)}", request.version
                run.untyped, run.window, request.inputs = request.untyped, request.window, {}
                if request.traceparent and (parent := Parent.parse(request.traceparent)):
                    ticket.span = (parent.child(), now_s)
                    run.traceparent = str(ticket.span[0])
                # A second run shares nothing, so that it cannot lose anything. A request in a
                # sequence could not have one.
                root.may_share = not (delivery.retried or config.stateful or request.trace_tensors)
                if delivery.admitted_bytes >= LARGE_BYTES and root.may_share and not run.untyped:
                    run.inputs = {name: self._share(t) for name, t in run.inputs.items()}
                self._scheduler.admit(root, ensemble, run, now_s)
        if settled:
            self._commit(list(settled.items()))

    def _look_up(
        self, deliveries: list[QueueDelivery], settled: dict[QueueDelivery, Result]
    ) -> dict[QueueDelivery, bytes]:
        """Adds the hits to `settled`, and returns the digests."""
        if self._cache is None:
            return {}
        served = (None, *self._consumer.config.versions)
        digests = {
            d: self._cache.digest(d.request) for d in deliveries if d.request.version in served
        }
        for delivery, hit in zip(digests, self._cache.look_up(list(digests.values())), strict=True):
            self.statistics.add("cache_hits" if hit else "cache_misses")
            if hit:
                settled[delivery] = hit
        return digests

    def _commit(self, answers: list[Answer]) -> set[QueueDelivery]:
        over = self._consumer.commit(answers)
        self.statistics.add_results([result for _, result in answers])
        return over
