"""The metrics port of a worker or a coordinator, which also answers their probes."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..broker.connection.client import RedisClient, RedisError, describe_fault
from ..core.errors import ConfigError
from ..processes.open_files import MAX_SILENCE_S
from ..processes.warner import Warner
from .scraper import CONTENT_TYPE, Scraper

log = logging.getLogger(__name__)

#: The most connections that may be open without having sent a request. Each takes a thread and a
#: file descriptor, and the role needs descriptors for its own work.
_MAX_SILENT = 64


@contextlib.contextmanager
def open_metrics_port(
    broker: RedisClient, host: str, port: int | None, is_ready: Callable[[], bool]
) -> Iterator[list[str]]:
    """Yields a list of one line to print, with the address. With no `port`, it is empty."""
    if port is None:
        yield []
        return
    scraper = Scraper(broker)

    def answer(path: str) -> tuple[int, str]:
        if path == "/metrics":
            try:
                return 200, scraper.scrape()
            except RedisError as error:
                return 503, describe_fault(broker.address, error) + "\n"
        if path == "/v2/health/ready":
            return (200, "") if is_ready() else (400, "starting or draining\n")
        if path == "/v2/health/live":
            return 200, ""
        return 404, "not found\n"

    try:
        server = _MetricsServer(host, port, answer)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --metrics-port"
        ) from None
    threading.Thread(target=server.serve_forever, args=(1.0,), name="metrics", daemon=True).start()
    with contextlib.closing(scraper):
        yield [f"metrics {host}:{server.server_port}"]


class _MetricsServer(ThreadingHTTPServer):
    """Gives each connection a thread, and closes the oldest if too many have sent no request."""

    request_queue_size = 1024

    def __init__(self, host: str, port: int, answer: Callable[[str], tuple[int, str]]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _MetricsHandler)
        self.answer = answer
        #: The connections that have sent no request yet, oldest first.
        self.silent: dict[socket.socket, None] = {}
        self._warner = Warner(log)

    def process_request(self, request: Any, client_address: Any) -> None:
        self.silent[request] = None
        for oldest in list(self.silent)[:-_MAX_SILENT]:
            self.silent.pop(oldest, None)
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
            self._warner.warn(f"closing the metrics port's idle connections beyond {_MAX_SILENT}")
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.silent.pop(request, None)
        super().close_request(request)


class _MetricsHandler(BaseHTTPRequestHandler):
    server: _MetricsServer
    timeout = MAX_SILENCE_S

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        self.server.silent.pop(self.request, None)
        status, text = self.server.answer(self.path.partition("?")[0])
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
