"""A client's side of the payload store: it writes jobs' large inputs, and reads their outputs."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from ..broker.connection.async_client import AsyncRedisClient
from ..broker.fleet.payload_stores import foreign_store, is_registered_store, read_offer
from ..broker.keys import ModelKeys
from ..broker.queue.object_ledger import (
    GRACE_S,
    INPUT,
    NEW,
    ObjectNote,
    note_objects_async,
    writing_s,
)
from ..core import wire
from ..core.errors import BatchlineError, ConfigError, InvalidRequest, Unavailable
from ..core.messages import Request
from ..core.stored import PayloadStore, references
from ..core.tensor import Tensor
from ..storage.payloads import Parcel, fetch, offload, open_store, write_parcel
from ..storage.store import StoreAway, StoreError
from ..storage.transfers import RETRY_PAUSE_S, Transfers

log = logging.getLogger(__name__)

T = TypeVar("T")

#: Failures that are further apart than `outage_timeout` and this margin are separate outages.
_BETWEEN_TRIES_S = 2.0

#: A job's key, and one of its inputs.
JobParcel = tuple[str, Parcel]


class StoreOutage(Unavailable):
    """The payload store has been away for as long as a call waits. Nothing has been lost."""


class Payloads:
    """Owns what a client knows of one model's payload store."""

    def __init__(self, broker: AsyncRedisClient, keys: ModelKeys) -> None:
        self._broker = broker
        self._keys = keys
        self._transfers = Transfers()
        #: Where new jobs' large tensors go, if anywhere.
        self.store: PayloadStore | None = None
        self._registered_urls: set[str] = set()
        self._last_warning = ""
        self._is_closed = False
        #: The first and the latest failure of the store's current outage.
        self._away_since_s = math.inf
        self._last_failure_s = -math.inf

    async def refresh(self) -> None:
        """Learn which store the model offers, if any. A client that cannot use it logs a warning,
        and sends its bytes through Redis.
        """
        try:
            if offered := await read_offer(self._broker, self._keys):
                if not await self._is_registered(offered.url):
                    raise ConfigError(str(foreign_store(offered.url)))
                open_store(offered.url)
        except (BatchlineError, ConfigError) as error:
            if not (isinstance(error, ConfigError) or "no permissions" in str(error).lower()):
                raise
            if str(error) != self._last_warning:
                log.warning("the payload store is not used: %s", error)
            self._last_warning = str(error)
            offered = None
        self.store = offered

    def offload(self, job: Request) -> list[Parcel]:
        """Give a job references in place of its large inputs. Returns what there is to write."""
        if self.store is None:
            return []
        job.result_store = self.store
        if job.sequence_id:  # Its sequence may be held by an instance of 0.1.0, or passed to one.
            return []
        try:
            job.inputs, parcels = offload(job.inputs, self.store, self._keys.model)
        except ValueError as error:
            raise InvalidRequest(f"model {self._keys.model!r}: input {error}") from None
        return parcels

    async def write(self, parcels: Sequence[JobParcel]) -> None:
        """Write the parcels to the store, safe from the sweeper until their jobs can be admitted.

        It may be repeated: what has been written, and not swept since, is not written again.
        """
        if parcels:
            await self._retry_through_outage(functools.partial(self._try_to_write, parcels))

    async def hand_over(self, parcels: Sequence[JobParcel]) -> None:
        """Call once the parcels' jobs are in Redis. From then on, only a job keeps its objects."""
        with contextlib.suppress(BatchlineError):  # At worst, they are swept a little later.
            if parcels:
                await self._note(parcels, 0.0)

    async def with_outputs(self, responses: list[bytes], *, waits: bool = False) -> list[bytes]:
        """The encoded responses, with any outputs that lie in a payload store fetched into them.

        A lost object becomes its response's error. With `waits`, it outlasts any store outage.
        """
        if not any(map(wire.may_have_stored_outputs, responses)):
            return responses
        while True:
            try:
                return await asyncio.gather(*map(self._with_outputs, responses))
            except StoreOutage:
                if not waits:
                    raise

    async def with_bytes(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """As `fetch`, but it raises every error."""
        if isinstance(outcome := await self.fetch(tensors), BatchlineError):
            raise outcome
        return outcome

    def close(self) -> None:
        self._is_closed = True

    async def _with_outputs(self, response: bytes) -> bytes:
        try:
            outputs = wire.stored_outputs(response)
        except ValueError as error:
            return wire.with_outputs(response, Unavailable(f"an output {error}"))
        return wire.with_outputs(response, await self.fetch(outputs)) if outputs else response

    async def fetch(self, tensors: dict[str, Tensor]) -> dict[str, Tensor] | BatchlineError:
        """The tensors, with bytes in place of their references to a store.

        A permanent error, such as a lost object, is returned. A temporary one is raised.
        """
        if not (urls := {reference.store for _, reference in references(tensors)}):
            return tensors
        for url in urls:
            if not await self._is_registered(url):
                return foreign_store(url)

        def fetch_or_fault() -> dict[str, Tensor] | BatchlineError:
            try:
                return fetch(tensors)
            except Unavailable as error:
                return error.within(f"model {self._keys.model!r}")

        return await self._retry_through_outage(lambda: self._in_background(fetch_or_fault))

    async def _try_to_write(self, parcels: Sequence[JobParcel]) -> None:
        """Record the objects in the ledger and write them, until the ledger shows that none was
        swept in the meantime.
        """
        admitting_s = GRACE_S + self._broker.address.outage_timeout_s
        spared_s = writing_s(_notes(parcels)) + admitting_s
        while True:
            verdicts = await self._note(parcels, spared_s)
            for (_, parcel), verdict in zip(parcels, verdicts, strict=True):
                if verdict == NEW:  # Never recorded before, or swept since it was written.
                    parcel.is_written = False
            if not (unwritten := [parcel for _, parcel in parcels if not parcel.is_written]):
                return
            writes = [self._in_background(functools.partial(write_parcel, p)) for p in unwritten]
            for outcome in await asyncio.gather(*writes, return_exceptions=True):
                if outcome is not None:
                    raise outcome

    async def _retry_through_outage(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while the store is away. Raises `StoreOutage` after `outage_timeout`.

        That time counts from the start of the outage, or each call in a line would wait all of it.
        """
        patience_s = self._broker.address.outage_timeout_s
        if time.monotonic() - self._last_failure_s > patience_s + _BETWEEN_TRIES_S:
            self._away_since_s = math.inf  # Any failure now begins a new outage.
        while True:
            if self._is_closed:
                raise Unavailable("the client was closed")
            try:
                outcome = await attempt()
            except StoreAway as error:
                self._last_failure_s = time.monotonic()
                self._away_since_s = min(self._away_since_s, self._last_failure_s)
                self._transfers.warn(error)
                await asyncio.sleep(RETRY_PAUSE_S)
                if self._last_failure_s - self._away_since_s >= patience_s:
                    raise StoreOutage(f"the payload store is away: {error}") from None
            except (StoreError, ConfigError) as error:
                raise Unavailable(f"cannot use the payload store: {error}") from None
            else:
                self._away_since_s = math.inf
                return outcome

    def _in_background(self, action: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._transfers.start(action))

    async def _note(self, parcels: Sequence[JobParcel], spared_s: float) -> list[bytes]:
        """Record the objects in the model's ledger, safe from the sweeper for `spared_s`."""
        return await note_objects_async(self._broker, self._keys, _notes(parcels), spared_s)

    async def _is_registered(self, url: str) -> bool:
        if url not in self._registered_urls and await is_registered_store(self._broker, url):
            self._registered_urls.add(url)
        return url in self._registered_urls


def _notes(parcels: Sequence[JobParcel]) -> list[ObjectNote]:
    return [ObjectNote(parcel.reference, key, INPUT) for key, parcel in parcels]
