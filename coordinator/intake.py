"""Where one ensemble's requests come in from Redis."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from ..broker.fleet.membership import Fleet
from ..broker.queue.backlog import may_have_work
from ..broker.queue.cohorts import as_cohorts, one_by_one
from ..broker.queue.delivery import NextOwner, QueueDelivery, RankedQueue
from ..broker.queue.notices import READER_SILENCE_S, Notices
from ..broker.queue.routing import queues_to_read
from ..broker.queue.session import QueueSession
from ..core import cohorts
from ..core.config import ModelConfig
from ..core.errors import Cancelled, ConfigError, Unavailable
from ..core.graph import with_steps
from ..core.messages import CohortMember, Request, Result, failure
from ..core.tensor import LARGE_BYTES, Tensor
from ..core.tracing import Parent
from ..transport.loans import OutputLoans
from .outbox import EnsembleOutbox
from .scheduling.backpressure import MAX_BACKLOG, Backpressure
from .scheduling.plan import Ensemble
from .scheduling.root import Root
from .scheduling.scheduler import EnsembleScheduler
from .ticket import OpenSpan, RootResult, Ticket

log = logging.getLogger(__name__)

#: A request that is set aside keeps its inputs in memory only up to this size.
_SET_ASIDE_INPUT_BYTES = 1024
_run_numbers = itertools.count()


class EnsembleIntake:
    """Owns one ensemble's queue session, and its requests from their arrival to the `outbox`."""

    def __init__(
        self,
        queue: QueueSession,
        scheduler: EnsembleScheduler[Ticket],
        wake: Callable[[], None],
        copy_to_arena: Callable[[Tensor], Tensor],
        loans: OutputLoans,
    ) -> None:
        self.queue, self._scheduler, self._copy_to_arena = queue, scheduler, copy_to_arena
        self._notices = Notices(queue.broker, queue.keys, wake, queue.tenants_wait)
        self.outbox = EnsembleOutbox(queue, scheduler, loans, wake)
        #: The roots in flight, as they began. A request that was taken from this coordinator can
        #: come back to it while the first run is still under way, and then has two.
        self._roots: dict[Ticket, Root[Ticket]] = {}
        #: The latest root of each request whose reader acknowledges its responses, by its token.
        self._streams: dict[str, Root[Ticket]] = {}
        #: The ensemble's graph, or else in `_graph_error` why it cannot run. Both are None if the
        #: model has been unloaded, or is no longer an ensemble.
        self.ensemble: Ensemble | None = None
        self._graph_error: str | None = None
        #: After an unload, until when `ensemble` may stay in use. On the monotonic clock.
        self._finish_by_s: float | None = None
        #: Some coordinator `is_finishing` this ensemble. If this one has no graph, it then leaves
        #: the requests in Redis, and does not fail them.
        self.is_being_finished = False
        self.closed = False
        #: No instance of some step's model can reach this coordinator, so others must serve.
        self._is_out_of_reach = False
        self._backpressure: Backpressure | None = None
        #: How many requests wait in `_backpressure`.
        self.set_aside = 0
        queue.subscribe(queues_to_read(queue.keys, queue.config, queue.name), self._wanted)

    def admit(self) -> None:
        """Hand the scheduler the requests that may begin, and answer those that need no steps."""
        queue, ensemble = self.queue, self.ensemble
        deliveries = queue.take()
        if not self._can_answer():
            for delivery in deliveries:  # Give them back, for a consumer that can run them.
                queue.forward(delivery, queue.keys.retry)
            return
        if ensemble is None:
            self.outbox.send_at_once(
                [(delivery, failure(Unavailable(self._graph_error))) for delivery in deliveries]
            )
            return
        assert self._backpressure is not None
        deliveries = self._let_begin(deliveries, self._backpressure)
        settled = queue.start(deliveries, max_retries=None)
        hits, cache_keys = self.outbox.look_up([d for d in deliveries if d not in settled])
        settled |= hits
        if ensemble.config.stateful:
            for delivery, lost in _lost_sequences(ensemble.config, deliveries):
                settled.setdefault(delivery, lost)
        if settled:
            deliveries = [delivery for delivery in deliveries if delivery not in settled]
            self.outbox.send_at_once(list(settled.items()))
        now_s, heard_s = queue.broker.now(), time.monotonic()
        joins = ensemble.takes_cohorts
        for origin, request in (
            as_cohorts(deliveries, in_order=False) if joins else one_by_one(deliveries)
        ):
            cache_key = cache_keys.get(origin.deliveries[0])
            self._begin(Ticket(queue, origin, cache_key, heard_s, request.count), request, now_s)

    def read_for_other_tenants(self) -> None:
        """Read a request of each tenant that has no work waiting here, even if there is no room.
        Otherwise one tenant's backlog would keep the others' requests in Redis.
        """
        prefetcher, backpressure = self.queue.prefetcher, self._backpressure
        if prefetcher.holds_tenants_back() and backpressure is not None and self._is_open():
            prefetcher.take_for_others(*backpressure.room_for_others())

    def respond(self, responses: list[RootResult]) -> None:
        self.outbox.send(responses)
        for root, result in responses:
            if result.final:
                self._forget(root)

    def take_notices(self) -> None:
        """Pass readers' acknowledgements to the scheduler, and end the cancelled requests."""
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
                self.outbox.send_at_once(
                    [(delivery, failure(self._cancelled())) for delivery in unwanted]
                )

    def drop_abandoned(self) -> None:
        """Cancel the streams whose readers have been silent for too long."""
        cutoff_s = time.monotonic() - READER_SILENCE_S
        for root in list(self._roots.values()):
            if root.ticket.delivery.request.window and root.ticket.heard_s < cutoff_s:
                gone = Cancelled(f"{root.config}: the stream's reader has gone")
                self._scheduler.abort(root, gone)

    @property
    def is_finishing(self) -> bool:
        """Whether the ensemble or a step has been unloaded, and the old graph is still in use."""
        return self._finish_by_s is not None

    def has_finished(self, fleet: Fleet, lost_a_version: Collection[str]) -> bool:
        """Whether the old graph has no requests left, no time, or no instance of some step. Nor can
        it go on if a step's model has `lost_a_version`, which the graph would name again.
        """
        assert self.ensemble is not None
        assert self._finish_by_s is not None
        leaves = self.ensemble.leaves
        has_steps = leaves.isdisjoint(lost_a_version) and all(map(fleet.instances_of, leaves))
        return not (has_steps and time.monotonic() < self._finish_by_s and self._has_requests())

    def update(self, models: Mapping[str, ModelConfig], grace_s: float) -> None:
        """Follow the registry. Requests in flight keep the graph that they began with.

        If the ensemble or a step has been unloaded, those in the queue get that graph too, for up
        to `grace_s`. Once it `has_finished`, call this again with no grace.
        """
        queue = self.queue
        config = models.get(queue.config.name)
        missing = with_steps([queue.config.name], models) - models.keys()
        was_unloaded = missing and self.ensemble and config in (None, self.ensemble.config)
        if grace_s and was_unloaded and self._has_requests():
            self._finish_by_s = self._finish_by_s or time.monotonic() + grace_s
            return
        self._finish_by_s = None
        # The requests that were set aside line up anew, since they may need other models now.
        queue.arrived[:0] = self._withdraw_set_aside()
        self.ensemble = self._graph_error = self._backpressure = None
        try:
            if config and config.is_ensemble:
                self.ensemble = Ensemble(config, models)
                self._backpressure = Backpressure(self.ensemble, self._scheduler.router)
        except ConfigError as error:
            if missing:
                self._graph_error = f"{config}: its step's model {min(missing)!r} is not loaded"
            else:
                log.error("the registered models disagree: %s", error)
                self._graph_error = str(error)
        if config is None or not config.is_ensemble:
            queue.prefetcher.withdraw()
        elif config != queue.config:
            queue.prefetcher.switch_to(config, queues_to_read(queue.keys, config, queue.name))
            self.outbox.statistics.flush()
            queue.configure(config)
            self.outbox.configure()

    def set_out_of_reach(self, models: Collection[str]) -> None:
        """Leave the requests to other coordinators while any step needs one of these models."""
        ensemble = self.ensemble
        self._is_out_of_reach = ensemble is not None and not ensemble.leaves.isdisjoint(models)
        if self._is_out_of_reach:
            self.queue.prefetcher.withdraw()
            self.queue.arrived[:0] = self._withdraw_set_aside()

    def begin_drain(self) -> list[Root[Ticket]]:
        """Take no new requests, and return those in flight. The retry queue is still served: the
        model of a running step may call this ensemble, and such a call arrives there.
        """
        # The requests that were set aside go to another coordinator when our lease ends.
        self._withdraw_set_aside()
        # A stateful ensemble's sequences arrive in the retry queue too, so it must stop reading.
        if self.queue.config.stateful:
            self.close()
        else:
            self.queue.read_only_retries()
            self.admit()
        return list(self._roots.values())

    def close(self) -> None:
        """Take nothing more."""
        self.closed = True
        self.queue.prefetcher.withdraw()
        self.admit()
        self._withdraw_set_aside()

    @property
    def is_spent(self) -> bool:
        """Whether the ensemble has gone, and nothing of it is left or on its way here."""
        is_reading = self.queue.prefetcher.socket() is not None
        has_work = self._roots or self.queue.held or self.outbox.writer
        return not (self.ensemble or self._graph_error or has_work or is_reading)

    def disconnect(self) -> None:
        self._notices.close()
        self.queue.prefetcher.close()
        self.outbox.statistics.flush()

    def _has_requests(self) -> bool:
        """Whether any request is unfinished. Those that other coordinators hold count too: they
        come here if their holder dies, and so may the next request of a sequence.
        """
        return bool(self.queue.held) or may_have_work(self.queue.broker, self.queue.config.name)

    def _can_answer(self) -> bool:
        refuses = self._graph_error and not self.is_being_finished
        return bool(self.ensemble or refuses) and not self._is_out_of_reach

    def _is_open(self) -> bool:
        return not self.closed and self._can_answer()

    def _wanted(self, queue: RankedQueue) -> int:
        """How many more requests the prefetcher should read from this queue."""
        if not self._is_open() or self.outbox.writer.is_backed_up:
            return 0
        # A faulty graph has no backpressure: `admit` fails each of its requests at once.
        return MAX_BACKLOG if self._backpressure is None else self._backpressure.room(queue.rank)

    def _let_begin(
        self, arrived: list[QueueDelivery], backpressure: Backpressure
    ) -> list[QueueDelivery]:
        """The requests that may begin now, of those that have arrived or were set aside before.

        The rest are set aside. They drop large inputs, and read them from Redis when they begin.
        """
        begun = backpressure.let_begin(arrived)
        self.set_aside = len(backpressure)
        if self.set_aside:
            for delivery in set(arrived).difference(begun):
                held = (tensor.data for tensor in delivery.request.inputs.values())
                if sum(len(data) for data in held if type(data) is bytes) > _SET_ASIDE_INPUT_BYTES:
                    delivery.request.inputs, delivery.lacks_inputs = {}, True
        return [d for d in begun if not d.lacks_inputs or self.queue.restore_inputs(d)]

    def _withdraw_set_aside(self, tokens: list[str] | None = None) -> list[QueueDelivery]:
        gone = [] if self._backpressure is None else self._backpressure.withdraw(tokens)
        self.set_aside -= len(gone)
        return gone

    def _cancelled(self) -> Cancelled:
        return Cancelled(f"{self.queue.config}: the request was cancelled")

    def _drop_cancelled(self, root: Root[Ticket]) -> None:
        tokens, cancelled = root.ticket.origin.tokens, self._notices.cancelled
        if positions := {at for at, token in enumerate(tokens) if token in cancelled}:
            self._scheduler.abort(root, self._cancelled(), positions)

    def _begin(self, ticket: Ticket, request: Request, now_s: float) -> None:
        """Make a root of a request or a cohort, and admit it to the scheduler."""
        ensemble, delivery = self.ensemble, ticket.delivery
        assert ensemble is not None
        begun = _with_run_keys(request, f"{self.queue.name}-{next(_run_numbers)}")
        begun.is_last_attempt = delivery.is_last_attempt
        deadline_s = cohorts.deadline_s(request.members) if request.members else delivery.deadline_s
        # Only `begun` keeps the inputs, so that each tensor is freed after its last reader.
        for each in ticket.origin.deliveries:
            each.request.inputs = {}
        delivery.next_owner = NextOwner.NOBODY  # Any coordinator may have the sequence's next.
        if begun.traceparent and (parent := Parent.parse(begun.traceparent)):
            ticket.span = OpenSpan(parent.child(), parent, now_s)
            begun.traceparent = str(ticket.span.own)
        root = Root(ticket, ensemble.config, deadline_s, max(0.0, now_s - delivery.enqueued_s))
        self._roots[ticket] = root
        if request.window:
            self._streams[delivery.token] = root
        # A tensor in an arena can be lost, and its request then runs again. So a second run uses
        # no arena, and nor does a sequence's request, which must not run twice.
        root.may_use_arena = not (delivery.retried or root.config.stateful or begun.trace_tensors)
        # If a lent output is lost, the caller sends its request again, which would be wrong for a
        # sequence or a stream. And the response cache needs the outputs' bytes.
        if request.receipt:
            root.may_lend = not (root.config.stateful or root.config.decoupled or ticket.cache_key)
        if delivery.admitted_bytes >= LARGE_BYTES and root.may_use_arena and not begun.untyped:
            begun.inputs = {
                name: self._copy_to_arena(tensor) for name, tensor in begun.inputs.items()
            }
        self._scheduler.admit(root, ensemble, begun, now_s)
        if self._notices.cancelled:
            self._drop_cancelled(root)

    def _forget(self, root: Root[Ticket]) -> None:
        ticket = root.ticket
        ticket.unanswered -= root.count
        if not ticket.unanswered:
            del self._roots[ticket]
        if self._streams.get(ticket.delivery.token) is root:
            del self._streams[ticket.delivery.token]


def _lost_sequences(
    config: ModelConfig, deliveries: list[QueueDelivery]
) -> Iterator[tuple[QueueDelivery, Result]]:
    """The requests whose sequences cannot go on, each with its failure. A retried request is one
    of them: its first run may have reached a stateful step, which must not be applied twice.
    """
    for delivery in deliveries:
        if (delivery.retried or delivery.lost) and not delivery.request.sequence_start:
            yield delivery, failure(config.sequence_lost(delivery.request.sequence_id))


def _with_run_keys(request: Request, key: str) -> Request:
    """A copy whose keys are this run's own. Its steps inherit them, and are cancelled by them."""
    members = [
        CohortMember(f"{key}.{at}", each.id, each.parameters, each.timeout, each.deadline_s)
        for at, each in enumerate(request.members)
    ]
    return replace(request, key=key, members=tuple(members))
