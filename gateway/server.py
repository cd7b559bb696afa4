"""A gateway's life: opens its three ports, serves until told to stop, and drains."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..broker.connection.client import RedisClient
from ..client.aio import AsyncClient
from ..core.errors import ConfigError
from ..monitoring.scraper import CONTENT_TYPE, Scraper
from ..processes.open_files import MAX_SILENCE_S
from ..processes.signals import Signals
from .access import Access
from .admin import Admin
from .forwarding import Forwarding
from .grpc.service import GrpcService
from .http.admin import AdminRoutes
from .http.bodies import Limits
from .http.connection import HttpPort
from .http.exchange import Exchange
from .http.inference import InferenceRoutes
from .http.jobs import JobRoutes
from .http.replies import Reply, header_lines
from .http.routes import Route, RouteTable
from .inference import Inference
from .port import Port
from .registry_cache import RegistryCache
from .shared_memory import Regions
from .waits import Waits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    host: str
    #: By protocol: `http`, `grpc` and `metrics`. 0 picks a free one.
    ports: dict[str, int]
    limits: Limits
    access: Access
    allows_control: bool
    strict_readiness: bool
    drain_timeout_s: float
    server_name: str
    #: By protocol, for those that forward any headers.
    forwarding: dict[str, Forwarding]
    #: Where all of the gateway's processes keep its clients' regions. None if it takes none.
    regions_folder: Path | None


class Gateway:
    """Owns the listeners, and the client that their requests share. Make it in the event loop."""

    def __init__(self, broker: RedisClient, settings: Settings, signals: Signals) -> None:
        self._settings, self._signals = settings, signals
        self._client = AsyncClient(broker.address.url)
        self._registry = registry = RegistryCache(broker)
        regions = Regions(settings.regions_folder, settings.limits.request_bytes)
        self._admin = Admin(
            registry,
            regions,
            settings.server_name,
            settings.allows_control,
            settings.strict_readiness,
        )
        inference = Inference(self._client, registry, regions)

        inference_routes = InferenceRoutes(inference)
        self._waits, self._scraper = Waits(), Scraper(broker)
        job_routes = JobRoutes(inference, inference_routes, self._waits)
        admin_routes = AdminRoutes(self._admin)
        routes = {
            "http": [*inference_routes.routes(), *admin_routes.routes(), *job_routes.routes()],
            "metrics": [Route("GET HEAD", "/metrics", self._scrape)],
        }
        self._ports: dict[str, HttpPort | Port] = {
            protocol: HttpPort(RouteTable(its_routes, settings.access, settings.limits))
            for protocol, its_routes in routes.items()
        }
        grpc_service = GrpcService(
            inference,
            self._admin,
            settings.access,
            settings.forwarding.get("grpc"),
            settings.limits.request_bytes,
        )
        self._ports["grpc"] = Port(grpc_service.connect)
        self._listeners: list[asyncio.Server] = []

    async def run(self, on_ready: Callable[[dict[str, str]], None]) -> None:
        """`on_ready` is given each protocol's `host:port`."""
        async with self._client:
            self._registry.start()
            try:
                on_ready(
                    {protocol: await self._listen(protocol) for protocol in self._settings.ports}
                )
                await self._until(lambda: self._signals.stopping)
            finally:
                await self._drain()
                await asyncio.to_thread(self._scraper.close)

    async def _scrape(self, exchange: Exchange) -> Reply:
        text = await self._registry.run(lambda _: self._scraper.scrape())
        return Reply([text.encode()], header_lines({"Content-Type": CONTENT_TYPE}))

    async def _listen(self, protocol: str) -> str:
        settings = self._settings
        host, port, access = settings.host, settings.ports[protocol], settings.access
        name = f"[{host}]" if ":" in host else host
        tls = access.tls_context()
        if tls and protocol == "grpc":
            tls.set_alpn_protocols(["h2"])
        try:
            listener = await asyncio.get_running_loop().create_server(
                self._ports[protocol],
                host,
                port,
                backlog=1024,
                ssl=tls,
                ssl_handshake_timeout=MAX_SILENCE_S if tls else None,
            )
        except OSError as error:
            reason = error.strerror or "the port is in use, or not allowed"
            raise ConfigError(
                f"cannot listen on {name}:{port}: {reason}; choose another --{protocol}-port"
            ) from None
        self._listeners.append(listener)
        return f"{name}:{listener.sockets[0].getsockname()[1]}"

    async def _drain(self) -> None:
        self._admin.draining = True
        self._waits.end_all()
        for listener in self._listeners:
            listener.close()
        timeout_s = self._settings.drain_timeout_s
        closing = asyncio.gather(*(port.drain() for port in self._ports.values()))
        impatience = asyncio.create_task(self._until(lambda: self._signals.impatient))
        endings: list[asyncio.Future[Any]] = [closing, impatience]
        await asyncio.wait(endings, timeout=timeout_s, return_when="FIRST_COMPLETED")
        impatience.cancel()
        if not closing.done():
            log.warning("some requests have not drained, and are cancelled")
            await self._client.close()  # The requests' callers get `Unavailable`.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(closing, 0.5)

    async def _until(self, condition: Callable[[], bool]) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._signals.fileno(), woken.set)
        try:
            while not condition():
                await woken.wait()
                woken.clear()
                self._signals.clear()
        finally:
            loop.remove_reader(self._signals.fileno())
