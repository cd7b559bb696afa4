"""The metrics port of a worker or a coordinator, which also answers their probes."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ..broker.connection.client import RedisClient, RedisError
from ..core.errors import ConfigError
from .scraper import CONTENT_TYPE, Scraper


@contextlib.contextmanager
def open_metrics_port(
    broker: RedisClient, host: str, port: int | None, is_ready: Callable[[], bool]
) -> Iterator[list[str]]:
    """Gives the line that says where it listens. With no `port`, it does nothing."""
    if port is None:
        yield []
        return
    scraper = Scraper(broker)

    def answer(path: str) -> tuple[int, str]:
        if path == "/metrics":
            try:
                return 200, scraper.scrape()
            except RedisError as error:
                return 503, f"cannot use Redis at {broker.address}: {error}\n"
        if path == "/v2/health/ready" and not is_ready():
            return 400, "starting or draining\n"
        return (
            (200, "") if path in ("/v2/health/live", "/v2/health/ready") else (404, "not found\n")
        )

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, text = answer(self.path.partition("?")[0])
            body = text.encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}; choose another --metrics-port"
        ) from None
    threading.Thread(target=server.serve_forever, args=(1.0,), name="metrics", daemon=True).start()
    with contextlib.closing(scraper):
        yield [f"metrics {host}:{server.server_port}"]
