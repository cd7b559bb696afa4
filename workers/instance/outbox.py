"""Gathers an instance's results, and sends them together: to Redis, or to coordinators."""

from collections import defaultdict
from collections.abc import Sized

from ...broker.queue.cache import ResponseCache
from ...broker.queue.dead_letters import forget_attempts
from ...broker.queue.session import Answer, QueueDelivery, QueueSession
from ...broker.telemetry.statistics import Statistics
from ...core.messages import Result
from ...transport.arena import Reference
from ...transport.links import Links
from ...transport.messages import Results
from ...transport.steps import LinkSession, StepOrigin
from .ordering import Orderer


class Outbox:
    def __init__(
        self,
        consumer: QueueSession,
        links: Links,
        statistics: Statistics,
        cache: ResponseCache | None,
    ) -> None:
        self._consumer, self._links = consumer, links
        self._statistics, self._cache = statistics, cache
        self.orderer = Orderer(consumer) if consumer.config.queueing.preserves_order else None
        self._results: list[Result] = []
        self._rows: list[int] = []
        self._to_redis: list[Answer] = []
        self._to_coordinators: defaultdict[LinkSession, list[tuple[int, Result]]] = defaultdict(
            list
        )
        self._to_cache: list[tuple[bytes, Result]] = []

    @property
    def count(self) -> int:
        return len(self._results)

    def add(
        self,
        origin: QueueDelivery | StepOrigin,
        result: Result,
        rows: int = 0,
        cache_key: bytes | None = None,
    ) -> None:
        self._results.append(result)
        if result.final and result.error is None:
            self._rows.append(rows)
        if isinstance(origin, StepOrigin):
            self._to_coordinators[origin.session].append((origin.step_id, result))
            if origin.suspect and result.final:
                forget_attempts(self._consumer, origin.suspect)
        else:
            self._to_redis.append((origin, result))
        if cache_key:
            self._to_cache.append((cache_key, result))

    def send(self) -> set[QueueDelivery]:
        """Returns the deliveries that can take no more responses."""
        if not self._results and not self.orderer:
            return set()
        if self._cache and self._to_cache:  # First, so that a caller's next request finds it.
            self._cache.store(self._to_cache)
            self._to_cache = []
        while self._to_coordinators:
            session, results = self._to_coordinators.popitem()
            self._links.send(session, Results(results))
            self._count_bytes(session, results)
        answers, self._to_redis = self._to_redis, []
        if self.orderer is not None:
            answers = self.orderer.release(answers)
        over = self._consumer.commit(answers) if answers else set()
        self._statistics.add_results(self._results)
        self._statistics.add_rows(self._rows)
        self._results, self._rows = [], []
        return over

    def _count_bytes(self, session: LinkSession, results: list[tuple[int, Result]]) -> None:
        sent: list[Sized] = [
            tensor[2] for _, result in results for tensor in result.outputs.values()
        ]
        inline = sum(map(len, sent))
        if self._links.lends_to(session):
            for block in (data for data in sent if isinstance(data, Reference)):
                way = "device" if block.is_on_gpu else "shared"
                self._statistics.add(f"step_bytes:{way}", block.size)
                inline -= block.size
        self._statistics.add("step_bytes:inline", inline)
