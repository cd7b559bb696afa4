"""Where Redis is, and which namespace in it is ours."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlencode, urlsplit

from ..core.errors import Unavailable
from ..core.names import NAME_RULE, brief, is_safe_name, suggest

URL_VARIABLE = "BATCHLINE_URL"
#: `serve` writes its URL here, relative to the folder that it runs in.
URL_FILE = Path(".batchline/url")

_SCHEMES = ("redis", "rediss", "unix")
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
)
_OPTIONS = ("namespace", "db", "username", "password", "client_name", *_TLS_OPTIONS)


@dataclass(frozen=True, repr=False)
class Address:
    url: str
    #: The URL as redis-py takes it.
    redis_url: str
    namespace: str

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises `ValueError`, whose message never holds the URL: it may have a password."""
        try:
            parts = urlsplit(url)
            valid = parts.scheme in _SCHEMES and url.startswith(f"{parts.scheme}://")
            valid = valid and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(
                "a Redis URL looks like redis://host:6379, rediss://host:6379 or unix:///path"
            )
        query = dict(parse_qsl(parts.query))
        for name, value in query.items():
            if name not in _OPTIONS:
                raise ValueError(f"the URL has no option {brief(name)}; {suggest(name, _OPTIONS)}")
            if name == "db" and not value.isdecimal():
                raise ValueError(f"the URL's db must be a number, not {brief(value)}")
            if name.startswith("ssl_") and parts.scheme != "rediss":
                raise ValueError(f"the URL's option {name} needs rediss://")
        namespace = query.pop("namespace", "batchline")
        if not is_safe_name(namespace):
            raise ValueError(f"the namespace {brief(namespace)} is not allowed; {NAME_RULE}")
        base = url.partition("?")[0]
        return cls(url, f"{base}?{urlencode(query)}" if query else base, namespace)

    @classmethod
    def find(cls, url: str | None) -> Self:
        """The given URL, else the environment's, else that of a `serve` in this folder."""
        try:
            return cls.parse(url or os.environ.get(URL_VARIABLE) or URL_FILE.read_text().strip())
        except FileNotFoundError:
            raise Unavailable(
                f"no server found: give a Redis URL, set ${URL_VARIABLE}, "
                "or run `batchline serve` in this folder"
            ) from None

    def __repr__(self) -> str:
        """The URL without its credentials, for logs and errors."""
        parts = urlsplit(self.url)
        query = "" if self.namespace == "batchline" else f"?namespace={self.namespace}"
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{query}"
