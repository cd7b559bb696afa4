"""Keeps a gateway's view of the registry current, and does its other blocking reads."""

import asyncio
import copy
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

from ..broker.connection.client import RETRY_PAUSE_S, RedisClient, RedisError, describe_fault
from ..broker.fleet.membership import Fleet, read_live_fleet
from ..broker.fleet.registry import Catalog, await_change, latest_change
from ..broker.fleet.view import FleetView
from ..client.coalescer import Coalescer, settle
from ..core.config import ModelConfig
from ..core.errors import Unavailable

T = TypeVar("T")

#: A health check must get its answer sooner than a dead connection would give one.
_PATIENCE_S = 5.0


class RegistryCache:
    """Owns the latest `FleetView`, and the threads on which the gateway waits for Redis."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        self._catalog = Catalog(broker)
        self._threads = ThreadPoolExecutor(4, "registry")
        self._readers: Coalescer[asyncio.Future[FleetView]] = Coalescer(self._read_for)
        #: The fleet as of its last change, give or take a round trip.
        self.view = FleetView({}, Fleet())

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._follow, args=(loop,), name="changes", daemon=True).start()

    async def current(self) -> FleetView:
        """A view that was read after this call was made. Raises `Unavailable`."""
        future: asyncio.Future[FleetView] = asyncio.get_running_loop().create_future()
        self._readers.add(future)
        return await future

    async def model(self, name: str, version: int | None) -> ModelConfig:
        """Does no IO, unless the last view lacks the model."""
        return self.view.find(name, version) or (await self.current()).model(name, version)

    async def run(self, action: Callable[[RedisClient], T]) -> T:
        """Use Redis on a thread. Raises `Unavailable`."""
        try:
            async with asyncio.timeout(_PATIENCE_S):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, action, self._broker)
        except (RedisError, TimeoutError) as error:
            raise Unavailable(describe_fault(self._broker.address, error)) from None

    async def _read_for(self, futures: list["asyncio.Future[FleetView]"]) -> None:
        try:
            self.view = await self.run(
                lambda b: FleetView(self._catalog.read(), read_live_fleet(b))
            )
        except Exception as error:
            for future in futures:
                settle(future, copy.copy(error))
        else:
            for future in futures:
                settle(future, self.view)

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        seen = b""
        while True:
            try:
                if (latest := latest_change(self._broker)) != seen:
                    asyncio.run_coroutine_threadsafe(self.current(), loop).result()
                    seen = latest
                await_change(self._broker, seen)
            except (RedisError, Unavailable):
                time.sleep(RETRY_PAUSE_S)
            except (CancelledError, RuntimeError):
                return  # The loop has ended.
