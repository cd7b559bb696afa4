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

#: How long an idle consumer's read blocks in Redis.
_BLOCK_S = 5.0


class Prefetcher:
    """Keeps one read open for as much as its consumer has room for.

    `wanted` says how many more requests the consumer can use from a queue, counting those of
    better ranks that it has. That number is the queue's allowance. `take_in` is given the entries.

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
        self._broker = broker
        self._consumer = consumer
        self._wanted = wanted
        self._take_in = take_in
        self._tenants_wait = tenants_wait
        self._open(config, queues)

    def switch_to(self, config: ModelConfig, queues: Sequence[RankedQueue]) -> None:
        self.withdraw()
        self.close()
        self._open(config, queues)

    def _open(self, config: ModelConfig, queues: Sequence[RankedQueue]) -> None:
        self._queues = queues
        self._keys = [queue.key for queue in queues]
        weights = config.tenants.weights()
        self._reader = QueueReader(self._broker, self._keys, self._consumer, weights)
        self._takes_turns = takes_turns(config)
        self._tenants_wait.set()  # Tenants' requests may have been queued before anyone listened.
        self._has_ranks = len({queue.rank for queue in queues}) > 1
        #: Whether the queues differ in how much may be taken from them.
        self._is_uneven = self._has_ranks or len({queue.kind for queue in queues}) > 1
        #: `wanted` is the same for queues that differ only by key, so it is asked about only these.
        self._one_of_each_kind = list({queue._replace(key=""): queue for queue in queues}.values())
        #: The allowances with which the latest blocking read was sent, by queue.
        self._asked: dict[str, int] = {}
        #: The queues that the last read left empty. `top_up` makes no call if it wants only these.
        self._emptied: Collection[str] = ()

    def socket(self) -> int | None:
        """What to wait on before `collect`, if a read is under way."""
        return self._reader.read_socket

    def listen(self, depth: int = 1) -> float:
        """Ask for what there is room for. Returns how long the caller may sleep.

        A busy consumer reads ahead by asking for `depth` times that room. Such a read blocks only
        briefly, so that a consumer which has gone idle does not take more than its share.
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
        count = depth * min(allowances.values())
        block_s = BUSY_S if depth > 1 else _BLOCK_S
        if self._take_in(self._reader.listen(list(allowances), count, block_s)):
            return 0.0
        return self._reader.patience_s()

    def collect(self) -> None:
        """Pass the reply to the blocking read on to `take_in`. Call it once `socket` is ready."""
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
        """End the open read. True if it, or a read by tenants' turns after it, brought entries."""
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
        """How many requests are wanted from each queue, by key. Those with none are left out."""
        if not self._is_uneven:
            counts = list(map(self._wanted, self._one_of_each_kind))
            if (least := min(counts)) > 0:
                return dict.fromkeys(self._keys, least)
            if max(counts) <= 0:
                return {}
        return {queue.key: count for queue in self._queues if (count := self._wanted(queue)) > 0}


def _short_of_allowance(allowances: Mapping[str, int], entries: list[Entry]) -> list[str]:
    """The queues that `take_in_order` has emptied: their allowances were not used up, even
    counting the entries of the queues before them.
    """
    counts = Counter(queue for queue, _, _ in entries)
    taken, found = 0, []
    for queue, allowance in allowances.items():
        taken += counts[queue]
        if taken < allowance:
            found.append(queue)
    return found
