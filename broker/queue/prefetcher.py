"""Decides when a consumer reads, from which queues, and how much."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from ...core.cohorts import BUSY_S
from ...core.config import ModelConfig
from ..connection.client import RedisClient
from .delivery import RankedQueue
from .reader import Entry, QueueReader
from .routing import takes_turns

_BLOCK_S = 5.0


class Prefetcher:
    """Keeps one read open for as much as its consumer has room for.

    `wanted` says how many more requests the consumer can use from a queue, counting those of
    better ranks that it has. `take_in` is given the entries.

    While `tenants_wait` is set, a script chooses the entries, so that tenants take turns. It is
    cleared once none of their requests is left, and reads are then plain again.
    """

    def __init__(
        self,
        broker: RedisClient,
        consumer: str,
        config: ModelConfig,
        queues: Sequence[RankedQueue],
        wanted: Callable[[RankedQueue], int],
        take_in: Callable[[list[Entry]], bool],
        tenants_wait: threading.Event,
    ) -> None:
        self._broker, self._consumer = broker, consumer
        self._wanted, self._take_in = wanted, take_in
        self._tenants_wait = tenants_wait
        self._open(config, queues)

    def switch_to(self, config: ModelConfig, queues: Sequence[RankedQueue]) -> None:
        self.withdraw()
        self.close()
        self._open(config, queues)

    def _open(self, config: ModelConfig, queues: Sequence[RankedQueue]) -> None:
        self._queues, self._keys = queues, [queue.key for queue in queues]
        weights = config.tenants.weights()
        self._reader = QueueReader(self._broker, self._keys, self._consumer, weights)
        self._takes_turns = takes_turns(config)
        self._tenants_wait.set()  # They may have come while nobody was there to be told.
        self._has_ranks = len({queue.rank for queue in queues}) > 1
        #: Whether the queues differ in how much may be taken from them.
        self._is_uneven = self._has_ranks or len({queue.kind for queue in queues}) > 1
        #: As much is wanted from any queue as from the one here that differs only by its key.
        self._one_of_each_kind = list({queue._replace(key=""): queue for queue in queues}.values())
        self._asked: dict[str, int] = {}
        #: The queues that are known to hold no more than the last read brought.
        self._emptied: Collection[str] = ()

    def socket(self) -> int | None:
        """What to wait on before `collect`, if a read is under way."""
        return self._reader.read_socket

    def listen(self, depth: int = 1) -> float:
        """Ask for what there is room for. Returns how long the caller may sleep.

        A `depth` multiplies that room. Such a read ends soon, so that an idle consumer has none.
        """
        is_listening = self._reader.read_socket is not None
        asks_all = is_listening and len(self._asked) == len(self._keys)
        # A blocking read knows no ranks and no tenants, so a script takes what is waiting already.
        if self._has_ranks or (not is_listening and self._has_tenants()):
            if self.top_up():
                return 0.0
        elif asks_all and (patience_s := self._reader.due_s - time.monotonic()) > 0:
            return patience_s
        if not (allowances := self._allowances()):
            return math.inf
        # If there is room now for a queue that the open read leaves out, that read must end.
        if is_listening and not allowances.keys() <= self._asked.keys() and self._end_read():
            return 0.0
        if self._reader.read_socket is None:
            self._asked = allowances
        count, block_s = depth * min(allowances.values()), BUSY_S if depth > 1 else _BLOCK_S
        if self._take_in(self._reader.listen(list(allowances), count, block_s)):
            return 0.0
        return self._reader.patience_s()

    def collect(self) -> None:
        entries = self._reader.collect()
        self._emptied = self._keys if len(entries) < min(self._asked.values()) else ()
        self._take_in(entries)

    def expect_more(self) -> None:
        """Requests may have been queued since the last read, so the next `top_up` should look."""
        self._emptied = ()

    def top_up(self) -> bool:
        """Take what is wanted and is there now, best ranks first. True if there was anything."""
        if self._reader.read_socket is not None:
            return False
        if self._has_tenants():
            return self._take_turns({queue: self._wanted(queue) for queue in self._queues})
        if len(self._emptied) == len(self._keys):
            return False
        if not (allowances := self._allowances()).keys() - self._emptied:
            return False
        least = min(allowances.values())
        if self._is_uneven:
            entries = self._reader.take_in_order(allowances)
            self._emptied = _short_of_allowance(allowances, entries)
        else:
            entries, self._emptied = self._reader.take(list(allowances), least), ()
        if len(entries) < least:
            self._emptied = self._keys
        return self._take_in(entries)

    def holds_tenants_back(self) -> bool:
        """Whether tenants' requests may be waiting in a queue from which nothing is wanted."""
        return self._has_tenants() and self._wanted(self._queues[-1]) <= 0

    def take_for_others(self, tenants: Collection[str], count: int) -> None:
        """Beyond what is wanted, take a request each of up to `count` tenants other than these."""
        self.withdraw()
        if self._reader.read_socket is None:
            self._take_turns(dict.fromkeys(self._queues, count), tenants)

    def withdraw(self) -> bool:
        """End the open read. True if Redis had delivered something already."""
        self._emptied = ()
        return self._take_in(self._reader.withdraw())

    def close(self) -> None:
        self._reader.close()

    def _end_read(self) -> bool:
        """True if it brought anything, or if tenants' requests were taken in its place."""
        return self.withdraw() or (self._has_tenants() and self.top_up())

    def _has_tenants(self) -> bool:
        return self._tenants_wait.is_set() and self._takes_turns

    def _take_turns(
        self, wanted: dict[RankedQueue, int], passed_over: Collection[str] | None = None
    ) -> bool:
        if not (allowances := {queue: count for queue, count in wanted.items() if count > 0}):
            return False
        self._tenants_wait.clear()  # First, since a notice may come while the script runs.
        entries, may_wait = self._reader.take_turns(allowances, passed_over)
        if may_wait:
            self._tenants_wait.set()
        self._emptied = () if entries or passed_over is not None else self._keys
        return self._take_in(entries)

    def _allowances(self) -> dict[str, int]:
        if not self._is_uneven:
            counts = list(map(self._wanted, self._one_of_each_kind))
            if (least := min(counts)) > 0:
                return dict.fromkeys(self._keys, least)
            if max(counts) <= 0:
                return {}
        return {queue.key: count for queue in self._queues if (count := self._wanted(queue)) > 0}


def _short_of_allowance(allowances: Mapping[str, int], entries: list[Entry]) -> list[str]:
    """The queues that gave fewer entries, with those before them, than they were allowed to."""
    counts, taken, found = Counter(queue for queue, _, _ in entries), 0, []
    for queue, allowance in allowances.items():
        taken += counts[queue]
        if taken < allowance:
            found.append(queue)
    return found
