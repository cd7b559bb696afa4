"""A gateway process's life: takes connections, serves until told to stop, and drains."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..broker.connection.client import RedisClient
from ..client.aio import AsyncClient
from ..client.internals import redis_of
from ..monitoring.scraper import CONTENT_TYPE, Scraper
from ..processes.open_files import MAX_SILENCE_S
from ..processes.signals import Signals
from .access import Access
from .admin import Admin
from .forwarding import Forwarding
from .grpc.service import GrpcService
from .http.bodies import Limits
from .http.connection import HttpConnection
from .http.exchange import Exchange
from .http.replies import Reply, header_lines
from .http.routes import Route, RouteTable
from .http.v2 import v2_routes
from .inference import Inference
from .listening import BACKLOG, Listeners
from .openai.errors import openai_error_reply
from .openai.routes import OpenAiApi
from .port import Port
from .registry_cache import RegistryCache
from .shared_memory import Regions
from .waits import Waits

log = logging.getLogger(__name__)

#: After a drain is cut short, how long connections get to send the cancelled requests' errors.
_LAST_ERRORS_S = 0.5


@dataclass(frozen=True)
class Settings:
    limits: Limits
    access: Access
    allows_control: bool
    strict_readiness: bool
    drain_timeout_s: float
    server_name: str
    #: Which headers go to models, by "http" or "grpc". A protocol that forwards none is absent.
    forwarding: dict[str, Forwarding]
    #: The origins whose pages may call the HTTP port.
    origins: tuple[str, ...] = ()


class Gateway:
    """Owns the listeners, and the client that their requests share. Make it in the event loop."""

    def __init__(
        self, broker: RedisClient, settings: Settings, regions_folder: Path | None, signals: Signals
    ) -> None:
        """`regions_folder` is None if clients may not use shared memory."""
        self._settings = settings
        self._signals = signals
        self._client = AsyncClient(broker.address.url)
        self._registry = registry = RegistryCache(broker, redis_of(self._client))
        regions = Regions(regions_folder, settings.limits.request_bytes)
        self._admin = Admin(
            registry,
            regions,
            settings.server_name,
            settings.allows_control,
            settings.strict_readiness,
        )
        inference = Inference(self._client, registry, regions)

        self._waits = Waits()
        self._scraper = Scraper(broker)
        self._openai = OpenAiApi(self._client, inference, registry, settings.limits)
        http = RouteTable(
            [*v2_routes(inference, self._admin, self._waits), *self._openai.routes()],
            settings.access,
            settings.limits,
            forwarding=settings.forwarding.get("http"),
            origins=settings.origins,
            error_forms={"/v1/": openai_error_reply},
        )
        scrape = Route("GET HEAD", "/metrics", self._scrape, is_for_operator=True)
        metrics = RouteTable([scrape], settings.access, settings.limits)
        grpc_service = GrpcService(
            inference,
            self._admin,
            settings.access,
            settings.forwarding.get("grpc"),
            settings.limits.request_bytes,
            settings.drain_timeout_s,
        )
        self._ports = {
            "http": Port(partial(HttpConnection, http)),
            "metrics": Port(partial(HttpConnection, metrics)),
            "grpc": Port(grpc_service.connect),
        }
        self._servers: list[asyncio.Server] = []

    async def run(self, listeners: Listeners, on_ready: Callable[[], None]) -> None:
        async with self._client, self._openai:
            self._registry.start()
            try:
                await self._accept(listeners)
                on_ready()
                await self._await_signal(lambda: self._signals.stopping)
            finally:
                await self._drain()
                await asyncio.to_thread(self._scraper.close)

    async def _scrape(self, exchange: Exchange) -> Reply:
        text = await self._registry.run(lambda _: self._scraper.scrape())
        return Reply([text.encode()], header_lines({"Content-Type": CONTENT_TYPE}))

    async def _accept(self, listeners: Listeners) -> None:
        for protocol, sockets in listeners.items():
            if (tls := self._settings.access.tls_context()) and protocol == "grpc":
                tls.set_alpn_protocols(["h2"])
            for listener in sockets:
                server = await asyncio.get_running_loop().create_server(
                    self._ports[protocol],
                    sock=listener,
                    backlog=BACKLOG,
                    ssl=tls,
                    ssl_handshake_timeout=MAX_SILENCE_S if tls else None,
                )
                self._servers.append(server)

    async def _drain(self) -> None:
        """Stop listening, and let open requests finish until the timeout or a second Ctrl-C."""
        self._admin.draining = True
        self._waits.end_all()
        for server in self._servers:
            server.close()
        timeout_s = self._settings.drain_timeout_s
        closing = asyncio.gather(*(port.drain() for port in self._ports.values()))
        second_interrupt = asyncio.create_task(self._await_signal(lambda: self._signals.impatient))
        endings: list[asyncio.Future[Any]] = [closing, second_interrupt]
        await asyncio.wait(endings, timeout=timeout_s, return_when="FIRST_COMPLETED")
        second_interrupt.cancel()
        if not closing.done():
            log.warning("some requests have not drained, and are cancelled")
            await self._client.close()  # The requests' callers get `Unavailable`.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closing, _LAST_ERRORS_S)

    async def _await_signal(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds. It is checked again each time a signal arrives."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        loop.add_reader(self._signals.fileno(), woken.set)
        try:
            while not condition():
                await woken.wait()
                woken.clear()
                self._signals.clear()
        finally:
            loop.remove_reader(self._signals.fileno())
