"""Where one ensemble's requests come in from Redis, and its responses go out."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..broker.queue.cache import ResponseCache
from ..broker.queue.cohorts import apart, as_published, group_alike, join, replies
from ..broker.queue.delivery import (
    NextOwner,
    QueueCohort,
    QueueDelivery,
    QueueOrigin,
    RankedQueue,
    Reply,
)
from ..broker.queue.notices import READER_SILENCE_S, Notices
from ..broker.queue.routing import queues_to_read
from ..broker.queue.session import QueueSession
from ..broker.telemetry.spans import HOST, record_spans
from ..broker.telemetry.statistics import Statistics
from ..core import cohorts, wire
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, Cancelled, ConfigError, Lethal, Stranded, Unavailable
from ..core.messages import Result, failure
from ..core.tensor import LARGE_BYTES, Tensor, TensorLost
from ..core.tracing import Parent, Span
from .scheduling.backpressure import MAX_BACKLOG, Backpressure
from .scheduling.plan import Ensemble
from .scheduling.root import Root
from .scheduling.scheduler import EnsembleScheduler

log = logging.getLogger(__name__)

_KEPT_BYTES = 1024
_numbers = itertools.count()


class Ticket(Struct, eq=False):
    """What the scheduler carries along with a cohort, so that its requests can be answered."""

    intake: "EnsembleIntake"
    deliveries: list[QueueDelivery]
    cache_key: bytes | None
    #: When a stream's reader last acknowledged anything.
    heard_s: float
    #: If the request is traced: its own span, its parent, and when this coordinator took it.
    span: tuple[Parent, Parent, float] | None = None
    #: When Redis last showed that the request is this coordinator's, if it has been asked.
    owned_us: int = 0

    @property
    def delivery(self) -> QueueDelivery:
        """The only one, for whatever travels alone: a stream, a sequence or a traced request."""
        return self.deliveries[0]

    def is_still_ours(self) -> bool:
        return self.intake.queue.owns(self.delivery)


class EnsembleIntake:
    """Owns one ensemble's queue session, response cache and statistics."""

    def __init__(
        self,
        queue: QueueSession,
        scheduler: EnsembleScheduler[Ticket],
        wake: Callable[[], None],
        share: Callable[[Tensor], Tensor],
    ) -> None:
        self.queue, self._scheduler, self._share = queue, scheduler, share
        self._notices = Notices(queue.broker, queue.keys, wake)
        #: The roots in flight as they began, by the token of each of their requests. A request that
        #: was taken from this coordinator can come back while its first run is still under way.
        self._roots: dict[str, tuple[Root[Ticket], ...]] = {}
        #: The graph; or why it cannot run; or None if the name is no longer an ensemble's.
        self.ensemble: Ensemble | str | None = None
        self.closed = self._is_cut_off = False
        self._backpressure: Backpressure | None = None
        #: How many requests wait in `_backpressure`.
        self.set_aside = 0
        self._configure(queue.config)
        queue.subscribe(queues_to_read(queue.keys, queue.config, queue.name), self._wanted)

    def admit(self) -> None:
        """Hand the scheduler the requests that may begin, and answer those that need no steps."""
        queue, ensemble, deliveries = self.queue, self.ensemble, self.queue.take()
        if ensemble is None or self._is_cut_off:
            for delivery in deliveries:
                queue.forward(delivery, queue.keys.retry)
            return
        if isinstance(ensemble, str):
            self._commit([(delivery, failure(Unavailable(ensemble))) for delivery in deliveries])
            return
        assert self._backpressure is not None
        deliveries = self._let_begin(deliveries, self._backpressure)
        settled = queue.start(deliveries, max_retries=None)
        cache_keys = self._look_up([d for d in deliveries if d not in settled], settled)
        if self._notices.cancelled or ensemble.config.stateful:
            for delivery in deliveries:
                if delivery not in settled and (error := self._refusal(delivery, ensemble.config)):
                    settled[delivery] = failure(error)
        if settled:
            deliveries = [delivery for delivery in deliveries if delivery not in settled]
            self._commit(list(settled.items()))
        now_s, heard_s = queue.broker.now(), time.monotonic()
        together = ensemble.takes_cohorts
        for group in group_alike(deliveries, in_order=False) if together else apart(deliveries):
            self._begin(Ticket(self, group, cache_keys.get(group[0]), heard_s), ensemble, now_s)

    def respond(self, responses: list[tuple[Root[Ticket], Result]]) -> None:
        responses = [pair for pair in responses if not (pair[1].error and self._runs_again(*pair))]
        ended = [pair for pair in responses if pair[1].final]
        if self._cache is not None:
            self._cache.store((key, r) for root, r in ended if (key := root.ticket.cache_key))
        self._leave_records(ended)
        each = [(root, reply) for root, result in responses for reply in _replies(root, result)]
        over = self.queue.commit([reply for _, reply in each])
        for root, reply in each:
            for origin, result in as_published(*reply) if over else [reply]:
                self._count(origin, result, root.rows)
        for root, result in responses:
            delivery = root.ticket.delivery
            if result.final:
                self._forget(root)
            elif delivery in over:
                self._scheduler.abort(root, Cancelled())
            elif not delivery.request.window:  # Nobody reads along, so Redis sets the pace.
                self._scheduler.acknowledge(root, result.index + 1)

    def take_notices(self) -> None:
        cancelled = Cancelled(f"{self.queue.config}: the request was cancelled")
        tokens = []
        while self._notices.news:
            token, count = self._notices.news.popleft()
            if count is None:
                tokens.append(token)
            for root in self._roots.get(token, ()):
                if count is None:
                    position = [delivery.token for delivery in root.ticket.deliveries].index(token)
                    self._scheduler.abort(root, cancelled, position)
                else:
                    root.ticket.heard_s = time.monotonic()
                    self._scheduler.acknowledge(root, count)
        if unwanted := tokens and self._withdraw_set_aside(tokens):
            self._commit([(delivery, failure(cancelled)) for delivery in unwanted])

    def drop_abandoned(self) -> None:
        silent_s = time.monotonic() - READER_SILENCE_S
        for root in self._in_flight():
            if root.ticket.delivery.request.window and root.ticket.heard_s < silent_s:
                gone = Cancelled(f"{root.config}: the stream's reader has gone")
                self._scheduler.abort(root, gone)

    def update(self, models: Mapping[str, ModelConfig]) -> None:
        """Follow the registry. Requests in flight keep the graph that they began with."""
        queue, config = self.queue, models.get(self.queue.config.name)
        try:
            self.ensemble = Ensemble(config, models) if config and config.is_ensemble else None
        except ConfigError as error:
            log.error("the registered models disagree: %s", error)
            self.ensemble = str(error)
        # The requests that were set aside line up anew, since they may need other models now.
        queue.arrived[:0] = self._withdraw_set_aside()
        self._backpressure = None
        if isinstance(self.ensemble, Ensemble):
            self._backpressure = Backpressure(self.ensemble, self._scheduler.router)
        if config is None or not config.is_ensemble:
            queue.prefetcher.withdraw()
        elif config != queue.config:
            queue.prefetcher.switch_to(queues_to_read(queue.keys, config, queue.name))
            self.statistics.flush()
            self._configure(config)

    def set_out_of_reach(self, models: Collection[str]) -> None:
        """Leave the requests to other coordinators while any step is among these."""
        ensemble = self.ensemble
        self._is_cut_off = isinstance(ensemble, Ensemble) and not ensemble.leaves.isdisjoint(models)
        if self._is_cut_off:
            self.queue.prefetcher.withdraw()
            self.queue.arrived[:0] = self._withdraw_set_aside()

    def take_only_calls(self) -> set[Root[Ticket]]:
        """Steps in flight may be waiting for models' calls. Returns the requests in flight."""
        # The requests that were set aside go to another coordinator when our lease ends.
        self._withdraw_set_aside()
        if self.queue.config.stateful:  # Sequences come by the same queue as models' calls.
            self.close()
        else:
            self.queue.read_only_retries()
            self.admit()
        return self._in_flight()

    def close(self) -> None:
        """Take nothing more."""
        self.closed = True
        self.queue.prefetcher.withdraw()
        self.admit()
        self._withdraw_set_aside()

    def _configure(self, config: ModelConfig) -> None:
        queue, version = self.queue, config.resolve_version(None)
        queue.config = config
        self.statistics = Statistics(queue.broker, queue.keys, version)
        self._cache = ResponseCache.of(queue.broker, config, version)

    def _wanted(self, queue: RankedQueue) -> int:
        if self.closed or self._is_cut_off or self.ensemble is None:
            return 0
        # With no graph that can run, whatever is read is refused.
        return MAX_BACKLOG if self._backpressure is None else self._backpressure.room(queue.rank)

    def _let_begin(
        self, arrived: list[QueueDelivery], backpressure: Backpressure
    ) -> list[QueueDelivery]:
        """A request that is set aside keeps only small inputs in memory. Redis has the others."""
        begun = backpressure.let_begin(arrived)
        self.set_aside = len(backpressure)
        for delivery in set(arrived).difference(begun) if self.set_aside else ():
            held = (tensor.data for tensor in delivery.request.inputs.values())
            if sum(len(data) for data in held if type(data) is bytes) > _KEPT_BYTES:
                delivery.request.inputs, delivery.lacks_inputs = {}, True
        return [d for d in begun if not d.lacks_inputs or self.queue.restore_inputs(d)]

    def _withdraw_set_aside(self, tokens: list[str] | None = None) -> list[QueueDelivery]:
        gone = [] if self._backpressure is None else self._backpressure.withdraw(tokens)
        self.set_aside -= len(gone)
        return gone

    def _look_up(
        self, deliveries: list[QueueDelivery], settled: dict[QueueDelivery, Result]
    ) -> dict[QueueDelivery, bytes]:
        """Adds the response cache's hits to `settled`, and returns the requests' digests."""
        if self._cache is None:
            return {}
        served = (None, *self.queue.config.versions)
        digests = {}
        for delivery in deliveries:
            if delivery.request.version in served:
                with contextlib.suppress(TensorLost):  # The loss is reported by the first step.
                    digests[delivery] = self._cache.digest(delivery.request)
        for delivery, hit in zip(digests, self._cache.look_up(list(digests.values())), strict=True):
            self.statistics.add("cache_hits" if hit else "cache_misses")
            if hit:  # All of an ensemble's versions run the same steps, and so share entries.
                hit.version = self.queue.config.resolve_version(delivery.request.version)
                settled[delivery] = hit
        return digests

    def _refusal(self, delivery: QueueDelivery, config: ModelConfig) -> BatchlineError | None:
        if delivery.token in self._notices.cancelled:
            return Cancelled(f"{config}: the request was cancelled")
        request = delivery.request
        if config.stateful and (delivery.retried or delivery.lost) and not request.sequence_start:
            # The first run may have reached a stateful step, which must not be applied twice.
            return config.sequence_lost(request.sequence_id)
        return None

    def _begin(self, ticket: Ticket, ensemble: Ensemble, now_s: float) -> None:
        group, delivery, config = ticket.deliveries, ticket.delivery, ensemble.config
        # Steps get keys of this run's own, by which they can be cancelled.
        key = f"{self.queue.name}-{next(_numbers)}"
        if len(group) == 1:
            run, deadline_s = replace(delivery.request, key=key), delivery.deadline_s
        else:
            run = join(group, [f"{key}.{position}" for position in range(len(group))])
            deadline_s = cohorts.deadline_s(run.members)
        root = Root(ticket, config, deadline_s, max(0.0, now_s - delivery.enqueued_s))
        for member in group:
            self._roots[member.token] = (*self._roots.get(member.token, ()), root)
            member.request.inputs = {}
        delivery.next_owner = NextOwner.NOBODY  # Any coordinator may have the sequence's next.
        if run.traceparent and (parent := Parent.parse(run.traceparent)):
            ticket.span = (parent.child(), parent, now_s)
            run.traceparent = str(ticket.span[0])
        # A second run shares no memory, so that it cannot lose a tensor. A request of a sequence
        # could not have a second run.
        root.may_share = not (delivery.retried or config.stateful or run.trace_tensors)
        if delivery.admitted_bytes >= LARGE_BYTES and root.may_share and not run.untyped:
            run.inputs = {name: self._share(tensor) for name, tensor in run.inputs.items()}
        self._scheduler.admit(root, ensemble, run, now_s)

    def _in_flight(self) -> set[Root[Ticket]]:
        return {root for runs in self._roots.values() for root in runs}

    def _forget(self, root: Root[Ticket]) -> None:
        for delivery in _deliveries(root):
            if len(runs := self._roots.pop(delivery.token)) > 1:
                self._roots[delivery.token] = tuple(r for r in runs if r.ticket is not root.ticket)

    def _runs_again(self, root: Root[Ticket], result: Result) -> bool:
        """A lost tensor costs a second run, unless that would splice a stream."""
        is_lost = isinstance(result.error, TensorLost) and root.may_share and not result.index
        if again := is_lost or isinstance(result.error, Stranded):
            log.warning("%s; its request will run again", result.error)
            self._forget(root)
            for delivery in _deliveries(root):
                self.queue.forward(delivery, self.queue.keys.retry, as_retry=True)
        return again

    def _leave_records(self, ended: list[tuple[Root[Ticket], Result]]) -> None:
        """Dead letters and spans go first, so that whoever gets an answer can find them."""
        queue, spans = self.queue, []
        for root, result in ended:
            delivery = root.ticket.deliveries[root.first]
            if isinstance(result.error, Lethal):  # Only a step that ran alone gets the blame.
                queue.bury(delivery, result.error)
            if root.ticket.span:
                own, parent, started_s = root.ticket.span
                about = (root.config.name, result.version, delivery.request.id, queue.name, HOST)
                times_s = (min(delivery.enqueued_s, started_s), started_s, queue.broker.now())
                error = wire.error_fields(result.error)[1] if result.error else None
                spans.append(
                    Span(own.trace_id, own.span_id, parent.span_id, *about, *times_s, error)
                )
        if spans:
            record_spans(queue.broker, spans)

    def _commit(self, replies: list[Reply]) -> None:
        """For requests that are answered with no steps."""
        self.queue.commit(replies)
        for reply in replies:
            for _, result in as_published(*reply):
                self.statistics.add_result(result)

    def _count(self, origin: QueueOrigin, result: Result, rows: int) -> None:
        self.statistics.add_result(result, rows)
        if result.final and result.error is None:
            self.statistics.add_runs(rows, result.count)
            self.statistics.add_durations([origin.enqueued_s] * result.count)


def _deliveries(root: Root[Ticket]) -> list[QueueDelivery]:
    return root.ticket.deliveries[root.first : root.first + root.count]


def _replies(root: Root[Ticket], result: Result) -> list[Reply]:
    ticket = root.ticket
    if len(ticket.deliveries) == 1:
        return [(ticket.delivery, result)]
    return replies(QueueCohort(_deliveries(root)), result, ticket.delivery.enqueued_s)
