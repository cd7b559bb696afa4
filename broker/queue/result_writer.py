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
from ...storage.payloads import Parcel, offload, write_parcel
from ...storage.transfers import Transfers
from ..fleet.payload_stores import StoreRoster, foreign_store
from .delivery import QueueDelivery, QueueOrigin
from .object_ledger import NEW, OVER, ObjectNote, note_objects, writing_s
from .session import QueueSession

T = TypeVar("T")

#: A response, whom it is for, and whatever the consumer wants back with it.
Answer: TypeAlias = tuple[QueueOrigin, Result, T]

#: Beyond either of these, the writer `is_backed_up`.
_MAX_HELD_BYTES = 64 * 2**20
_MAX_HELD_ANSWERS = 1024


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
        self._queue = queue
        self._wake = wake
        self._transfers = Transfers()
        self._stores = StoreRoster(queue.broker)
        #: The answers that are held back, in the order in which they must be committed.
        self._held: deque[_HeldAnswer[T]] = deque()
        #: How many of those each origin has. A stream's later responses must wait behind them.
        self._held_per_origin: Counter[QueueOrigin] = Counter()
        self._held_bytes = 0

    def __len__(self) -> int:
        return len(self._held)

    @property
    def is_backed_up(self) -> bool:
        """Whether the consumer should make no more answers for now."""
        return self._held_bytes > _MAX_HELD_BYTES or len(self._held) > _MAX_HELD_ANSWERS

    def pass_on(self, answers: list[Answer[T]]) -> list[Answer[T]]:
        """Take these in, and return all that may be committed now."""
        if not (self._held or (self._queue.has_met_result_store and any(map(_is_large, answers)))):
            return answers
        ready = []
        for answer in (part for whole in answers for part in _divide_if_large(whole)):
            must_follow = self._held and self._queue.config.queueing.preserves_order
            if _is_large(answer):
                self._hold(self._start_writing(answer))
            elif must_follow or answer[0] in self._held_per_origin:
                self._hold(_HeldAnswer(answer, answer[1].size, None))
            else:
                ready.append(answer)
        while self._held and ((written := self._held[0].written) is None or written.done()):
            ready.append(self._release(self._held.popleft()))
        return ready

    def _hold(self, held: _HeldAnswer[T]) -> None:
        self._held.append(held)
        self._held_per_origin[held.answer[0]] += 1
        self._held_bytes += held.size

    def _release(self, held: _HeldAnswer[T]) -> Answer[T]:
        origin, result, extra = held.answer
        self._held_bytes -= held.size
        self._held_per_origin[origin] -= 1
        if not self._held_per_origin[origin]:
            del self._held_per_origin[origin]
        error = held.written.result() if held.written else None
        return origin, self._failed(result, error) if error else result, extra

    def _failed(self, result: Result, error: BatchlineError) -> Result:
        """The result as an error. It is made final, so Redis refuses a stream's later responses."""
        return replace(result, outputs={}, error=error.within(str(self._queue.config)), final=True)

    def _start_writing(self, answer: Answer[T]) -> _HeldAnswer[T]:
        origin, result, extra = answer
        request = origin.deliveries[0].request
        assert request.result_store is not None
        try:
            outputs, parcels = offload(
                result.outputs, request.result_store, self._queue.config.name
            )
        except ValueError as error:
            failed = self._failed(result, ModelError(f"output {error}"))
            return _HeldAnswer((origin, failed, extra), 0, None)
        written = self._transfers.start(functools.partial(self._write, request, parcels))
        written.add_done_callback(lambda _: self._wake())
        return _HeldAnswer((origin, replace(result, outputs=outputs), extra), result.size, written)

    def _write(self, request: Request, parcels: list[Parcel]) -> BatchlineError | None:
        """Record the outputs in the ledger, and write them to the store. Returns the error that
        replaces the response, if any. Runs on a transfer thread, and waits out any outage.
        """
        broker, keys = self._queue.broker, self._queue.keys
        url = parcels[0].reference.store
        notes = [ObjectNote(parcel.reference, request.key, request.reply) for parcel in parcels]

        def note(spared_s: float) -> list[bytes]:
            return broker.retry(lambda: note_objects(broker, keys, notes, spared_s), _never_give_up)

        def attempt() -> BatchlineError | None:
            while OVER not in note(writing_s(notes)):
                for parcel in parcels:
                    write_parcel(parcel)
                # NEW means that a sweep may have deleted an object meanwhile, so write again.
                if NEW not in note(0.0):
                    return None
            note(0.0)  # The job has ended, so the objects need no more protection from sweeps.
            return Cancelled("the job has ended")

        if not broker.retry(lambda: url in self._stores, _never_give_up):
            return foreign_store(url)
        try:
            return self._transfers.retry(attempt, _never_give_up)
        except ConfigError as error:
            return Unavailable(str(error))


def _never_give_up() -> bool:
    return False


def _is_large(answer: Answer[T]) -> bool:
    """Whether any of the deliveries is a job with an output that belongs in the store."""
    origin, result, _ = answer
    if result.size < MIN_STORED_BYTES:
        return False
    largest = max(len(tensor.data) for tensor in result.outputs.values())
    return any(_goes_to_store(each, largest // origin.count) for each in origin.deliveries)


def _goes_to_store(delivery: QueueDelivery, size: int) -> bool:
    store = delivery.request.result_store
    return bool(store and delivery.job_origin and size >= store.threshold_bytes)


def _divide_if_large(answer: Answer[T]) -> Iterator[Answer[T]]:
    """The members of a cohort part ways if they are large, since each gets objects of its own."""
    origin, result, extra = answer
    if origin.count == 1 or not _is_large(answer):
        yield answer
        return
    for at, own in enumerate(divide_result(result, range(origin.count + 1))):
        yield origin.part(at, at + 1), own, extra
