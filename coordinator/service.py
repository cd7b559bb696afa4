"""A coordinator's loop: receive requests and results, ask the scheduler, send steps and answers."""

import dataclasses
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ..broker.connection.client import RedisClient
from ..broker.fleet.abilities import AbilityBoard
from ..broker.fleet.membership import DRAINING, Fleet, Lease, Member, new_id
from ..broker.fleet.registry import RESTORATION_S, Catalog
from ..broker.queue.notices import READER_HEARTBEAT_S
from ..broker.queue.payload_keeper import PayloadKeeper
from ..broker.queue.recovery import expire_jobs, expire_unregistered, recover
from ..broker.queue.session import QueueSession
from ..core.config import ModelConfig
from ..processes.signals import Signals
from ..storage.store import has_obstore
from ..transport.hub import Hub
from ..transport.loans import OutputLoans
from ..transport.sharing import memory_domain
from ..transport.sockets import Poller
from .demand import Demand
from .dispatch import StepDispatcher
from .intake import EnsembleIntake
from .scheduling.absences import Absences
from .scheduling.scheduler import EnsembleActions, EnsembleScheduler
from .ticket import RootResult, Ticket

log = logging.getLogger(__name__)

#: How often deadlines are looked at while any request is in flight.
_TICK_S = 0.025
#: How often to test the links of instances that hold steps, and to look for models out of reach.
_PROBE_S = 1.0
#: Borrowed arena blocks go back with the next step for their owner, or at the next tick. If more
#: than this many are waiting, they go back at once.
_MAX_UNRETURNED = 16
_LONGEST_SLEEP_S = 5.0


class _Registry(NamedTuple):
    fleet: Fleet
    models: dict[str, ModelConfig]


class Coordinator:
    """Owns a coordinator's lease and sockets. It carries events to the scheduler, the scheduler's
    steps to the dispatcher, and its responses to each ensemble's intake.
    """

    def __init__(self, broker: RedisClient, hub: Hub, lease_s: float, signals: Signals) -> None:
        self._broker, self._hub, self._signals = broker, hub, signals
        self._id = new_id("coordinator")
        self._member = Member(
            self._id,
            endpoint=hub.endpoint,
            memory=memory_domain(),
            reads_cohorts=True,
            reads_stored=has_obstore(),
        )
        #: Models for which steps wait, but which have neither a link nor a registration.
        self._missing_from_registry = Absences(RESTORATION_S)
        #: Models that have ready instances, none of which has linked to this coordinator.
        self._missing_links = Absences(lease_s)
        self._drain_due_s = math.inf
        #: How long an unloaded ensemble goes on beginning the requests in its queue.
        self._unload_grace_s = 0.0
        self._lease = Lease(broker, self._member, lease_s, self._on_change, self._on_renewal)
        self._catalog = Catalog(broker)
        self._abilities = AbilityBoard(broker)
        self._payloads = PayloadKeeper(broker)
        self._loans = OutputLoans(hub.memory)
        self._scheduler: EnsembleScheduler[Ticket] = EnsembleScheduler()
        self._dispatcher = StepDispatcher(
            self._id, broker, hub, self._scheduler, signals.wake, self._must_stop
        )
        self._demand = Demand(broker, self._id, self._scheduler)
        self._intakes: dict[str, EnsembleIntake] = {}
        #: The models that run the ensembles' steps.
        self._leaves: list[ModelConfig] = []
        #: The registry as another thread last read it, and as the loop last applied it.
        self._latest = self._applied = _Registry(Fleet(), {})
        self._tick_due_s = self._heartbeat_due_s = self._probe_due_s = 0.0
        self._answered = 0
        self._poller = Poller([hub.socket, hub.auth_socket, signals.fileno()])
        #: Whether a tick may have anything to do, even with no request in flight.
        self._needs_tick = False

    def run(self, drain_timeout_s: float, on_ready: Callable[[], None]) -> None:
        """Serve until a stop signal, then drain. Another coordinator runs what is unfinished."""
        # Unloaded steps stay somewhat longer than this, so what has begun by then can end.
        self._unload_grace_s = drain_timeout_s / 2
        self._lease.start()
        try:
            on_ready()
            while not self._signals.stopping:
                self._turn()
            self._drain(time.monotonic() + drain_timeout_s)
            self._loans.await_readers(self._must_stop)
        finally:
            for intake in self._intakes.values():
                intake.disconnect()
            self._lease.end()
        log.info("answered %d requests", self._answered)

    def _turn(self) -> None:
        """Receive, decide, send."""
        self._receive()
        self._loans.collect()
        if (now_s := self._broker.now()) >= self._tick_due_s:
            self._tick(now_s)
        self._decide_and_send(now_s)
        if not self._scheduler.in_flight or self._hub.unreturned() > _MAX_UNRETURNED:
            self._hub.release()

    def _receive(self) -> None:
        """Sleep until there is news or a tick is due, and take the news in."""
        timeout_s = _TICK_S if self._scheduler.in_flight or self._needs_tick else _LONGEST_SLEEP_S
        if (latest := self._latest) is not self._applied:
            self._read_links()  # An instance that has left may have sent its last results first.
            self._apply(latest)
            timeout_s = 0.0
        reading = {}
        for intake in self._intakes.values():
            timeout_s = min(timeout_s, intake.queue.listen())
            reading[intake.queue.prefetcher.socket()] = intake
        hub = self._hub
        for source in self._poller.wait(timeout_s, *reading):
            if source is hub.socket:
                self._read_links()
            elif source in reading:
                reading[source].queue.prefetcher.collect()
            elif source is hub.auth_socket:
                hub.answer_auth()
            else:  # A signal has come, or one of the threads that follow Redis has news.
                self._signals.clear()
                self._dispatcher.read_stateful()
                for intake in self._intakes.values():
                    intake.take_notices()
                    intake.outbox.send_stored()
                self._needs_tick = True
        for intake in self._intakes.values():
            intake.read_for_other_tenants()
            if intake.queue.arrived or intake.set_aside:
                intake.admit()
                self._needs_tick = True

    def _read_links(self) -> None:
        if self._dispatcher.read_links():  # A new instance may bring a model back within reach.
            self._tick_due_s = self._probe_due_s = 0.0

    def _decide_and_send(self, now_s: float) -> None:
        """Send the scheduler's steps and commit its responses. Committing a stream's response can
        open that stream's window, so after one the scheduler is asked again.
        """
        actions = self._decide(now_s)
        while actions.responses:
            by_intake: dict[EnsembleIntake, list[RootResult]] = defaultdict(list)
            has_open_stream = False
            for response in actions.responses:
                root, result = response
                by_intake[self._intakes[root.config.name]].append(response)
                if result.final:
                    self._answered += result.count
                else:
                    has_open_stream = True
            for intake, responses in by_intake.items():
                intake.respond(responses)
                intake.outbox.statistics.tend(now_s)
            self._needs_tick = True
            if not has_open_stream:
                return
            actions = self._decide(self._broker.now())

    def _decide(self, now_s: float) -> EnsembleActions[Ticket]:
        """Send the scheduler's steps, and count nested ensembles' responses in their statistics.
        The caller must commit the `responses` of the actions that are returned.
        """
        actions = self._scheduler.decide(now_s)
        self._dispatcher.send(actions)
        for nested in actions.nested:
            if intake := self._intakes.get(nested.model):  # It may have been unloaded.
                intake.outbox.count(nested.result, nested.rows, nested.opened_s)
                self._needs_tick = True
        return actions

    def _tick(self, now_s: float) -> None:
        """The timed work: deadlines, probes of links, demand, statistics and heartbeats."""
        self._tick_due_s = now_s + _TICK_S
        self._scheduler.expire(now_s)
        self._dispatcher.drop_unreachable()
        lost_a_version: Collection[str] = ()
        if now_s >= self._probe_due_s:
            self._probe_due_s = now_s + _PROBE_S
            self._release_unloaded()
            self._dispatcher.probe()
            self._check_reach(now_s)
            lost_a_version = self._give_up_on_dropped_versions()
        self._demand.exchange(self._leaves, now_s)
        self._hub.release()
        self._needs_tick = bool(self._loans)
        for name, intake in self._intakes.items():
            if intake.is_finishing and intake.has_finished(self._applied.fleet, lost_a_version):
                intake.update(self._applied.models, grace_s=0.0)
            self._needs_tick |= intake.is_finishing
            self._demand.report_set_aside(name, intake.set_aside, now_s)
            has_unwritten_statistics = intake.outbox.statistics.tend(now_s) < math.inf
            self._needs_tick |= has_unwritten_statistics or bool(intake.set_aside)
        self._needs_tick |= self._demand.has_published
        finishing = [name for name, intake in self._intakes.items() if intake.is_finishing]
        if finishing != self._member.finishing:
            self._update_member(finishing=finishing)
        if now_s >= self._heartbeat_due_s:
            self._heartbeat_due_s = now_s + READER_HEARTBEAT_S
            self._dispatcher.repeat_acknowledgements()
            for intake in self._intakes.values():
                intake.drop_abandoned()

    def _release_unloaded(self) -> None:
        """Free the threads and connections of the ensembles and stateful steps that have gone."""
        for name in [name for name, intake in self._intakes.items() if intake.is_spent]:
            self._intakes.pop(name).disconnect()
            self._demand.forget(name)
        self._dispatcher.close_queues_but(self._applied.models)

    def _check_reach(self, now_s: float) -> None:
        """Stop waiting for models that were unloaded, or cannot get through."""
        router = self._scheduler.router
        fleet, models = self._applied
        # A stateful model's steps go through Redis, and need no link. So they may wait there.
        unserved = router.unserved() | {m for m in router.in_redis() if not fleet.instances_of(m)}
        unloaded = self._missing_from_registry.lasting(unserved - models.keys(), now_s)
        running = {c.name for c in self._leaves if not c.stateful} & fleet.ready_models()
        out_of_reach = sorted(self._missing_links.lasting(router.unserved(running), now_s))
        if out_of_reach != self._member.out_of_reach:
            for model in set(out_of_reach).difference(self._member.out_of_reach):
                advice = "unless they are busy, check --host and --advertise"
                log.warning(
                    "no instance of %r has reached %s; %s", model, self._hub.endpoint["tcp"], advice
                )
            self._update_member(out_of_reach=out_of_reach)
        for intake in self._intakes.values():
            intake.set_out_of_reach(out_of_reach)
        if unloaded or out_of_reach:
            self._scheduler.give_up_on(unloaded, out_of_reach, registered=models)

    def _give_up_on_dropped_versions(self) -> set[str]:
        """Stop waiting for the versions that a reload has dropped. Returns their models."""
        models, affected = self._applied.models, set()
        for model, version in self._scheduler.router.unserved_versions():
            if model in models and version not in models[model].versions:
                self._scheduler.give_up_on_version(model, version)
                affected.add(model)
        return affected

    def _apply(self, registry: _Registry) -> None:
        """Bring the intakes, the router and the links into line with a changed registry."""
        before, self._applied = self._applied, registry
        if registry.models != before.models:
            self._open_intakes(registry.models)
            # A stateful model that has been unloaded stays among the `queue_models`, so that its
            # steps that are under way still go through Redis.
            router, models = self._scheduler.router, registry.models
            stateful = {name for name, config in models.items() if config.stateful}
            router.queue_models = router.queue_models.difference(models) | stateful
        finishing = {name for member in registry.fleet.members for name in member.finishing}
        for name, intake in self._intakes.items():
            intake.is_being_finished = name in finishing
            if intake.ensemble is not None and intake.ensemble.config.caches_responses:
                fleet, leaves = registry.fleet, intake.ensemble.leaves
                intake.outbox.note_instances({leaf: fleet.instances_of(leaf) for leaf in leaves})
        instances = registry.fleet.instances()
        self._scheduler.set_alive(instances)
        self._dispatcher.models_needing_bytes = {
            instance["model"]
            for member in registry.fleet.members
            if not member.reads_stored
            for instance in member.instances.values()
        }
        self._hub.forget_all_but(instances)
        self._probe_due_s = 0.0
        # The router ignores an offer from an instance with no lease. Ask each new one to offer
        # again: it may have been connected all along, while its worker was stalled.
        for name in instances - before.fleet.instances():
            self._hub.welcome(name)

    def _open_intakes(self, models: dict[str, ModelConfig]) -> None:
        for name, config in models.items():
            if config.is_ensemble and name not in self._intakes:
                borrow = self._hub.memory.borrow
                queue = QueueSession(self._broker, self._id, config, self._must_stop, borrow)
                intake = EnsembleIntake(
                    queue, self._scheduler, self._signals.wake, self._hub.share, self._loans
                )
                intake.closed = self._signals.stopping
                self._intakes[name] = intake
        leaves: set[str] = set()
        for intake in self._intakes.values():
            intake.update(models, self._unload_grace_s)
            self._needs_tick |= intake.is_finishing
            if intake.ensemble is not None:
                leaves |= intake.ensemble.leaves
        self._leaves = [models[name] for name in leaves & models.keys()]

    def _drain(self, due_s: float) -> None:
        """First finish the requests in flight, while still taking the calls that their models make
        to ensembles. Then take nothing more, and finish the rest.
        """
        scheduler = self._scheduler
        log.info("draining %d requests", scheduler.in_flight)
        self._drain_due_s = due_s
        self._update_member(state=DRAINING)

        def turn_while(busy: Callable[[], object]) -> None:
            self._decide_and_send(self._broker.now())
            while busy() and not self._must_stop():
                self._turn()

        owed = [root for intake in self._intakes.values() for root in intake.begin_drain()]
        turn_while(lambda: any(root.unfinished() for root in owed))
        for intake in self._intakes.values():
            intake.close()
        turn_while(
            lambda: scheduler.in_flight or any(i.outbox.writer for i in self._intakes.values())
        )
        if scheduler.in_flight:
            log.warning("%d requests have not drained; they will run again", scheduler.in_flight)

    def _update_member(self, **changes: Any) -> None:
        self._member = dataclasses.replace(self._member, **changes)
        self._lease.update(self._member)

    def _must_stop(self) -> bool:
        """Whether to wait no longer, for a drain or for a Redis that has gone."""
        return self._signals.impatient or time.monotonic() > self._drain_due_s

    def _on_change(self, fleet: Fleet) -> None:
        """Runs on one of the lease's threads, so it only leaves the registry for the loop."""
        self._latest = _Registry(fleet, self._catalog.read())
        self._signals.wake()

    def _on_renewal(self) -> None:
        """Upkeep in Redis, such as recovery and expiry. Runs on one of the lease's threads."""
        fleet, models = self._latest
        ensembles = {name: config for name, config in models.items() if config.is_ensemble}
        recover(self._broker, ensembles)
        expire_jobs(self._broker, models.values())
        expire_unregistered(self._broker)
        self._abilities.publish(fleet, ensembles.values())
        unserved = [name for name, config in models.items() if not fleet.readers_of(config)]
        self._payloads.tend(fleet, ensembles.values(), models, swept={*ensembles, *unserved})
