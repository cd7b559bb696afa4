"""A coordinator's loop: moves requests, steps and results between Redis, ZeroMQ and `Scheduler`."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..broker.connection import Broker
from ..broker.consumer import Answer, Consumer, Delivery
from ..broker.membership import Fleet, Lease, Member, new_id
from ..broker.reader import Entry
from ..broker.recovery import recover
from ..broker.registry import Catalog
from ..core.config import ModelConfig
from ..core.errors import ConfigError, Unavailable
from ..core.messages import failure
from ..processes.signals import Signals
from ..transport.hub import Hub
from ..transport.messages import Goodbye, Offer, Results, Steps, Welcome
from ..transport.sockets import wait_readable
from .plan import Ensemble
from .scheduler import Scheduler

log = logging.getLogger(__name__)

#: An ensemble's requests stay in Redis, for any coordinator, once this many steps wait here.
_MAX_BACKLOG = 64
_EXPIRY_INTERVAL_S = 0.1
_LONGEST_SLEEP_S = 5.0


@dataclass(eq=False)
class _Desk:
    """Where one ensemble's requests come in and its responses go out."""

    consumer: Consumer
    #: The graph; or why it cannot run; or None if the name is no longer an ensemble's.
    ensemble: Ensemble | str | None = None


class _View(NamedTuple):
    fleet: Fleet
    models: dict[str, ModelConfig]


class Coordinator:
    def __init__(self, broker: Broker, hub: Hub, lease_s: float, signals: Signals) -> None:
        self._broker, self._hub, self._signals = broker, hub, signals
        self._id = new_id("coordinator")
        member = Member(self._id, endpoint=hub.endpoint)
        self._lease = Lease(broker, member, lease_s, self._on_change, self._on_renewal)
        self._catalog = Catalog(broker)
        self._scheduler: Scheduler[tuple[_Desk, Delivery]] = Scheduler()
        self._desks: dict[str, _Desk] = {}
        #: The registry as the lease's thread last read it, and as the loop last applied it.
        self._latest = self._applied = _View(Fleet(), {})
        self._expiry_due_s = 0.0
        self._answered = 0

    def run(self, drain_timeout_s: float, on_ready: Callable[[], None]) -> None:
        """Until a stop signal. What is unfinished after the drain is run by another coordinator."""
        self._lease.start()
        try:
            on_ready()
            while not self._signals.stopping:
                self._turn(listen=True)
            log.info("draining %d requests", self._scheduler.in_flight)
            for desk in self._desks.values():
                self._admit(desk, desk.consumer.reader.withdraw())
            due_s = time.monotonic() + drain_timeout_s
            self._carry_out()
            while self._scheduler.in_flight and not self._signals.impatient:
                if time.monotonic() > due_s:
                    break
                self._turn(listen=False)
            if self._scheduler.in_flight:
                log.warning(
                    "%d requests have not drained; they will run again", self._scheduler.in_flight
                )
        finally:
            for desk in self._desks.values():
                desk.consumer.reader.close()
            self._lease.end()
        log.info("answered %d requests", self._answered)

    def _turn(self, *, listen: bool) -> None:
        if self._latest is not self._applied:
            self._apply(self._latest)
            self._carry_out()
        timeout_s = _EXPIRY_INTERVAL_S if self._scheduler.in_flight else _LONGEST_SLEEP_S
        if listen:
            timeout_s = min(timeout_s, self._listen())
        hub, signals = self._hub, self._signals.fileno()
        reading = {
            d.consumer.reader.fileno(): d
            for d in self._desks.values()
            if d.consumer.reader.listening
        }
        for source in wait_readable([hub.socket, *reading, hub.gate, signals], timeout_s):
            if source is hub.socket:
                self._receive()
            elif source is hub.gate:
                hub.answer_gate()
            elif source == signals:
                self._signals.clear()
            else:
                self._admit(reading[source], reading[source].consumer.reader.collect())
        if (now_s := self._broker.now()) >= self._expiry_due_s:
            self._scheduler.expire(now_s)
            self._expiry_due_s = now_s + _EXPIRY_INTERVAL_S
        self._carry_out()

    def _listen(self) -> float:
        """Ask for the requests that there is room for. Returns how long the loop may sleep."""
        timeout_s = _LONGEST_SLEEP_S
        for desk in self._desks.values():
            reader, room = desk.consumer.reader, _MAX_BACKLOG
            if isinstance(desk.ensemble, Ensemble) and not reader.listening:
                room -= self._scheduler.backlog(desk.ensemble)
            if desk.ensemble is not None and room > 0:
                self._admit(desk, reader.listen(room))
                timeout_s = min(timeout_s, reader.patience_s())
        return timeout_s

    def _admit(self, desk: _Desk, entries: list[Entry]) -> None:
        if not entries:
            return
        consumer, ensemble = desk.consumer, desk.ensemble
        deliveries = consumer.open(entries)
        if isinstance(ensemble, Ensemble):
            stopped = consumer.start(deliveries, max_retries=None)
            now_s = self._broker.now()
            for delivery in deliveries:
                if delivery not in stopped:
                    self._scheduler.admit(
                        (desk, delivery),
                        ensemble,
                        delivery.request,
                        now_s=now_s,
                        enqueued_s=delivery.enqueued_s,
                        deadline_s=delivery.deadline_s,
                    )
        elif ensemble is None:
            for delivery in deliveries:
                consumer.forward(delivery, consumer.keys.retry)
        else:
            consumer.commit((delivery, failure(Unavailable(ensemble))) for delivery in deliveries)

    def _receive(self) -> None:
        scheduler, now_s = self._scheduler, self._broker.now()
        for peer, message in self._hub.receive():
            match message:
                case Results(results):
                    for step_id, result in results:
                        scheduler.step_finished(peer, step_id, result, now_s)
                case Offer():
                    if scheduler.router.offer(peer, *message):
                        log.info("%s takes steps for %s/%d", peer, message.model, message.version)
                case Welcome() | Goodbye():
                    scheduler.router.remove(peer)

    def _carry_out(self) -> None:
        for peer, steps in self._scheduler.router.assign().items():
            requests = [
                (s.id, s.attempt, s.ready_s, s.owner.root.deadline_s, s.request) for s in steps
            ]
            self._hub.send(peer, Steps(requests))
        if finished := self._scheduler.take_finished():
            answers: defaultdict[_Desk, list[Answer]] = defaultdict(list)
            for (desk, delivery), result in finished:
                answers[desk].append((delivery, result))
            for desk, batch in answers.items():
                desk.consumer.commit(batch)
            self._answered += len(finished)

    def _apply(self, view: _View) -> None:
        if view.models != self._applied.models:
            self._open_desks(view.models)
        before, self._applied = self._applied.fleet.instances(), view
        instances = view.fleet.instances()
        self._scheduler.set_alive(instances, self._broker.now())
        for name in instances - before:  # It may have been stalled, and connected all along.
            self._hub.send(name, Welcome())

    def _open_desks(self, models: dict[str, ModelConfig]) -> None:
        for name, config in models.items():
            desk = self._desks.get(name)
            if config.is_ensemble:
                if desk is None:
                    keys = self._broker.model_keys(name)
                    queues = [keys.retry, keys.intake]
                    consumer = Consumer(self._broker, config, queues, self._id, self._is_stopping)
                    desk = self._desks[name] = _Desk(consumer)
                desk.consumer.config = config
                try:
                    desk.ensemble = Ensemble(config, models)
                except ConfigError as error:
                    log.error("the registered models disagree: %s", error)
                    desk.ensemble = str(error)
            elif desk is not None:
                desk.ensemble = None
                self._admit(desk, desk.consumer.reader.withdraw())

    def _is_stopping(self) -> bool:
        return self._signals.stopping

    def _on_change(self, fleet: Fleet) -> None:
        self._latest = _View(fleet, self._catalog.read())
        self._signals.wake()

    def _on_renewal(self) -> None:
        recover(self._broker, [name for name, c in self._latest.models.items() if c.is_ensemble])
