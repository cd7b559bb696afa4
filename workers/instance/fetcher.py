"""Fetches tasks' inputs from the payload store, while the instance gets on with other work."""

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ...broker.connection.client import RedisClient
from ...broker.fleet.payload_stores import StoreRoster
from ...broker.queue.delivery import RankedQueue
from ...core.errors import BatchlineError
from ...core.stored import has_references, references
from ...core.tensor import Tensor, with_data
from ...storage.transfers import Transfers
from ..scheduling.task import Task

#: Once the oldest fetch has taken this long, the store counts as stalled.
_STALL_S = 0.25


class _Fetch(NamedTuple):
    task: Task
    inputs: "Future[dict[str, Tensor]]"
    unwanted: threading.Event
    started_s: float


class Fetcher:
    """Owns the tasks whose inputs are being fetched. `wake` is called whenever a fetch ends.

    Tasks that arrived together are released together, so that they can still share a batch.
    """

    def __init__(self, broker: RedisClient, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._transfers = Transfers()
        self._stores = StoreRoster(broker)
        #: The fetches of each call to `hold`, oldest first. No group is empty.
        self.groups: list[list[_Fetch]] = []
        #: Tasks have been released since the owner last cleared this, so more are likely to come.
        self.has_released = False

    def room_taken(self, queue: RankedQueue) -> int:
        """How many fewer requests to read from this queue, because of the tasks that wait here.

        While the store is stalled, they do not count against queues whose requests need no store.
        """
        is_stalled = time.monotonic() - self.groups[0][0].started_s > _STALL_S
        if is_stalled and not queue.is_stored:
            return 0
        tasks = (each.task for group in self.groups for each in group)
        return sum(task.pulled and task.rank <= queue.rank for task in tasks)

    def hold(self, tasks: list[Task]) -> list[Task]:
        """Start fetching for the tasks that have inputs in a store, and return the others."""
        ready, group = [], []
        for task in tasks:
            if not has_references(task.request.inputs):
                ready.append(task)
                continue
            unwanted = threading.Event()
            inputs = self._transfers.start(functools.partial(self._fetch, task, unwanted))
            inputs.add_done_callback(lambda _: self._wake())
            group.append(_Fetch(task, inputs, unwanted, time.monotonic()))
        if group:
            self.groups.append(group)
        return ready

    def release(self) -> tuple[list[Task], list[tuple[Task, BatchlineError]]]:
        """Returns the tasks that have their inputs now, and those that must fail, with errors."""
        ready: list[Task] = []
        ended: list[tuple[Task, BatchlineError]] = []
        groups, self.groups = self.groups, []
        for group in groups:
            waiting = []
            for each in group:
                if error := _reason_to_end(each):
                    each.unwanted.set()
                    each.inputs.cancel()
                    ended.append((each.task, error))
                else:
                    waiting.append(each)
            if all(each.inputs.done() and not each.inputs.exception() for each in waiting):
                ready += [_with_fetched_inputs(each.task, each.inputs.result()) for each in waiting]
            else:
                self.groups.append(waiting)
        self.has_released |= bool(ready)
        return ready, ended

    def _fetch(self, task: Task, unwanted: threading.Event) -> dict[str, Tensor]:
        """Runs on one of the threads of `Transfers`."""
        attempt = functools.partial(self._stores.fetch, task.request.inputs, unwanted.is_set)
        return self._transfers.retry(attempt, unwanted.is_set)


def _reason_to_end(fetch: _Fetch) -> BatchlineError | None:
    """The fetch's error if it has failed, or else its task's cancellation or missed deadline."""
    task = fetch.task
    error = fetch.inputs.exception() if fetch.inputs.done() else None
    if error is None:
        return task.check_stop(task)
    if not isinstance(error, BatchlineError):
        raise error
    return error.within(str(task.config))


def _with_fetched_inputs(task: Task, fetched: dict[str, Tensor]) -> Task:
    """Put the fetched data in place of the references, in both the task and its request.

    The task takes only the data, since its inputs may have been reshaped, or added to.
    """
    task.inputs = task.inputs | {
        name: with_data(task.inputs[name], fetched[name].data)
        for name, _ in references(task.inputs)
    }
    task.request.inputs = fetched
    return task
