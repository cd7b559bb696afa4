"""An instance's loop: receive requests and steps, ask the scheduler, run a batch, send answers.

Start at `InstanceLoop._turn`. The loop connects these parts:

    QueueSession       reads requests from the model's queues in Redis, and commits their responses
    Links              carry ensembles' steps from coordinators, and their results back
    Notices            brings cancellations, and the progress of streams' readers, from Redis
    ControlChannel     brings the supervisor's orders; `Shutdown` carries out those to stop
    Fetcher            holds a task back while its inputs are read from a payload store
    InstanceScheduler  checks requests, forms batches, and turns results into outcomes
      Capacity           says how many more requests to read, and how much credit to grant
    Runner             runs a batch on the model
    Outbox             sends outcomes to Redis or to coordinators, and has the response cache
    OutputLoans        keeps large outputs in shared memory until their callers have read them
    Tracer             records a span for each traced request
"""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...broker.connection.client import RedisClient
from ...broker.queue.delivery import QueueDelivery, RankedQueue
from ...broker.queue.notices import Notices
from ...broker.queue.routing import queues_to_read
from ...broker.queue.session import QueueSession
from ...broker.telemetry.statistics import Statistics
from ...core.errors import BatchlineError
from ...core.messages import Result, failure
from ...processes.signals import Waker
from ...transport.links import Links
from ...transport.loans import OutputLoans
from ...transport.messages import Acks, Offer, Steps
from ...transport.sockets import Poller
from ...transport.steps import StepOrigin
from ..backends.base import Backend
from ..runners.base import Progress, Runner
from ..scheduling.batcher import RunBatch, WakeAt
from ..scheduling.pace import SLOW_BATCH_S
from ..scheduling.scheduler import SWEEP_S, InstanceScheduler
from ..scheduling.task import Task
from ..spec import ControlChannel
from .fetcher import Fetcher
from .initial_state import read_initial_state
from .ordering import RECHECK_S
from .outbox import Outbox
from .shutdown import Shutdown
from .tracer import Tracer

log = logging.getLogger(__name__)

#: While a batch is being filled, refusals and cache hits are sent once this many have gathered.
_MAX_HELD_ANSWERS = 64
_LONGEST_SLEEP_S = 5.0
#: How long a drained instance waits for other processes to read tensors from its memory. There has
#: to be a limit, since those processes may be stopping too.
_AWAIT_READERS_S = 5.0
#: How soon to try again to open a link for which there was no file.
_RELINK_S = 1.0


class InstanceLoop:
    """Owns an instance's sockets. It carries events to the scheduler, the scheduler's batches to
    the runner, and outcomes to the outbox. Other threads wake it through `waker`.
    """

    def __init__(
        self,
        name: str,
        backend: Backend[Any, Any],
        runner: Runner,
        broker: RedisClient,
        control: ControlChannel,
        statistics: Statistics,
        waker: Waker,
    ) -> None:
        spec, config = backend.spec, backend.config
        self._config = config
        self._backend = backend
        self._runner = runner
        self._control = control
        self._statistics = statistics
        self._waker = waker
        #: Redis's clock, which deadlines are on.
        self._now = broker.now

        self._memory = backend.device.open_memory(takes_gpu_inputs=backend.takes_gpu_inputs)
        queue = QueueSession(broker, name, config, lambda: control.ended, self._memory.borrow)
        self._queue = queue
        self._notices = notices = Notices(broker, queue.keys, waker.wake, queue.tenants_wait)
        initial_state = read_initial_state(config, spec.model_directory)
        self._scheduler = scheduler = InstanceScheduler(
            config, spec.version, initial_state, notices.cancelled, self._check_stop, runner.places
        )
        self._capacity = scheduler.capacity

        offer = Offer(
            config.name,
            spec.version,
            spec.is_default,
            batch_rows=self._capacity.batch_rows,
            credit_rows=0,  # `_receive` sets it at each turn.
            takes_cohorts=config.takes_cohorts,
        )
        self._links = Links(name, offer, self._memory)
        self._coordinators: Mapping[str, Mapping[str, str]] = {}
        self._relink_due_s = math.inf
        self._control_fd, self._waker_fd = control.fileno(), waker.fileno()
        self._poller = self._new_poller()

        self._loans = OutputLoans(self._memory)
        self._outbox = Outbox(spec, queue, self._links, self._loans, statistics, waker.wake)
        self._fetcher = Fetcher(broker, waker.wake)
        self._tracer = Tracer(broker, name)
        self._shutdown = Shutdown(backend, control, queue, scheduler)
        queue.subscribe(queues_to_read(queue.keys, config, name, spec.version), self._wanted)

    def run(self) -> None:
        """Serve until the instance has been told to drain, and has answered all that it holds."""
        wake_s = 0.0
        while not self._capacity.draining or self._has_work():
            wake_s = self._turn(wake_s)
        self._statistics.flush()
        self._queue.prefetcher.close()
        self._leave()
        log.info("ran %d requests in %d batches", *self._statistics.requests_and_batches())

    def _turn(self, wake_s: float) -> float:
        """Receive, decide, run, send. Returns when the next turn is due if nothing arrives."""
        self._receive(wake_s)
        if self._runner.is_busy():
            self._finish(self._runner.collect(self._now()))
        wake_s = self._run_due_batches()
        self._scheduler.series.end()
        self._send()
        return min(wake_s, self._tidy())

    # Receive

    def _receive(self, wake_s: float) -> None:
        """Sleep until there is news, or until `wake_s` at the latest, and take the news in."""
        queue = self._queue
        self._links.set_credit(self._capacity.credit_rows(), self._capacity.batch_rows)
        if (timeout_s := wake_s - self._now()) > 0:
            timeout_s = min(timeout_s, queue.listen(), _LONGEST_SLEEP_S)
        read_fd, commit_fd = queue.prefetcher.socket(), self._outbox.commit_socket()
        ready = self._poller.wait(timeout_s, read_fd, commit_fd)
        # With nothing else to do, wait for the commit's reply, so that a silent Redis is noticed.
        if commit_fd is not None and (commit_fd in ready or (timeout_s > 0 and not ready)):
            self._outbox.end_commit()
        if read_fd in ready:
            queue.prefetcher.collect()
        if queue.arrived:
            self._accept_deliveries()
        for coordinator, socket in self._links.sockets.items():
            if socket in ready:
                self._read_link(coordinator)
        if self._waker_fd in ready:
            self._waker.clear()
        while self._notices.news:
            token, responses_read = self._notices.news.popleft()
            if responses_read is None:
                self._note_cancellation()
            else:
                self._runner.acknowledge(token, responses_read)
        if self._control_fd in ready:
            self._read_control()
        if self._fetcher.groups:
            self._accept_fetched()

    def _receive_without_waiting(self) -> None:
        self._queue.prefetcher.expect_more()
        self._receive(0.0)
        self._queue.prefetcher.top_up()
        self._accept_deliveries()

    def _new_poller(self) -> Poller:
        return Poller([self._control_fd, self._waker_fd, *self._links.sockets.values()])

    def _accept_deliveries(self) -> None:
        if self._queue.arrived:
            self._enqueue(self._scheduler.accept_deliveries(self._queue.take(), self._now()))

    def _read_link(self, coordinator: str) -> None:
        for link, message in self._links.receive(coordinator):
            if isinstance(message, Steps):
                self._enqueue(self._scheduler.accept_steps(link, message.steps, self._now()))
            elif isinstance(message, Acks):
                for step_id, count in message.counts:
                    self._runner.acknowledge(StepOrigin(link, step_id), count)
            else:  # The link has started anew, and the steps that it brought were taken back.
                self._note_cancellation()

    def _read_control(self) -> None:
        while message := self._control.receive():
            kind, body = message
            if kind == "fleet":
                self._coordinators, self._capacity.is_one_of_several = body
                self._link()
                self._note_cancellation()  # If a coordinator has left, its steps are cancelled.
            else:
                self._shutdown.obey(kind, body)
        self._capacity.draining |= self._control.ended

    def _link(self) -> None:
        """Connect to the coordinators. If open files are lacking, `_tidy` will try again."""
        is_linked = self._links.follow(self._coordinators)
        self._relink_due_s = math.inf if is_linked else self._now() + _RELINK_S
        self._poller = self._new_poller()

    def _enqueue(self, tasks: list[Task]) -> None:
        """Requests and steps alike go on to the batcher, unless the response cache has answers.
        Those whose inputs are in a payload store go by way of the fetcher.
        """
        self._scheduler.enqueue(self._outbox.answer_from_cache(self._fetcher.hold(tasks)))

    def _accept_fetched(self) -> None:
        ready, ended = self._fetcher.release()
        for task, error in ended:
            self._scheduler.fail(task, error, self._now())
        if ready:
            # Sweeps cover only the batcher, so none has seen these tasks' deadlines yet.
            self._scheduler.needs_sweep = True
            self._enqueue(ready)

    def _take_next_batch_early(self) -> None:
        """Take the next batch now, so that its stored inputs are fetched while this one runs."""
        self._fetcher.has_released = False
        for coordinator in self._links.sockets:
            self._read_link(coordinator)
        self._queue.prefetcher.expect_more()
        self._queue.prefetcher.top_up()
        self._accept_deliveries()

    def _note_cancellation(self) -> None:
        self._scheduler.needs_sweep = True
        self._runner.note_cancellation()

    # Decide

    def _decide(self) -> RunBatch[Task] | WakeAt | None:
        """The batch that is due, or when one will be.

        It first fails the requests that are late or cancelled, and refills the batcher from Redis.
        Otherwise a small or low-priority batch could run while a better one waits in the queue.
        """
        scheduler = self._scheduler
        while True:
            if scheduler.needs_sweep:
                scheduler.sweep(self._now())
            if not scheduler.batcher:
                return None
            if actions := scheduler.take_actions():
                self._outbox.add(actions)
            if len(self._outbox.outcomes) >= _MAX_HELD_ANSWERS:
                self._send()
                if not actions:  # They were cache hits, which could keep this loop going for ever.
                    break
            if scheduler.series.is_under_way or not self._queue.prefetcher.top_up():
                break
            self._accept_deliveries()
        can_start = self._runner.can_start(is_full=scheduler.batcher.is_full())
        return scheduler.schedule(self._now()) if can_start else None

    def _wanted(self, queue: RankedQueue) -> int:
        """Tells the prefetcher how many more requests to read from this queue."""
        scheduler, orderer = self._scheduler, self._outbox.orderer
        if orderer is not None and not orderer.has_room_for(queue, scheduler.batcher.batch_rows):
            return 0
        if self._outbox.writer.is_backed_up or not self._runner.wants_requests():
            return 0
        wanted = self._capacity.wanted(queue)
        return max(0, wanted - self._fetcher.room_taken(queue)) if self._fetcher.groups else wanted

    def _check_stop(self, task: Task) -> BatchlineError | None:
        return self._scheduler.reason_to_stop(task, self._now())

    # Run

    def _run_due_batches(self) -> float:
        """Run one batch, or one series. Returns when to decide again if nothing arrives."""
        scheduler = self._scheduler
        while type(due := self._decide()) is RunBatch:
            self._run(due.items)
            if not scheduler.series.is_under_way:
                # After a slow batch, look for an order to drain before taking more.
                return 0.0 if scheduler.pace.is_slow or scheduler.batcher else math.inf
        return due.time_s if type(due) is WakeAt else math.inf

    def _run(self, batch: list[Task]) -> None:
        if self._runner.is_busy():
            self._finish(self._runner.make_way_for(batch))
        if self._fetcher.has_released and not self._backend.calls_models:
            self._take_next_batch_early()
        # A read left open during the batch would take requests that other instances could start
        # sooner. It could even take a call that this batch makes to its own model, and waits for.
        if self._scheduler.pace.is_slow or self._backend.calls_models:
            self._queue.prefetcher.withdraw()
            self._accept_deliveries()
            if self._runner.blocks_loop:
                self._statistics.flush_before_blocking(self._scheduler.pace.batch_s)
        started_s = self._now()
        if stopped := self._record_start(batch):
            batch = self._scheduler.answer_stopped(batch, stopped, started_s)
        self._send()  # Refusals need not wait for the model, unless a series is under way.
        self._queue.prefetcher.expect_more()
        if batch:
            self._tracer.begin(batch, started_s)
            self._finish(self._runner.run(batch, started_s))

    def _record_start(self, batch: list[Task]) -> Mapping[Any, Result]:
        """Count attempts and mark jobs as running. Returns what must not run, with its answers."""
        config, first = self._config, batch[0]
        # A suspect step, one that an instance held when it died, runs alone. Its attempts are
        # counted here, since its coordinator cannot know which steps really started.
        if isinstance(first.origin, StepOrigin) and first.origin.suspect and not first.has_started:
            is_out_of_attempts = self._queue.count_attempt(first.origin.suspect) >= config.max_runs
            return {first.origin: failure(config.died_too_often())} if is_out_of_attempts else {}
        deliveries: list[QueueDelivery] = []
        for task in batch:
            if task.origin and not isinstance(task.origin, StepOrigin) and not task.has_started:
                deliveries += task.origin.deliveries
        return self._queue.start(deliveries, max_retries=config.max_runs - 1) if deliveries else {}

    def _finish(self, reports: Sequence[Progress]) -> None:
        """Send the results that the runner has reported, and measure each batch that has ended."""
        for progress in reports:
            self._backend.device.report(self._statistics)
            self._tracer.record(progress)  # First, so that whoever gets an answer finds its span.
            self._scheduler.finish(progress.tasks, progress.results, self._now())
            if progress.unstarted:
                self._scheduler.put_back(progress.unstarted)
            if progress.launched:
                self._outbox.announce(progress.launched)
            self._send(waits=not self._ask_for_next_batch(progress))
            if progress.started_s is not None:
                ended_s = self._now()
                # Adaptive batching needs to know how many requests arrived during the batch.
                if self._config.batching.adaptive:
                    self._receive_without_waiting()
                self._scheduler.measure(progress.tasks, ended_s - progress.started_s, ended_s)

    def _ask_for_next_batch(self, ended: Progress) -> bool:
        """Keeps a busy model from standing idle for two round trips to Redis: the next batch is
        read while this one's responses are encoded, and runs while they are committed.

        Returns False if the commit should come first.
        """
        if ended.started_s is None or not self._runner.blocks_loop:
            return False
        took_s = self._now() - ended.started_s
        if not self._scheduler.should_overlap(ended.tasks, took_s):
            return False
        if took_s > SLOW_BATCH_S:  # An order to drain may have come meanwhile.
            self._read_control()
        # While a read is open, `top_up` takes nothing. So a batch that is partly here would run
        # unfilled, and adaptive batching would count too few waiting requests.
        if not (self._scheduler.batcher or self._config.batching.adaptive):
            self._queue.prefetcher.listen(self._capacity.depth.batches)
        return True

    # Send

    def _send(self, *, waits: bool = True) -> None:
        """Pass the scheduler's outcomes to the outbox, and send them unless a series is under way.

        `waits` is whether to wait for Redis's reply to the commit.
        """
        if actions := self._scheduler.take_actions():
            self._outbox.add(actions)
        if self._scheduler.series.is_under_way:
            return
        outbox = self._outbox
        if outbox.outcomes or outbox.is_keeping_order or len(outbox.writer):
            over = outbox.send(waits=waits)
            # `note_sent` lets jobs' streams send more, so it waits while the store is behind.
            if over or not outbox.writer.is_backed_up:
                self._runner.note_sent(over)

    def _tidy(self) -> float:
        """Free memory, end idle sequences and write statistics. Returns when to do so again."""
        scheduler, statistics, now_s = self._scheduler, self._statistics, self._now()
        self._runner.set_contended(bool(scheduler.batcher))
        self._loans.collect()
        self._memory.tidy()
        if sequences := scheduler.sequences:
            for name in sequences.expired(now_s):
                # A commit under way may be the one that records this instance as the holder.
                self._outbox.end_commit()
                if self._queue.release_sequence(name):
                    sequences.drop(name)
                else:  # One of its requests is on the way.
                    sequences.start_idle_timer(name, now_s)
        wake_s = min(statistics.tend(now_s), scheduler.tend(now_s), self._runner.wake_s(now_s))
        if now_s >= self._relink_due_s:
            self._link()
        wake_s = min(wake_s, self._relink_due_s)
        if self._outbox.is_keeping_order:
            wake_s = min(wake_s, now_s + RECHECK_S)
        if self._fetcher.groups:
            wake_s = min(wake_s, now_s + SWEEP_S)
        if self._shutdown.is_waiting:
            self._shutdown.advance(is_idle=not self._has_work())
            wake_s = min(wake_s, now_s + SWEEP_S)
        return wake_s

    def _leave(self) -> None:
        """Close the links, and wait a while for other processes to read the outputs that are here.

        Later steps of ensembles read this process's GPU memory, and callers read its arena. If it
        exited first, their requests would have to run again.
        """
        self._links.set_credit(0, self._capacity.batch_rows)
        due_s = self._now() + _AWAIT_READERS_S
        while self._links.lends_gpu_memory() and self._now() < due_s:
            Poller(self._links.sockets.values()).wait(SWEEP_S)
            for coordinator in self._links.sockets:
                for _ in self._links.receive(coordinator):
                    pass  # The coordinator sends these steps elsewhere once the link closes.
        self._links.close()
        self._loans.await_readers(lambda: self._control.ended or self._now() >= due_s)

    def _has_work(self) -> bool:
        is_held = self._queue.arrived or self._scheduler.has_work or self._runner.is_busy()
        return bool(is_held or not self._outbox.is_empty or self._fetcher.groups)
