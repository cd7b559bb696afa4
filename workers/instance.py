"""An instance's loop: take requests from Redis and steps from coordinators, batch, run, answer."""

import logging
import math
from collections import defaultdict
from typing import Any

from ..broker.connection import Broker
from ..broker.consumer import Answer, Consumer, Delivery
from ..broker.reader import Entry
from ..broker.registry import registered_versions
from ..core.errors import BatchlineError, DeadlineExceeded, NotFound
from ..core.messages import Request, Result, failure
from ..core.normalize import Normalizer
from ..core.outputs import empty_outputs
from ..transport.links import Links
from ..transport.messages import Offer, Results
from ..transport.sockets import Pollable, wait_readable
from .backends.base import Backend
from .batcher import Batcher, RunBatch, WakeAt
from .execution import Executor
from .spec import Control
from .task import StepOrigin, Task

log = logging.getLogger(__name__)

#: Work that is held while a batch this long runs would be better off with another instance.
_SLOW_BATCH_S = 0.005
_STATISTICS_DELAY_S = 0.5
_LONGEST_SLEEP_S = 5.0


class Instance:
    def __init__(
        self, name: str, backend: Backend[Any, Any], broker: Broker, control: Control
    ) -> None:
        self._spec = spec = backend.spec
        self._config = config = spec.config
        self._broker, self._control = broker, control
        self._normalize = Normalizer(config)
        self._batcher: Batcher[Task] = Batcher(config.batching)
        self._executor = Executor(backend)

        keys = broker.model_keys(config.name)
        queues = [keys.pinned(spec.version)]
        if spec.is_default:
            queues = [keys.retry, *queues, keys.intake]
        self._consumer = Consumer(broker, config, queues, name, give_up=self._is_orphan)
        self._reader = self._consumer.reader
        self._batch_rows = config.batching.max_rows if config.batching else 1
        self._links = Links(
            name, Offer(config.name, spec.version, spec.is_default, self._batch_rows, 0)
        )

        self._answers: list[Answer] = []
        self._step_results: defaultdict[str, list[tuple[int, Result]]] = defaultdict(list)
        self._draining = False
        #: Whether the queues may hold more than the last read brought.
        self._behind = True
        #: A batch's duration, as a maximum that decays. Slow until shown otherwise.
        self._batch_s = 2 * _SLOW_BATCH_S
        self._statistics_due_s = math.inf
        self._requests_run = self._batches_run = 0

    def run(self) -> None:
        """Until told to drain, and all that was taken is answered."""
        wake_s = 0.0
        while not self._draining or self._batcher:
            self._links.set_credit(self._credit_rows())
            self._receive(wake_s)
            self._top_up()
            match self._batcher.poll(self._broker.now(), hurry=self._draining):
                case RunBatch(tasks):
                    self._run_batch(tasks)
                    # After a slow batch, look for an order to drain before taking more.
                    wake_s = 0.0 if self._batcher or self._batch_s > _SLOW_BATCH_S else math.inf
                case WakeAt(time_s):
                    wake_s = time_s
                case None:
                    wake_s = math.inf
            self._send_answers()
            if self._broker.now() >= self._statistics_due_s:
                self._send_statistics()
        self._send_statistics()
        self._reader.close()
        self._links.close()
        log.info("ran %d requests in %d batches", self._requests_run, self._batches_run)

    def _credit_rows(self) -> int:
        """A second batch in hand hides the round trip, and lets it fill while the first runs."""
        if self._draining:
            return 0
        if self._config.batching:
            return 2 * self._batch_rows
        return 1 if self._batch_s > _SLOW_BATCH_S else 8

    def _receive(self, wake_s: float) -> None:
        """Sleep until there is news, or until `wake_s` at the latest, and take the news in."""
        reader = self._reader
        timeout_s = min(min(wake_s, self._statistics_due_s) - self._broker.now(), _LONGEST_SLEEP_S)
        wanted = 0 if self._draining else self._batcher.wanted()
        if wanted and timeout_s > 0:
            if recovered := reader.listen(wanted):
                self._accept_entries(recovered)
                return
            timeout_s = min(timeout_s, reader.patience_s())

        control, redis_socket = self._control.fileno(), reader.listening and reader.fileno()
        sources: list[Pollable] = [control, *self._links.sockets.values()]
        ready = wait_readable(
            [*sources, redis_socket] if redis_socket else sources, max(0, timeout_s)
        )
        if redis_socket and redis_socket in ready:
            entries = reader.collect()
            self._behind = len(entries) >= reader.asked
            self._accept_entries(entries)
        for coordinator, socket in self._links.sockets.items():
            if socket in ready:
                self._accept_steps(coordinator)
        if control in ready:
            self._obey()

    def _top_up(self) -> None:
        """Do not run a part of a batch while the rest of it is waiting in Redis."""
        while self._behind and self._batcher and not self._draining and not self._reader.listening:
            if not (wanted := self._batcher.wanted()):
                return
            entries = self._reader.take(wanted)
            self._behind = len(entries) >= wanted
            self._accept_entries(entries)
            self._send_answers()

    def _obey(self) -> None:
        while message := self._control.receive():
            kind, body = message
            if kind == "coordinators":
                self._links.follow(body)
            elif kind == "drain":
                self._draining = True
                self._accept_entries(self._reader.withdraw())
        self._draining |= self._control.ended

    def _is_orphan(self) -> bool:
        return self._control.ended

    def _accept_entries(self, entries: list[Entry]) -> None:
        now_s = self._broker.now()
        for delivery in self._consumer.open(entries):
            request = delivery.request
            if request.version is None or request.version == self._spec.version:
                arrived_s = min(now_s, delivery.enqueued_s)
                self._accept(delivery, request, arrived_s, delivery.deadline_s, delivery.retried)
            else:
                self._forward(delivery, request.version)

    def _accept_steps(self, coordinator: str) -> None:
        now_s = self._broker.now()
        for step_id, attempt, ready_s, deadline_s, request in self._links.receive(coordinator):
            origin = StepOrigin(coordinator, step_id)
            self._accept(origin, request, min(now_s, ready_s), deadline_s, attempt > 1)

    def _accept(
        self,
        origin: Delivery | StepOrigin,
        request: Request,
        arrived_s: float,
        deadline_s: float | None,
        alone: bool,
    ) -> None:
        try:
            fit = self._normalize(request)
        except BatchlineError as error:
            self._answer(origin, failure(error))
            return
        if fit.rows == 0:
            outputs = empty_outputs(self._config, fit.outputs)
            self._answer(origin, Result(outputs, version=self._spec.version))
            return
        self._batcher.add(
            Task(
                origin,
                request,
                fit.inputs,
                fit.outputs,
                fit.rows,
                fit.batch_key,
                arrived_s,
                deadline_s,
                alone,
                type(origin) is Delivery,
            )
        )

    def _forward(self, delivery: Delivery, version: int) -> None:
        """Another worker may have a version that this one's repository lacks."""
        config = self._config
        try:
            if version not in config.versions and version not in self._broker.insist(
                lambda: registered_versions(self._broker, config.name), self._is_orphan
            ):
                config.resolve_version(version)
        except NotFound as error:
            self._answer(delivery, failure(error))
        else:
            self._consumer.forward(delivery, self._consumer.keys.pinned(version))

    def _run_batch(self, tasks: list[Task]) -> None:
        if self._batch_s > _SLOW_BATCH_S:
            self._accept_entries(self._reader.withdraw())
        started_s = self._broker.now()
        if tasks := self._startable(tasks, started_s):
            self._send_answers()  # Refusals need not wait for the model.
            for task, result in zip(tasks, self._executor.run(tasks, started_s), strict=True):
                self._answer(task.origin, result)
            ended_s = self._broker.now()
            self._batch_s = max(ended_s - started_s, self._batch_s * 0.9)
            self._statistics_due_s = min(self._statistics_due_s, ended_s + _STATISTICS_DELAY_S)
            self._requests_run += len(tasks)
        self._behind = True

    def _startable(self, tasks: list[Task], now_s: float) -> list[Task]:
        """The tasks that are still wanted. The others are settled here."""
        timely = []
        for task in tasks:
            if task.deadline_s is None or now_s < task.deadline_s:
                timely.append(task)
            else:
                late = DeadlineExceeded(f"{self._config}: the deadline passed before it could run")
                self._answer(task.origin, failure(late))
        # A request may have died through a neighbour's fault, so it always gets one run alone.
        max_retries = max(self._config.max_attempts - 1, int(self._config.batching is not None))
        deliveries = [task.origin for task in timely if isinstance(task.origin, Delivery)]
        if stopped := self._consumer.start(deliveries, max_retries):
            return [task for task in timely if task.origin not in stopped]
        return timely

    def _answer(self, origin: Delivery | StepOrigin, result: Result) -> None:
        if isinstance(origin, Delivery):
            self._answers.append((origin, result))
        else:
            self._step_results[origin.coordinator].append((origin.step_id, result))

    def _send_answers(self) -> None:
        while self._step_results:
            coordinator, results = self._step_results.popitem()
            self._links.send(coordinator, Results(results))
        if self._answers:
            answers, self._answers = self._answers, []
            self._consumer.commit(answers)

    def _send_statistics(self) -> None:
        if sizes := self._executor.batch_sizes:
            self._batches_run += sizes.total()
            self._consumer.count(
                {f"v{self._spec.version}:batches:{r}": n for r, n in sizes.items()}
            )
            sizes.clear()
        self._statistics_due_s = math.inf
