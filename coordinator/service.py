"""A coordinator's loop."""

import dataclasses
import functools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import astuple

from ..broker import lua
from ..broker.connection.client import RedisClient
from ..broker.fleet.membership import DRAINING, Fleet, Lease, Member, new_id
from ..broker.fleet.registry import RESTORATION_S, Catalog
from ..broker.queue.notices import READER_HEARTBEAT_S
from ..broker.queue.recovery import expire_jobs, expire_unregistered, recover
from ..broker.queue.session import QueueSession
from ..core.config import ModelConfig
from ..core.messages import Result
from ..processes.signals import Signals
from ..transport.hub import Hub
from ..transport.messages import (
    Acks,
    Goodbye,
    Launched,
    Offer,
    Results,
    Steps,
    Welcome,
)
from ..transport.sockets import wait_readable
from ..transport.steps import StepRequest
from .demand import Demand
from .intake import EnsembleIntake, Ticket
from .scheduling.absences import Absences
from .scheduling.context import Run
from .scheduling.gpu_placement import kept_on_gpu
from .scheduling.plan import Ensemble
from .scheduling.router import RELAY, Routed
from .scheduling.scheduler import EnsembleScheduler, Root
from .stateful_steps import StatefulSteps

log = logging.getLogger(__name__)

#: How often deadlines are looked at while any request is in flight.
_TICK_S = 0.025
_PROBE_S = 1.0
_LONGEST_SLEEP_S = 5.0


class _View(NamedTuple):
    fleet: Fleet
    models: dict[str, ModelConfig]


class Coordinator:
    def __init__(self, broker: RedisClient, hub: Hub, lease_s: float, signals: Signals) -> None:
        self._broker, self._hub, self._signals = broker, hub, signals
        self._id = new_id("coordinator")
        self._member = Member(self._id, endpoint=hub.endpoint)
        self._unloaded, self._unlinked = Absences(RESTORATION_S), Absences(lease_s)
        self._drain_due_s = math.inf
        self._lease = Lease(broker, self._member, lease_s, self._on_change, self._on_renewal)
        self._catalog = Catalog(broker)
        self._scheduler: EnsembleScheduler[Ticket] = EnsembleScheduler()
        self._demand = Demand(broker, self._id, self._scheduler)
        self._desks: dict[str, EnsembleIntake] = {}
        self._relays: dict[str, StatefulSteps] = {}
        self._leaves: list[ModelConfig] = []
        #: The registry as the lease's thread last read it, and as the loop last applied it.
        self._latest = self._applied = _View(Fleet(), {})
        self._tick_due_s = self._heartbeat_due_s = self._probe_due_s = 0.0
        self._answered = 0

    def run(self, drain_timeout_s: float, on_ready: Callable[[], None]) -> None:
        """Until a stop signal. What is unfinished after the drain is run by another coordinator."""
        self._lease.start()
        try:
            on_ready()
            while not self._signals.stopping:
                self._turn()
            self._drain(time.monotonic() + drain_timeout_s)
        finally:
            for desk in self._desks.values():
                desk.feed.close()
                desk.statistics.flush()
            self._lease.end()
        log.info("answered %d requests", self._answered)

    def _drain(self, due_s: float) -> None:
        scheduler = self._scheduler
        log.info("draining %d requests", scheduler.in_flight)
        self._drain_due_s = due_s
        self._describe(state=DRAINING)

        def turn_while(busy: Callable[[], object]) -> None:
            self._carry_out()
            while busy() and not self._signals.impatient and time.monotonic() < due_s:
                self._turn()

        owed = [root for desk in self._desks.values() for root in desk.close_intake()]
        turn_while(lambda: not all(root.over for root in owed))
        for desk in self._desks.values():
            desk.closed = True
            desk.feed.withdraw()
        turn_while(lambda: scheduler.in_flight)
        if scheduler.in_flight:
            log.warning("%d requests have not drained; they will run again", scheduler.in_flight)

    def _turn(self) -> None:
        timeout_s = (
            _TICK_S if self._scheduler.in_flight or self._demand.published else _LONGEST_SLEEP_S
        )
        if self._latest is not self._applied:
            self._apply(self._latest)
            timeout_s = 0.0
        now_s, reading = self._broker.now(), {}
        for desk in self._desks.values():
            timeout_s = min(timeout_s, desk.feed.listen(), desk.statistics.due_s - now_s)
            if (socket := desk.feed.socket()) is not None:
                reading[socket] = desk
        hub, signals = self._hub, self._signals.fileno()
        for source in wait_readable([hub.socket, *reading, hub.gate, signals], max(0.0, timeout_s)):
            if source is hub.socket:
                self._receive()
            elif source is hub.gate:
                hub.answer_gate()
            elif source == signals:
                self._signals.clear()
                self._take_news()
            else:
                reading[source].feed.collect()
        if (now_s := self._broker.now()) >= self._tick_due_s:
            self._tick(now_s)
        self._carry_out()
        hub.release()
        for desk in self._desks.values():
            if now_s >= desk.statistics.due_s:
                desk.statistics.flush()

    def _receive(self) -> None:
        scheduler, now_s = self._scheduler, self._broker.now()
        for peer, message in self._hub.receive():
            match message:
                case Results(results):
                    for step_id, result in results:
                        scheduler.step_result(peer, step_id, result, now_s)
                case Launched(steps):
                    for step_id in steps:
                        scheduler.router.free(peer, step_id, finished=False)
                case Offer():
                    if scheduler.router.offer(peer, *astuple(message)):
                        self._tick_due_s = self._probe_due_s = 0.0
                        log.info("%s takes steps for %s/%d", peer, message.model, message.version)
                case Welcome() | Goodbye():
                    scheduler.remove(peer)

    def _take_news(self) -> None:
        """From the threads that follow Redis."""
        for desk in self._desks.values():
            desk.take_notices()
        for peer, relay in self._relays.items():
            while relay.results:
                self._scheduler.step_result(peer, *relay.results.popleft(), self._broker.now())

    def _tick(self, now_s: float) -> None:
        self._tick_due_s = now_s + _TICK_S
        self._scheduler.expire(now_s)
        self._check_links(now_s)
        self._demand.exchange(self._leaves, now_s)
        if now_s >= self._heartbeat_due_s:
            self._heartbeat_due_s = now_s + READER_HEARTBEAT_S
            for desk in self._desks.values():
                desk.drop_abandoned()
            for step in self._scheduler.router.outstanding():
                if step.request.window and step.peer in self._relays:
                    self._relays[step.peer].acknowledge({step.id: step.owner.taken})

    def _check_links(self, now_s: float) -> None:
        """An instance can lose its link to us and keep its lease. Only sending shows that."""
        if self._hub.unreachable:
            self._receive()  # First, whatever they sent before they went.
            while self._hub.unreachable:
                self._scheduler.lose(self._hub.unreachable.pop())
        if now_s >= self._probe_due_s:
            self._probe_due_s = now_s + _PROBE_S
            for peer in {step.peer for step in self._scheduler.router.outstanding()}:
                if not peer.startswith(RELAY):
                    self._hub.send(peer, Acks([]))
            self._check_reach(now_s)

    def _check_reach(self, now_s: float) -> None:
        router, (fleet, models) = self._scheduler.router, self._applied
        unloaded = self._unloaded.lasting(router.unserved() - models.keys(), now_s)
        # A stateful model's steps go through Redis, and need no link.
        running = {c.name for c in self._leaves if not c.stateful} & fleet.ready_models()
        out_of_reach = sorted(self._unlinked.lasting(router.unserved(running), now_s))
        if out_of_reach != self._member.out_of_reach:
            for model in set(out_of_reach).difference(self._member.out_of_reach):
                advice = "unless they are busy, check --host and --advertise"
                log.warning(
                    "no instance of %r has reached %s; %s", model, self._hub.endpoint["tcp"], advice
                )
            self._describe(out_of_reach=out_of_reach)
        for desk in self._desks.values():
            desk.set_out_of_reach(out_of_reach)
        if unloaded or out_of_reach:
            self._scheduler.give_up_on(unloaded, out_of_reach)

    def _describe(self, **changes: Any) -> None:
        self._member = dataclasses.replace(self._member, **changes)
        self._lease.update(self._member)

    def _carry_out(self) -> None:
        again = True
        while again:
            actions = self._scheduler.decide(self._broker.now())
            for peer, steps in actions.steps.items():
                self._send_steps(peer, steps)
            for peer, counts in actions.acks.items():
                if relay := self._relays.get(peer):
                    relay.acknowledge(counts)
                else:
                    self._hub.send(peer, Acks(list(counts.items())))
            if actions.cancels:
                self._cancel(actions.cancels)
            by_desk: defaultdict[EnsembleIntake, list[tuple[Root[Ticket], Result]]] = defaultdict(
                list
            )
            again = False
            for response in actions.responses:
                by_desk[response[0].ticket.desk].append(response)
                self._answered += response[1].final
                again |= not response[1].final  # Committing it may let its stream go on.
            for desk, responses in by_desk.items():
                desk.respond(responses)

    def _send_steps(self, peer: str, steps: list[Routed[Run]]) -> None:
        if peer.startswith(RELAY):
            if peer not in self._relays:
                self._relays[peer] = StatefulSteps(
                    self._broker, steps[0].model, self._id, self._signals.wake
                )
            self._relays[peer].send(steps)
            return
        scheduler, neighbours = self._scheduler, self._hub.neighbours
        neighbour = neighbours.get(peer)
        requests: list[StepRequest] = []
        for s in steps:
            root = s.owner.context.root
            kept: tuple[str, ...] | None = () if neighbour and root.may_share else None
            if neighbour and neighbour.gpu and root.may_share:
                kept = kept_on_gpu(s.owner.step, neighbour.gpu, scheduler.router.peers, neighbours)
            reserve_s = (due_s := root.deadline_s) and scheduler.reserve_s(s.owner)
            requests.append((s.id, s.suspect_id, s.ready_s, due_s, reserve_s, kept, s.request))
        self._hub.send(peer, Steps(requests))

    def _cancel(self, steps: list[Routed[Run]]) -> None:
        """Through Redis, since an instance reads its links only between batches."""
        tokens: defaultdict[str, set[str]] = defaultdict(set)
        for step in steps:
            if (relay := self._relays.get(step.peer)) is None:
                tokens[step.model].add(step.request.key)
            elif step.request.window:  # Any other is let finish: a gap would break its sequence.
                tokens[step.model].add(relay.key(step.id))
        for model, cancelled in tokens.items():
            anchor = self._broker.model_keys(model).anchor
            self._broker.insist(
                functools.partial(
                    self._broker.run, lua.NOTIFY, anchor, ("cancel", " ".join(cancelled))
                ),
                self._must_stop,
            )

    def _apply(self, view: _View) -> None:
        before, self._applied = self._applied, view
        if view.models != before.models:
            self._open_desks(view.models)
        instances = view.fleet.instances()
        self._scheduler.set_alive(instances)
        self._hub.forget_all_but(instances)
        self._probe_due_s = 0.0
        for name in instances - before.fleet.instances():
            self._hub.welcome(name)  # It may have been stalled, and connected all along.

    def _open_desks(self, models: dict[str, ModelConfig]) -> None:
        for name, config in models.items():
            if config.is_ensemble and name not in self._desks:
                consumer = QueueSession(self._broker, config, self._must_stop)
                self._desks[name] = EnsembleIntake(
                    self._id, consumer, self._scheduler, self._signals.wake, self._hub.share
                )
                self._desks[name].closed = self._signals.stopping
        leaves: set[str] = set()
        for desk in self._desks.values():
            desk.update(models)
            if isinstance(desk.ensemble, Ensemble):
                leaves |= desk.ensemble.leaves
        self._leaves = [models[name] for name in leaves]

    def _must_stop(self) -> bool:
        """Whether to wait no longer for a Redis that has gone."""
        return self._signals.impatient or time.monotonic() > self._drain_due_s

    def _on_change(self, fleet: Fleet) -> None:
        self._latest = _View(fleet, self._catalog.read())
        self._signals.wake()

    def _on_renewal(self) -> None:
        models = self._latest.models
        recover(self._broker, [name for name, config in models.items() if config.is_ensemble])
        expire_jobs(self._broker, models.values())
        expire_unregistered(self._broker)
