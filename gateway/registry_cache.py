"""Keeps a gateway's view of the registry current, and does its other blocking reads."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from ..broker.connection.async_client import AsyncRedisClient
from ..broker.connection.client import RETRY_PAUSE_S, RedisClient, RedisError, describe_fault
from ..broker.fleet.membership import Fleet
from ..broker.fleet.registry import Catalog, await_change
from ..broker.fleet.revision import Revision, read_revision, read_view
from ..broker.fleet.view import FleetView
from ..broker.telemetry.spans import has_exporter
from ..client.coalescer import Coalescer, settle
from ..core.config import ModelConfig
from ..core.errors import Unavailable

T = TypeVar("T")

#: The timeout of a call to Redis. A health check cannot wait for a dead connection to be noticed.
_PATIENCE_S = 5.0


class RegistryCache:
    """Owns the latest `FleetView`, and the threads on which the gateway waits for Redis."""

    def __init__(self, broker: RedisClient, async_broker: AsyncRedisClient) -> None:
        self._broker, self._async_broker = broker, async_broker
        self._catalog = Catalog(broker)
        self._threads = ThreadPoolExecutor(4, "registry")
        #: The callers of `current` that wait. Those that come together share one read.
        self._readers: Coalescer[asyncio.Future[FleetView]] = Coalescer(self._refresh_view)
        #: The cached registry, which may be a round trip behind. `current` is never behind.
        self.view = FleetView({}, Fleet())
        self._revision = Revision(b"", frozenset())
        #: Some process of the fleet has been found to export spans.
        self.has_seen_exporter = False

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._follow, args=(loop,), name="changes", daemon=True).start()

    async def current(self) -> FleetView:
        """The registry as it is after this call was made. Raises `Unavailable`."""
        future: asyncio.Future[FleetView] = asyncio.get_running_loop().create_future()
        self._readers.add(future)
        return await future

    async def model(self, name: str, version: int | None) -> ModelConfig:
        """A model's configuration. Reads Redis only if the cached view lacks the model."""
        return self.view.find(name, version) or (await self.current()).model(name, version)

    async def run(self, action: Callable[[RedisClient], T], *, is_long: bool = False) -> T:
        """Run a blocking `action` on a thread. Raises `Unavailable`. `is_long` means no timeout."""
        reply = asyncio.get_running_loop().run_in_executor(self._threads, action, self._broker)
        return await self._with_timeout(reply, is_long=is_long)

    async def _with_timeout(self, reply: Awaitable[T], *, is_long: bool = False) -> T:
        try:
            async with asyncio.timeout(None if is_long else _PATIENCE_S):
                return await reply
        except (RedisError, TimeoutError) as error:
            raise Unavailable(describe_fault(self._broker.address, error)) from None

    async def _refresh_view(self, futures: list["asyncio.Future[FleetView]"]) -> None:
        """Read the view again if the registry has changed, and give it to each of `futures`."""
        outcome: FleetView | Exception
        try:
            revision = await self._with_timeout(read_revision(self._async_broker))
            if revision != self._revision:
                self.view = await self.run(lambda b: read_view(b, self._catalog, revision))
                self._revision = revision
            outcome = self.view
        except Exception as error:
            outcome = error
        for future in futures:
            settle(future, outcome)

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """A thread's body: has `loop` refresh the view whenever the registry changes."""
        while True:
            try:
                self.has_seen_exporter = self.has_seen_exporter or has_exporter(self._broker)
                # Wait first, then refresh. If Redis is unresponsive, this fails here and starts no
                # read in `current`, behind which a health check would have to queue.
                await_change(self._broker, self._revision.change or b"0-0")
                asyncio.run_coroutine_threadsafe(self.current(), loop).result()
            except (RedisError, Unavailable):
                time.sleep(RETRY_PAUSE_S)
            except CancelledError:
                return  # The loop is ending.
            except RuntimeError:  # The loop has ended, or else a thread could not be started.
                if not loop.is_running():
                    return
                time.sleep(RETRY_PAUSE_S)
