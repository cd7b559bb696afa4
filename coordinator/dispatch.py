"""Carries steps to instances and results back: over ZeroMQ, or through Redis if stateful."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable

from ..broker.connection.client import RedisClient
from ..broker.fleet.payload_stores import StoreRoster
from ..broker.queue.notices import announce_cancellations
from ..core.errors import BatchlineError, Stranded
from ..core.messages import failure
from ..core.stored import has_references
from ..storage.store import StoreError
from ..transport.hub import Hub
from ..transport.messages import Acks, Goodbye, Launched, Offer, Results, Steps, Welcome
from ..transport.steps import StepRequest
from .scheduling.gpu_placement import kept_on_gpu
from .scheduling.router import QUEUE_PEER, RoutedStep
from .scheduling.scheduler import EnsembleActions, EnsembleScheduler
from .stateful_steps import StatefulSteps
from .ticket import Ticket

log = logging.getLogger(__name__)


class StepDispatcher:
    """Sends the scheduler's steps, acknowledgements and cancellations to its peers, and tells it
    what they send back. A peer is an instance on a link, or a stateful model's queue in Redis.
    """

    def __init__(
        self,
        name: str,
        broker: RedisClient,
        hub: Hub,
        scheduler: EnsembleScheduler[Ticket],
        wake: Callable[[], None],
        give_up: Callable[[], bool],
    ) -> None:
        self._name, self._broker, self._hub, self._scheduler = name, broker, hub, scheduler
        self._wake, self._give_up = wake, give_up
        self._stateful: dict[str, StatefulSteps] = {}
        #: The models that have an instance which cannot take a reference to a payload store.
        self.models_needing_bytes: set[str] = set()
        self._stores = StoreRoster(broker)

    def send(self, actions: EnsembleActions[Ticket]) -> None:
        for peer, steps in actions.steps.items():
            if self.models_needing_bytes:
                steps = [step for step in steps if self._fetch_inputs_or_fail(peer, step)]
            if not steps:
                continue
            if peer.startswith(QUEUE_PEER):
                self._send_through_redis(peer, steps)
            else:
                if self._hub.unreturned():
                    self._hub.release(peer)
                self._hub.send(peer, Steps(self._step_requests(peer, steps)))
        for peer, counts in actions.acks.items():
            if stateful := self._stateful.get(peer):
                stateful.acknowledge(counts)
            else:
                self._hub.send(peer, Acks(list(counts.items())))
        if actions.cancels:
            self._cancel(actions.cancels)

    def read_links(self) -> bool:
        """Tell the scheduler what instances have sent. True if a new one offers to take steps."""
        scheduler, now_s = self._scheduler, self._broker.now()
        has_newcomer = False
        for peer, message in self._hub.receive():
            match message:
                case Results(results):
                    for step_id, result in results:
                        scheduler.step_result(peer, step_id, result, now_s)
                case Launched(steps):
                    for step_id in steps:
                        scheduler.router.free(peer, step_id, finished=False)
                case Offer(model, version, is_default, batch_rows, credit_rows, takes_cohorts):
                    terms = is_default, batch_rows, credit_rows, takes_cohorts
                    if scheduler.router.offer(peer, model, version, *terms):
                        has_newcomer = True
                        log.info("%s takes steps for %s/%d", peer, model, version)
                case Welcome() | Goodbye():  # The hub reports a new connection as a `Welcome`.
                    scheduler.peer_left(peer)
        return has_newcomer

    def read_stateful(self) -> None:
        for peer, stateful in self._stateful.items():
            while stateful.results:
                self._scheduler.step_result(peer, *stateful.results.popleft(), self._broker.now())

    def probe(self) -> None:
        """Send an empty message to each instance that holds steps. An instance can lose its link
        and keep its lease, and only a failed send reveals that.
        """
        for peer in {step.peer for step in self._scheduler.router.outstanding()}:
            if not peer.startswith(QUEUE_PEER):
                self._hub.send(peer, Acks([]))

    def drop_unreachable(self) -> None:
        if self._hub.unreachable:
            self.read_links()  # Take their last results first, so that those steps do not rerun.
            while self._hub.unreachable:
                self._scheduler.peer_lost(self._hub.unreachable.pop())

    def repeat_acknowledgements(self) -> None:
        """A heartbeat for the streaming steps of stateful models. Those models see a coordinator as
        an ordinary client, and end a stream whose reader falls silent.
        """
        for step in self._scheduler.router.outstanding():
            if step.request.window and step.peer in self._stateful:
                self._stateful[step.peer].acknowledge({step.id: step.run.taken})

    def close_queues_but(self, models: Iterable[str]) -> None:
        """Stop reading the results of other stateful models, unless steps are under way there."""
        needed = {QUEUE_PEER + model for model in (*models, *self._scheduler.router.in_redis())}
        for peer in self._stateful.keys() - needed:
            self._stateful.pop(peer).close()

    def _send_through_redis(self, peer: str, steps: list[RoutedStep]) -> None:
        if peer not in self._stateful:
            model = steps[0].model
            self._stateful[peer] = StatefulSteps(self._broker, model, self._name, self._wake)
        self._stateful[peer].send(steps)

    def _fetch_inputs_or_fail(self, peer: str, step: RoutedStep) -> bool:
        """Replace a step's references to a payload store with bytes, if an instance of its model
        cannot read them. Returns False if that has failed, and the step with it.

        The fetch blocks the loop. But only jobs that were queued before that instance joined have
        such references.
        """
        request = step.request
        if step.model not in self.models_needing_bytes or not has_references(request.inputs):
            return True
        try:
            request.inputs = self._stores.fetch(request.inputs, self._give_up)
        except (BatchlineError, StoreError) as error:
            reason = Stranded(str(error)) if isinstance(error, StoreError) else error
            self._scheduler.step_result(peer, step.id, failure(reason), self._broker.now())
            return False
        return True

    def _step_requests(self, peer: str, steps: list[RoutedStep]) -> list[StepRequest]:
        scheduler, neighbours = self._scheduler, self._hub.neighbours
        neighbour = neighbours.get(peer)
        gpu = neighbour and neighbour.gpu
        reaches = {name: shares.reaches for name, shares in neighbours.items()} if gpu else {}
        requests: list[StepRequest] = []
        for step in steps:
            root = step.run.context.root
            # Even an empty tuple lets large outputs stay in the arena. None asks for bytes.
            kept: tuple[str, ...] | None = () if neighbour and root.may_use_arena else None
            if gpu and root.may_use_arena:
                kept = kept_on_gpu(step.run.planned, gpu, scheduler.router.peers, reaches)
            requests.append(
                StepRequest(
                    step.id,
                    step.suspect_id,
                    step.ready_s,
                    root.deadline_s,
                    reserve_s=root.deadline_s and scheduler.reserve_s(step.run),
                    kept=kept,
                    request=step.request,
                )
            )
        return requests

    def _cancel(self, steps: list[RoutedStep]) -> None:
        """Cancellations go through Redis, since an instance reads links only between batches."""
        tokens: defaultdict[str, set[str]] = defaultdict(set)
        for step in steps:
            if (stateful := self._stateful.get(step.peer)) is None:
                tokens[step.model].update(m.key for m in step.request.members or [step.request])
            # A stateful step is cancelled only if it streams. Any other is left to finish, since
            # a missing request would break its sequence.
            elif step.request.window:
                tokens[step.model].add(stateful.key(step.id))
        for model, cancelled in tokens.items():
            announce = functools.partial(announce_cancellations, self._broker, model, cancelled)
            self._broker.retry(announce, self._give_up)
