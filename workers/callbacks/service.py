"""A role's part in callbacks, on threads of its own so that no receiver holds up its loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from ...broker.callbacks.claims import MAX_ATTEMPTS_AT_ONCE
from ...broker.callbacks.hosts import ANNOUNCEMENT_S, announce_hosts
from ...broker.connection.address import Address
from ...broker.connection.async_client import AsyncRedisClient
from ...broker.connection.client import RedisClient, RedisError
from ...broker.connection.topology import is_outage
from ...broker.fleet.registry import Catalog
from ...broker.queue.recovery import expire_jobs, expire_unregistered
from ...core.callback_urls import AllowedHosts
from ...processes.warner import Warner
from .deliverer import Deliverer
from .signing import Signer

log = logging.getLogger(__name__)

#: How long a role that is ending waits for attempts. The rest are made again by another.
_LAST_ATTEMPTS_S = 1.0
#: How often `_find_endings` runs.
_SEARCH_S = 2.0
#: How often the file of signing secrets is read again.
_RELOAD_S = 1.0


@dataclass(frozen=True)
class CallbackSettings:
    hosts: AllowedHosts
    signer: Signer


@contextlib.contextmanager
def serving_callbacks(broker: RedisClient, settings: CallbackSettings | None) -> Iterator[None]:
    """Deliver callbacks during the block. With no settings, only announce an empty host list."""
    announce = partial(announce_hosts, broker, settings.hosts if settings else AllowedHosts(()))
    with contextlib.suppress(RedisError):
        announce()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_repeating("announce hosts", announce, ANNOUNCEMENT_S))
        if settings:
            find_endings = partial(_find_endings, broker, Catalog(broker))
            stack.enter_context(_repeating("find endings", find_endings, _SEARCH_S))
            stack.enter_context(_repeating("read secrets", settings.signer.reload, _RELOAD_S))
            stack.enter_context(_delivering(broker.address, settings))
        yield


def _find_endings(broker: RedisClient, catalog: Catalog) -> None:
    """Sweep every model's jobs for endings that have not queued their callbacks yet.

    A job that is overdue, or that a worker of release 0.1.0 has finished, gets its callback only
    from such a sweep. Its model may have no worker to do one, and there may be no coordinator.
    """
    expire_jobs(broker, catalog.read().values())
    expire_unregistered(broker)


@contextlib.contextmanager
def _repeating(name: str, chore: Callable[[], None], period_s: float) -> Iterator[None]:
    """Each chore has its own thread, since a Redis or a network file system can hang."""
    ended = threading.Event()
    warner = Warner(log)

    def repeat() -> None:
        while not ended.wait(period_s):
            try:
                chore()
            except RedisError as error:
                if not is_outage(error):  # The role reports an outage itself.
                    warner.warn(f"cannot {name} for callbacks: {error}")

    threading.Thread(target=repeat, name=name, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextlib.contextmanager
def _delivering(address: Address, settings: CallbackSettings) -> Iterator[None]:
    loop = asyncio.new_event_loop()
    stopping = asyncio.Event()
    # asyncio does DNS lookups on this pool. It is large, so that one slow host cannot use it up.
    loop.set_default_executor(ThreadPoolExecutor(MAX_ATTEMPTS_AT_ONCE))

    async def deliver() -> None:
        broker = AsyncRedisClient(address)
        await Deliverer(broker, settings.hosts, settings.signer).run(stopping)
        await broker.close()

    thread = threading.Thread(
        target=lambda: loop.run_until_complete(deliver()), name="callbacks", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join(_LAST_ATTEMPTS_S)
        if not thread.is_alive():
            loop.close()
