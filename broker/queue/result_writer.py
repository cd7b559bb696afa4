"""Holds a job's large response back from its commit until the outputs are in the payload store."""

import functools
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from msgspec.structs import replace

from ...core.cohorts import divide_result
from ...core.errors import BatchlineError, Cancelled, ConfigError, ModelError, Unavailable
from ...core.messages import Request, Result
from ...core.stored import MIN_STORED_BYTES
from ...storage.payloads import Parcel, set_apart, write_parcel
from ...storage.transfers import Transfers
from ..fleet.payload_stores import StoreRoster, foreign_store
from .delivery import QueueDelivery, QueueOrigin
from .object_ledger import NEW, OVER, ObjectNote, note_objects, writing_s
from .session import QueueSession

T = TypeVar("T")

#: A response, whom it is for, and whatever the consumer wants back with it.
Answer: TypeAlias = tuple[QueueOrigin, Result, T]

_MAX_HELD_BYTES, _MAX_HELD_ANSWERS = 64 * 2**20, 1024


class _HeldAnswer(NamedTuple, Generic[T]):
    answer: Answer[T]
    size: int
    #: Gives the error that takes the response's place, if any. None if there is nothing to write.
    written: "Future[BatchlineError | None] | None"


class ResultWriter(Generic[T]):
    """Owns the answers that wait for the store, and those that must not overtake them.

    `wake` is called from another thread whenever `pass_on` may have more to give.
    """

    def __init__(self, queue: QueueSession, wake: Callable[[], None]) -> None:
        self._queue, self._wake = queue, wake
        self._transfers, self._stores = Transfers(), StoreRoster(queue.broker)
        self._line: deque[_HeldAnswer[T]] = deque()
        self._origins: Counter[QueueOrigin] = Counter()
        self._held_bytes = 0

    def __len__(self) -> int:
        return len(self._line)

    @property
    def is_backed_up(self) -> bool:
        """Whether the consumer should make no more answers for now."""
        return self._held_bytes > _MAX_HELD_BYTES or len(self._line) > _MAX_HELD_ANSWERS

    def pass_on(self, answers: list[Answer[T]]) -> list[Answer[T]]:
        """Take these in, and return all that may be committed now."""
        if not (self._line or (self._queue.has_met_result_store and any(map(_is_large, answers)))):
            return answers
        ready = []
        for answer in (part for whole in answers for part in _parts(whole)):
            must_follow = self._line and self._queue.config.queueing.preserves_order
            if _is_large(answer):
                self._hold(self._start_writing(answer))
            elif must_follow or answer[0] in self._origins:
                self._hold(_HeldAnswer(answer, answer[1].size, None))
            else:
                ready.append(answer)
        while self._line and ((written := self._line[0].written) is None or written.done()):
            ready.append(self._let_go(self._line.popleft()))
        return ready

    def _hold(self, held: _HeldAnswer[T]) -> None:
        self._line.append(held)
        self._origins[held.answer[0]] += 1
        self._held_bytes += held.size

    def _let_go(self, held: _HeldAnswer[T]) -> Answer[T]:
        origin, result, extra = held.answer
        self._held_bytes -= held.size
        self._origins[origin] -= 1
        if not self._origins[origin]:
            del self._origins[origin]
        error = held.written.result() if held.written else None
        return origin, self._failed(result, error) if error else result, extra

    def _failed(self, result: Result, error: BatchlineError) -> Result:
        """It ends a stream, whose later responses Redis then refuses."""
        return replace(result, outputs={}, error=error.within(str(self._queue.config)), final=True)

    def _start_writing(self, answer: Answer[T]) -> _HeldAnswer[T]:
        origin, result, extra = answer
        request = origin.deliveries[0].request
        assert request.result_store is not None
        try:
            outputs, parcels = set_apart(
                result.outputs, request.result_store, self._queue.config.name
            )
        except ValueError as error:
            failed = self._failed(result, ModelError(f"output {error}"))
            return _HeldAnswer((origin, failed, extra), 0, None)
        written = self._transfers.start(functools.partial(self._write, request, parcels))
        written.add_done_callback(lambda _: self._wake())
        return _HeldAnswer((origin, replace(result, outputs=outputs), extra), result.size, written)

    def _write(self, request: Request, parcels: list[Parcel]) -> BatchlineError | None:
        """On a thread of the transfers. It outlasts any outage of Redis or the store."""
        broker, keys, url = self._queue.broker, self._queue.keys, parcels[0].reference.store
        notes = [ObjectNote(parcel.reference, request.key, request.reply) for parcel in parcels]

        def note(spared_s: float) -> list[bytes]:
            return broker.insist(lambda: note_objects(broker, keys, notes, spared_s), _never)

        def attempt() -> BatchlineError | None:
            while OVER not in note(writing_s(notes)):
                for parcel in parcels:
                    write_parcel(parcel)
                if NEW not in note(0.0):  # Or else the write outlasted the objects' records.
                    return None
            note(0.0)
            return Cancelled("the job has ended")

        if not broker.insist(lambda: url in self._stores, _never):
            return foreign_store(url)
        try:
            return self._transfers.insist(attempt, _never)
        except ConfigError as error:
            return Unavailable(str(error))


def _never() -> bool:
    return False


def _is_large(answer: Answer[T]) -> bool:
    """Whether any of the deliveries is a job with an output that belongs in the store."""
    origin, result, _ = answer
    if result.size < MIN_STORED_BYTES:
        return False
    largest = max(len(tensor.data) for tensor in result.outputs.values())
    return any(_stores(each, largest // origin.count) for each in origin.deliveries)


def _stores(delivery: QueueDelivery, size: int) -> bool:
    store = delivery.request.result_store
    return bool(store and delivery.job_origin and size >= store.threshold_bytes)


def _parts(answer: Answer[T]) -> Iterator[Answer[T]]:
    """The members of a cohort part ways if they are large, since each gets objects of its own."""
    origin, result, extra = answer
    if origin.count == 1 or not _is_large(answer):
        yield answer
        return
    for at, own in enumerate(divide_result(result, range(origin.count + 1))):
        yield origin.part(at, at + 1), own, extra
