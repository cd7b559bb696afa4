"""Decides when a consumer reads, and from which queues, and sends on what belongs elsewhere."""

import math
from collections import deque
from collections.abc import Callable, Sequence

from . import routing
from .reader import Entry, QueueReader
from .routing import RankedQueue
from .session import QueueDelivery, QueueSession

_SEQUENCE_RETRY_S = 0.002


class Prefetcher:
    """`wanted` says how many more requests its owner can use from a line, counting those of
    better ranks that it has. `accept` is given the requests.
    """

    def __init__(
        self,
        consumer: QueueSession,
        name: str,
        lines: Sequence[RankedQueue],
        wanted: Callable[[RankedQueue], int],
        accept: Callable[[list[QueueDelivery]], None],
    ) -> None:
        self._consumer, self._wanted, self._accept = consumer, wanted, accept
        self.lines, consumer.name = lines, name
        self._queues = [line.queue for line in lines]
        self._reader = QueueReader(consumer.broker, self._queues, name)
        #: Whether the lines differ in how much may be taken from them.
        self._ranked = consumer.config.stateful or any(line.rank for line in lines)
        self._asked: dict[str, int] = {}
        self._unjoined: deque[tuple[QueueDelivery, tuple[str, str]]] = deque()
        #: Whether the queues may hold more than the last read brought.
        self.behind = True

    def socket(self) -> int | None:
        """What to wait on before `collect`, if a read is under way."""
        return self._reader.fileno() if self._reader.listening else None

    def listen(self) -> float:
        """Ask for what there is room for. Returns how long the caller may sleep."""
        if self._unjoined and not self._join_sequences():
            return _SEQUENCE_RETRY_S
        if self._ranked:
            if self.top_up():
                return 0.0
        elif self._reader.listening and (patience_s := self._reader.patience_s()):
            return patience_s
        if not (allowances := self._allowances()):
            return math.inf
        if (
            self._reader.listening
            and not allowances.keys() <= self._asked.keys()
            and self.withdraw()
        ):
            return 0.0
        if not self._reader.listening:
            self._asked = allowances
        if self._take_in(self._reader.listen(list(allowances), min(allowances.values()))):
            return 0.0
        return self._reader.patience_s()

    def collect(self) -> None:
        entries = self._reader.collect()
        self.behind = len(entries) >= min(self._asked.values())
        self._take_in(entries)

    def top_up(self) -> bool:
        """Take what is wanted and is there now, best ranks first. True if there was anything."""
        if not self.behind or self._reader.listening or not (allowances := self._allowances()):
            return False
        least = min(allowances.values())
        if self._ranked:
            entries = self._reader.take_in_order(allowances)
        else:
            entries = self._reader.take(self._queues, least)
        self.behind = len(entries) >= least
        return self._take_in(entries)

    def withdraw(self) -> bool:
        """Stop listening. True if something had been delivered already."""
        self.behind = True
        return self._take_in(self._reader.withdraw())

    def close(self) -> None:
        self._reader.close()

    def _allowances(self) -> dict[str, int]:
        if not self._ranked:
            count = self._wanted(self.lines[0])
            return dict.fromkeys(self._queues, count) if count > 0 else {}
        return {line.queue: count for line in self.lines if (count := self._wanted(line)) > 0}

    def _take_in(self, entries: list[Entry]) -> bool:
        if entries:
            deliveries = self._consumer.open(entries)
            self._accept(list(filter(self._stays, deliveries)) if self._ranked else deliveries)
        return bool(entries)

    def _stays(self, delivery: QueueDelivery) -> bool:
        """A producer that had no configuration put its request in the intake."""
        consumer, request = self._consumer, delivery.request
        keys, config = consumer.keys, consumer.config
        if not delivery.sequence and (route := routing.sequence_route(keys, config, request)):
            self._unjoined.append((delivery, route))
            self._join_sequences()
            return False
        unsorted = delivery.queue in (keys.intake, keys.queue(request.version))
        if config.queueing.levels and unsorted and request.version in (None, *config.versions):
            consumer.forward(delivery, routing.home(keys, config, request))
            return False
        return True

    def _join_sequences(self) -> bool:
        while self._unjoined and self._consumer.join_sequence(*self._unjoined[0]):
            self._unjoined.popleft()
            self.behind = True
        return not self._unjoined
