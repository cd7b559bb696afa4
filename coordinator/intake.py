"""Where one ensemble's requests come in from Redis, and its responses go out."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from ..broker.queue.cache import ResponseCache
from ..broker.queue.cohorts import apart, replies, together
from ..broker.queue.delivery import (
    NextOwner,
    QueueDelivery,
    QueueOrigin,
    RankedQueue,
    Reply,
)
from ..broker.queue.notices import READER_SILENCE_S, Notices
from ..broker.queue.result_writer import ResultWriter
from ..broker.queue.routing import queues_to_read
from ..broker.queue.session import QueueSession
from ..broker.telemetry.spans import HOST, record_spans
from ..broker.telemetry.statistics import Statistics
from ..core import cohorts, wire
from ..core.config import ModelConfig
from ..core.errors import Cancelled, ConfigError, Lethal, Postponed, Stranded, Unavailable
from ..core.messages import CohortMember, Request, Result, failure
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
    origin: QueueOrigin
    cache_key: bytes | None
    #: When a stream's reader last acknowledged anything.
    heard_s: float
    unanswered: int
    #: If the request is traced: its own span, its parent, and when this coordinator took it.
    span: tuple[Parent, Parent, float] | None = None
    #: When Redis last showed that the request is this coordinator's, if it has been asked.
    owned_us: int = 0

    @property
    def delivery(self) -> QueueDelivery:
        """The only one, for whatever travels alone: a stream, a sequence or a traced request."""
        return self.origin.deliveries[0]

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
        self._notices = Notices(queue.broker, queue.keys, wake, queue.tenants_wait)
        self.writer: ResultWriter[Root[Ticket]] = ResultWriter(queue, wake)
        #: The roots in flight, as they began. A request that was taken from this coordinator can
        #: come back to it while the first run is still under way, and then has two.
        self._roots: dict[Ticket, Root[Ticket]] = {}
        #: The latest root of each request whose reader acknowledges its responses, by its token.
        self._streams: dict[str, Root[Ticket]] = {}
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
        for delivery in deliveries if ensemble.config.stateful else ():
            request = delivery.request
            # The first run may have reached a stateful step, which must not be applied twice.
            if (delivery.retried or delivery.lost) and not request.sequence_start:
                lost = ensemble.config.sequence_lost(request.sequence_id)
                settled.setdefault(delivery, failure(lost))
        if settled:
            deliveries = [delivery for delivery in deliveries if delivery not in settled]
            self._commit(list(settled.items()))
        now_s, heard_s = queue.broker.now(), time.monotonic()
        joins = ensemble.takes_cohorts
        for origin, request in together(deliveries, in_order=False) if joins else apart(deliveries):
            cache_key = cache_keys.get(origin.deliveries[0])
            self._begin(Ticket(self, origin, cache_key, heard_s, request.count), request, now_s)

    def read_for_other_tenants(self) -> None:
        """One tenant's steps may fill all the room here. That must not keep others in Redis."""
        prefetcher, backpressure = self.queue.prefetcher, self._backpressure
        if prefetcher.holds_tenants_back() and backpressure is not None and self._is_open():
            prefetcher.take_for_others(*backpressure.room_for_others())

    def respond(self, responses: list[tuple[Root[Ticket], Result]]) -> None:
        responses = [pair for pair in responses if not (pair[1].error and self._runs_again(*pair))]
        ended = [pair for pair in responses if pair[1].final]
        if self._cache is not None:
            self._cache.store((key, r) for root, r in ended if (key := root.ticket.cache_key))
        self._leave_records(ended)
        each = [(*reply, root) for root, result in responses for reply in _replies(root, result)]
        due = self.writer.pass_on(each)
        over = self.queue.commit([(origin, result) for origin, result, _ in due])
        for origin, result, root in due:
            self.count(result, root.rows, origin.enqueued_s)
            if result.final:
                continue
            if (delivery := root.ticket.delivery) in over:
                self._scheduler.abort(root, Cancelled())
            elif not delivery.request.window:  # Nobody reads along, so Redis sets the pace.
                self._scheduler.acknowledge(root, result.index + 1)
        self._count_overruled()
        for root, _ in ended:
            self._forget(root)

    def count(self, result: Result, rows: int, arrived_s: float) -> None:
        """A response of this ensemble, to a caller or to another ensemble."""
        self.statistics.add_result(result, rows)
        if result.final and result.error is None:
            self.statistics.add_runs(rows, result.count)
            self.statistics.add_durations([arrived_s] * result.count)

    def take_notices(self) -> None:
        cancelled = []
        while self._notices.news:
            token, count = self._notices.news.popleft()
            if count is None:
                cancelled.append(token)
            elif root := self._streams.get(token):
                root.ticket.heard_s = time.monotonic()
                self._scheduler.acknowledge(root, count)
        if cancelled:
            for root in self._roots.values():
                self._drop_cancelled(root)
            if unwanted := self._withdraw_set_aside(cancelled):
                self._commit([(delivery, failure(self._cancelled())) for delivery in unwanted])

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
            queue.prefetcher.switch_to(config, queues_to_read(queue.keys, config, queue.name))
            self.statistics.flush()
            self._configure(config)

    def set_out_of_reach(self, models: Collection[str]) -> None:
        """Leave the requests to other coordinators while any step is among these."""
        ensemble = self.ensemble
        self._is_cut_off = isinstance(ensemble, Ensemble) and not ensemble.leaves.isdisjoint(models)
        if self._is_cut_off:
            self.queue.prefetcher.withdraw()
            self.queue.arrived[:0] = self._withdraw_set_aside()

    def take_only_calls(self) -> list[Root[Ticket]]:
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
        queue.configure(config)
        self.statistics = Statistics(queue.broker, queue.keys, version)
        self._cache = ResponseCache.of(queue.broker, config, version)

    def _is_open(self) -> bool:
        return not (self.closed or self._is_cut_off or self.ensemble is None)

    def _wanted(self, queue: RankedQueue) -> int:
        if not self._is_open():
            return 0
        if self.writer.is_backed_up:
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

    def _cancelled(self) -> Cancelled:
        return Cancelled(f"{self.queue.config}: the request was cancelled")

    def _drop_cancelled(self, root: Root[Ticket]) -> None:
        tokens, cancelled = root.ticket.origin.tokens, self._notices.cancelled
        if positions := {at for at, token in enumerate(tokens) if token in cancelled}:
            self._scheduler.abort(root, self._cancelled(), positions)

    def _begin(self, ticket: Ticket, request: Request, now_s: float) -> None:
        ensemble, delivery = self.ensemble, ticket.delivery
        assert isinstance(ensemble, Ensemble)
        # Steps get keys of this run's own, by which they can be cancelled.
        run = replace(request, key=f"{self.queue.name}-{next(_numbers)}")
        deadline_s, run.is_last_attempt = delivery.deadline_s, delivery.is_last_attempt
        if request.members:
            deadline_s = cohorts.deadline_s(request.members)
            run.members = tuple(
                [
                    CohortMember(
                        f"{run.key}.{at}", each.id, each.parameters, each.timeout, each.deadline_s
                    )
                    for at, each in enumerate(request.members)
                ]
            )
        for each in ticket.origin.deliveries:
            each.request.inputs = {}
        delivery.next_owner = NextOwner.NOBODY  # Any coordinator may have the sequence's next.
        if run.traceparent and (parent := Parent.parse(run.traceparent)):
            ticket.span = (parent.child(), parent, now_s)
            run.traceparent = str(ticket.span[0])
        root = Root(ticket, ensemble.config, deadline_s, max(0.0, now_s - delivery.enqueued_s))
        self._roots[ticket] = root
        if request.window:
            self._streams[delivery.token] = root
        # A second run shares no memory, so that it cannot lose a tensor. A request of a sequence
        # could not have a second run.
        root.may_share = not (delivery.retried or root.config.stateful or run.trace_tensors)
        if delivery.admitted_bytes >= LARGE_BYTES and root.may_share and not run.untyped:
            run.inputs = {name: self._share(tensor) for name, tensor in run.inputs.items()}
        self._scheduler.admit(root, ensemble, run, now_s)
        if self._notices.cancelled:
            self._drop_cancelled(root)

    def _in_flight(self) -> list[Root[Ticket]]:
        return list(self._roots.values())

    def _forget(self, root: Root[Ticket]) -> None:
        ticket = root.ticket
        ticket.unanswered -= root.count
        if not ticket.unanswered:
            del self._roots[ticket]
        if self._streams.get(ticket.delivery.token) is root:
            del self._streams[ticket.delivery.token]

    def _runs_again(self, root: Root[Ticket], result: Result) -> bool:
        """A `Retry` or a lost tensor costs a second run, unless that would splice a stream."""
        if isinstance(result.error, Postponed):
            self._forget(root)
            if ended := self.queue.postpone([(_origin(root), result)]):
                self._commit(list(ended))
            return True
        is_lost = isinstance(result.error, TensorLost) and root.may_share and not result.index
        if again := is_lost or isinstance(result.error, Stranded):
            log.warning("%s; its request will run again", result.error)
            self._forget(root)
            for delivery in _origin(root).deliveries:
                self.queue.forward(delivery, self.queue.keys.retry, as_retry=True)
        return again

    def _leave_records(self, ended: list[tuple[Root[Ticket], Result]]) -> None:
        """Dead letters and spans go first, so that whoever gets an answer can find them."""
        queue, spans = self.queue, []
        for root, result in ended:
            if isinstance(result.error, Lethal):  # Only a step that ran alone gets the blame.
                queue.bury(_origin(root).deliveries[0], result.error)
            if root.ticket.span:
                delivery = root.ticket.delivery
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
        for _, result in replies:
            self.statistics.add_result(result)
        self._count_overruled()

    def _count_overruled(self) -> None:
        while self.queue.overruled:
            self.statistics.add_result(self.queue.overruled.pop())


def _origin(root: Root[Ticket]) -> QueueOrigin:
    return root.ticket.origin.part(root.first, root.first + root.count)


def _replies(root: Root[Ticket], result: Result) -> list[Reply]:
    return replies(_origin(root), result, root.ticket.origin.enqueued_s)
