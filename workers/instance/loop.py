"""An instance's loop: take requests from Redis and steps from coordinators, batch, run, answer."""

import functools
import logging
import math
from collections.abc import Hashable
from typing import Any

from ...broker.connection.client import RedisClient
from ...broker.queue.backlog import read_backlog
from ...broker.queue.notices import Notices
from ...broker.queue.prefetcher import Prefetcher
from ...broker.queue.routing import RankedQueue
from ...broker.queue.session import QueueSession
from ...core.messages import Result
from ...processes.signals import Waker
from ...transport.links import Links
from ...transport.messages import Acks, Offer, Steps
from ...transport.sockets import Pollable, wait_readable
from ...transport.steps import StepOrigin
from ..backends.base import Backend
from ..runners.executor import Executor
from ..runners.watchdog import Watchdog
from ..scheduling.batcher import RunBatch, WakeAt
from ..scheduling.scheduler import InstanceScheduler
from ..scheduling.task import Task
from ..spec import ControlChannel
from . import ordering
from .tracer import Tracer

log = logging.getLogger(__name__)

#: Work that is held while a batch this long runs would be better off with another instance.
_SLOW_BATCH_S = 0.005
#: How often deadlines are looked at while something waits.
SWEEP_S = 0.02
#: How long to give a coordinator to replace steps that were too late, before running without.
_REFILL_S = 0.003
_MAX_HELD_REFUSALS = 64
_LONGEST_SLEEP_S = 5.0
#: How long it stays on for tensors that are still to be read. Their readers may be draining too.
_READERS_S = 5.0


class InstanceLoop:
    def __init__(
        self, name: str, backend: Backend[Any, Any], broker: RedisClient, control: ControlChannel
    ) -> None:
        spec = backend.spec
        self._config = config = spec.config
        self._now, self._control, self._waker = broker.now, control, Waker()
        consumer = QueueSession(broker, config, give_up=lambda: control.ended)
        self._notices = Notices(broker, consumer.keys, self._waker.wake)
        #: What one batch costs in credit.
        self._batch_rows = config.batching.max_rows if config.batching.merges else 1
        self._memory = backend.device.open_memory(takes_gpu_inputs=backend.takes_gpu_inputs)
        offer = Offer(config.name, spec.version, spec.is_default, self._batch_rows, 0)
        self._links = Links(name, offer, self._memory)
        self._desk = desk = InstanceScheduler(name, spec, consumer, self._links, self._notices)
        self._open_feed = functools.partial(
            Prefetcher, consumer, name, wanted=self._wanted, accept=desk.accept_deliveries
        )
        self._feed = self._open_feed(desk.lines)
        self._backend, self._consumer = backend, consumer
        self._watchdog = Watchdog(config.execution_timeout_s)
        self._executor = Executor(backend, desk.statistics, self._watchdog)
        self._tracer = Tracer(broker, name)
        self._refill_due_s = 0.0
        self._draining = False
        #: What it held when its intake closed, until it has reported that all is answered.
        self._owed: set[tuple[str, bytes]] | None = None
        #: The model is being unloaded: drain once the queues are empty.
        self._finishing = False
        #: A batch's duration, as a maximum that decays. Slow until shown otherwise.
        self._batch_s = 2 * _SLOW_BATCH_S

    def run(self) -> None:
        """Until told to drain, and all that was taken is answered."""
        desk, wake_s = self._desk, 0.0
        while not self._draining or self._has_work():
            self._links.set_credit(0 if self._draining else self._credit_rows())
            self._receive(wake_s)
            wake_s = self._advance()
            self._send_answers()
            self._memory.tidy()
            if self._owed is not None or self._finishing:
                wake_s = min(wake_s, self._wind_down())
            now_s = self._now()
            if now_s >= desk.statistics.due_s:
                desk.statistics.flush()
            wake_s = min(wake_s, desk.statistics.due_s, desk.expire_sequences(now_s))
            if desk.answers.orderer:
                wake_s = min(wake_s, now_s + ordering.RECHECK_S)
            elif desk.needs_sweep and desk.batcher:
                wake_s = min(wake_s, now_s + SWEEP_S)
        desk.statistics.flush()
        self._feed.close()
        self._await_readers()
        self._links.close()
        totals = desk.statistics.totals
        batches = sum(count for name, count in totals.items() if name.startswith("batches:"))
        failures = sum(count for name, count in totals.items() if name.startswith("failures:"))
        log.info("ran %d requests in %d batches", totals["successes"] + failures, batches)

    def _await_readers(self) -> None:
        """Tensors on a GPU go with this process, and their requests would have to run again."""
        self._links.set_credit(0)
        due_s = self._now() + _READERS_S
        while self._links.lends_gpu_memory() and self._now() < due_s:
            wait_readable([*self._links.sockets.values()], SWEEP_S)
            for coordinator in self._links.sockets:
                for _ in self._links.receive(coordinator):
                    pass  # Any steps go elsewhere after the goodbye.

    def _wind_down(self) -> float:
        """Returns when to look again."""
        if self._owed is not None and self._owed.isdisjoint(self._consumer.held):
            self._owed = None
            self._control.send("closed", self._backend.calls_models)
        if self._finishing and not self._has_work():
            broker, name = self._consumer.broker, self._config.name
            if not self._consumer.insist(lambda: read_backlog(broker, name)).waiting:
                self._drain()
        return self._now() + SWEEP_S

    def _close_intake(self) -> None:
        """Leave new requests to others, but go on serving work that has begun: ensembles' steps,
        and other models' calls, which come by the retry queue.
        """
        if self._backend.spec.is_default and not self._config.stateful:
            self._feed.withdraw()
            self._feed.close()
            self._feed = self._open_feed([RankedQueue(self._consumer.keys.retry, 0)])
        self._owed = set(self._consumer.held)

    def _drain(self) -> None:
        self._draining, self._finishing = True, False
        self._feed.withdraw()

    def _has_work(self) -> bool:
        return bool(self._desk.batcher or self._desk.sequences or self._desk.answers.orderer)

    def _wanted(self, line: RankedQueue) -> int:
        return self._desk.wanted(line, self._draining)

    def _credit_rows(self) -> int:
        """A second batch in hand hides the round trip, and lets it fill while the first runs."""
        if self._config.stateful:
            return 0  # Its steps come through Redis, which keeps each sequence's order.
        if self._config.batching.merges:
            return 2 * self._batch_rows
        return 1 if self._batch_s > _SLOW_BATCH_S or self._config.max_attempts == 1 else 8

    def _receive(self, wake_s: float) -> None:
        """Sleep until there is news, or until `wake_s` at the latest, and take the news in."""
        timeout_s = min(wake_s - self._now(), _LONGEST_SLEEP_S)
        if timeout_s > 0:
            timeout_s = min(timeout_s, self._feed.listen())
        control, waker, redis = self._control.fileno(), self._waker.fileno(), self._feed.socket()
        sources: list[Pollable] = [control, waker, *self._links.sockets.values()]
        ready = wait_readable(sources if redis is None else [*sources, redis], max(0, timeout_s))
        if redis in ready:
            self._feed.collect()
        for coordinator, socket in self._links.sockets.items():
            if socket in ready:
                self._read_link(coordinator)
        if waker in ready:
            self._waker.clear()
        while self._notices.news:
            self._note(*self._notices.news.popleft())
        if control in ready:
            self._obey()

    def _read_link(self, coordinator: str) -> None:
        for session, message in self._links.receive(coordinator):
            if isinstance(message, Steps):
                self._desk.accept_steps(session, message.steps)
            elif isinstance(message, Acks):
                for step_id, count in message.counts:
                    self._note(StepOrigin(session, step_id), count)
            else:
                self._note(session, None)

    def _note(self, subject: Hashable, count: int | None) -> None:
        """Something has been cancelled, or with a count, a stream's reader has got that far."""
        self._desk.needs_sweep |= count is None

    def _obey(self) -> None:
        while message := self._control.receive():
            kind, body = message
            if kind == "coordinators":
                self._links.follow(body)
                self._note(kind, None)
            elif kind == "finish":
                self._finishing = True
            elif kind == "drain":
                self._drain()
            else:
                self._close_intake()
        self._draining |= self._control.ended

    def _fill(self) -> None:
        """Do not run a part of a batch, or a lesser one, while better is waiting in Redis."""
        desk = self._desk
        while True:
            if desk.needs_sweep and desk.sweep(self._now()):
                self._refill_due_s = self._now() + _REFILL_S
            if not (desk.batcher and self._feed.top_up()):
                return
            if desk.answers.count >= _MAX_HELD_REFUSALS:
                self._send_answers()

    def _advance(self) -> float:
        """Run a batch if one is due. Returns when to look again."""
        self._fill()
        if self._now() < self._refill_due_s and not self._desk.batcher.is_full():
            return self._refill_due_s
        match self._desk.batcher.poll(self._now(), hurry=self._draining or self._owed is not None):
            case RunBatch(tasks):
                self._run_batch(tasks)
                self._feed.behind = True
                # After a slow batch, look for an order to drain before taking more.
                return 0.0 if self._desk.batcher or self._batch_s > _SLOW_BATCH_S else math.inf
            case WakeAt(time_s):
                return time_s
        return math.inf

    def _run_batch(self, tasks: list[Task]) -> None:
        tasks, started_s = self._begin(tasks)
        if tasks:
            results = self._executor.run(tasks, started_s)
            self._tracer.ran(tasks, results, started_s)
            self._end(tasks, results, started_s)

    def _begin(self, tasks: list[Task]) -> tuple[list[Task], float]:
        """Returns those that are to run, and when the batch started."""
        desk = self._desk
        # A read left open could take the very call that this batch is waiting for.
        if self._batch_s > _SLOW_BATCH_S or self._backend.calls_models:
            self._feed.withdraw()
            desk.statistics.flush()
        started_s = self._now()
        tasks = desk.startable(tasks)
        self._tracer.begin(tasks)
        self._send_answers()  # Refusals need not wait for the model.
        return tasks, started_s

    def _end(self, tasks: list[Task], results: list[Result], started_s: float) -> None:
        desk = self._desk
        desk.settle_batch(tasks, results)
        self._send_answers()
        ended_s = self._now()
        duration_s = ended_s - started_s
        self._batch_s = max(duration_s, self._batch_s * 0.9)
        desk.shedder.ran(duration_s)
        if (deadline_s := tasks[0].deadline_s) is not None and ended_s > deadline_s:
            desk.shedder.missed(ended_s)
        if self._config.batching.adaptive:
            self._feed.behind = True
            self._receive(0.0)
            self._feed.top_up()
            desk.batcher.ran(sum(task.rows for task in tasks), duration_s, ended_s)

    def _send_answers(self) -> None:
        self._desk.answers.send()
