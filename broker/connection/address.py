"""Where Redis is, how to log in, and which namespace in it is ours."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast
from urllib.parse import parse_qsl, unquote

from ...core.errors import Unavailable
from ...core.names import NAME_RULE, brief, is_safe_name, suggest

URL_VARIABLE = "BATCHLINE_URL"
#: The first variable that is set counts, for commands and clients alike.
URL_VARIABLES = ("BATCHLINE_REDIS", URL_VARIABLE)
#: `serve` writes its URL here, relative to the folder that it runs in.
URL_FILE = Path(".batchline/url")

Kind = Literal["single", "unix", "sentinel", "cluster"]

_URL = re.compile(
    r"(?P<scheme>unix|rediss?(?:\+(?P<kind>sentinel|cluster))?)://"
    r"(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#]*)(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?"
)
_NODE = re.compile(r"(?:\[(?P<v6>[\w:.%]+)\]|(?P<name>[\w.-]*))(?::(?P<port>[0-9]{1,5}))?")
_URL_HELP = (
    "a Redis URL looks like redis://host:6379, rediss://host:6379, unix:///path, "
    "redis+sentinel://host:26379,host:26379/name or redis+cluster://host:6379,host:6379, "
    "with any of / ? # & % in a password percent-encoded"
)
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
)
_OPTIONS = (
    *("namespace", "db", "username", "password", "client_name", "outage_timeout"),
    *("sentinel_username", "sentinel_password", "wait_replicas", "wait_fsync", "wait_timeout"),
    *_TLS_OPTIONS,
)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
#: The default `outage_timeout` for a single server: enough for it to restart.
_RESTART_S = 10.0
#: The default with Sentinel or Cluster: enough for a failover under Redis's default settings.
_FAILOVER_S = 60.0


class Node(NamedTuple):
    #: A name, an address, or the path of a Unix socket.
    host: str
    port: int


@dataclass(frozen=True)
class Durability:
    """What `submit` waits for, beyond the master's memory."""

    replicas: int
    fsync: bool
    timeout_s: float


@dataclass(frozen=True, repr=False, eq=False)
class Address:
    """All that a Redis URL says."""

    url: str
    namespace: str
    kind: Kind
    #: The server; or the Sentinels; or some of the cluster's nodes.
    nodes: tuple[Node, ...]
    #: The name under which the Sentinels know the master.
    service: str
    tls: bool
    #: The arguments of redis-py's connections to servers, and to Sentinels.
    options: Mapping[str, Any]
    sentinel_options: Mapping[str, Any]
    durability: Durability | None
    #: How long callers are kept waiting for a Redis that has gone.
    outage_timeout_s: float
    _redacted_url: str

    @classmethod
    def parse(cls, url: str) -> Self:
        """Raises `ValueError`, whose message never holds the URL: it may have a password."""
        if not (parts := _URL.fullmatch(url)):
            raise ValueError(_URL_HELP)
        kind = cast(Kind, parts["kind"] or ("unix" if parts["scheme"] == "unix" else "single"))
        tls = parts["scheme"].startswith("rediss")
        nodes, service, db = _parse_location(kind, parts["hosts"], parts["path"])
        query = _Query(parts["query"] or "", kind, tls)
        namespace = query.get("namespace", "batchline")
        if not is_safe_name(namespace):
            raise ValueError(f"the namespace {brief(namespace)} is not allowed; {NAME_RULE}")

        shared: dict[str, Any] = {name: query[name] for name in _TLS_OPTIONS if name in query}
        if "ssl_check_hostname" in shared:
            shared["ssl_check_hostname"] = query.truth("ssl_check_hostname")
        username, _, password = map(unquote, (parts["login"] or "").partition(":"))
        options = shared | {
            "username": username or query.get("username"),
            "password": password or query.get("password"),
            "client_name": query.get("client_name"),
            "db": query.count("db", db),
        }
        if options["db"] and kind == "cluster":
            raise ValueError("a cluster has only db 0; use ?namespace= to keep deployments apart")
        sentinel = shared | {n: query.get(f"sentinel_{n}") for n in ("username", "password")}

        replicas = query.count("wait_replicas", 0)
        fsync = query.truth("wait_fsync")
        durability = Durability(replicas, fsync, query.seconds("wait_timeout", 5.0, most=20))
        default_outage_s = _FAILOVER_S if kind in ("sentinel", "cluster") else _RESTART_S
        shown = f"{parts['scheme']}://{parts['hosts']}{parts['path']}"
        return cls(
            url=url,
            namespace=namespace,
            kind=kind,
            nodes=nodes,
            service=service,
            tls=tls,
            options=options,
            sentinel_options=sentinel,
            durability=durability if replicas or fsync else None,
            outage_timeout_s=query.seconds("outage_timeout", default_outage_s, most=300),
            _redacted_url=shown if namespace == "batchline" else f"{shown}?namespace={namespace}",
        )

    @classmethod
    def find(cls, url: str | None) -> Self:
        """The given URL, else the environment's, else that of a `serve` in this folder."""
        try:
            url = url or next(filter(None, map(os.environ.get, URL_VARIABLES)), None)
            return cls.parse(url or URL_FILE.read_text().strip())
        except FileNotFoundError:
            raise Unavailable(
                f"no server found: give a Redis URL, set ${URL_VARIABLE}, "
                "or run `batchline serve` in this folder"
            ) from None

    @property
    def has_password(self) -> bool:
        return bool(self.options["password"] or self.sentinel_options["password"])

    def __repr__(self) -> str:
        """The URL without its credentials, for logs and errors."""
        return self._redacted_url


def _parse_location(kind: Kind, hosts: str, path: str) -> tuple[tuple[Node, ...], str, int]:
    """The nodes, the Sentinels' name for the master, and the database."""
    if kind == "unix":
        if hosts or not path:
            raise ValueError(_URL_HELP)
        return (Node(unquote(path), 0),), "", 0
    nodes = []
    for text in hosts.split(","):
        node = _NODE.fullmatch(text)
        port = int(node["port"] or (26379 if kind == "sentinel" else 6379)) if node else 0
        if not node or not 0 < port < 2**16:
            raise ValueError(_URL_HELP)
        nodes.append(Node(unquote(node["v6"] or node["name"]) or "localhost", port))
    service, db = "", path.strip("/")
    if kind == "sentinel":
        service, _, db = db.partition("/")
    # An `@` here is the end of a password that has a slash in it.
    faulty = "@" in path or (db and not db.isdecimal()) or (kind == "sentinel" and not service)
    if faulty or (kind == "single" and len(nodes) > 1):
        raise ValueError(_URL_HELP)
    return tuple(nodes), unquote(service), int(db or 0)


class _Query(dict[str, str]):
    """A URL's options. Its methods raise `ValueError`."""

    def __init__(self, text: str, kind: Kind, tls: bool) -> None:
        super().__init__(parse_qsl(text, keep_blank_values=True))
        for name, value in list(self.items()):
            # The unknown name may be the tail of a password, so this message must not quote it.
            if name not in _OPTIONS and ("@" in text or "password=" in text):
                raise ValueError(f"the URL has an unknown option, or a cut password: {_URL_HELP}")
            if name not in _OPTIONS:
                raise ValueError(f"the URL has no option {brief(name)}; {suggest(name, _OPTIONS)}")
            if name.startswith("ssl_") and not tls:
                raise ValueError(f"the URL's option {name} needs rediss://")
            if name.startswith("sentinel_") and kind != "sentinel":
                raise ValueError(f"the URL's option {name} needs redis+sentinel://")
            if not value:
                del self[name]

    def count(self, name: str, default: int) -> int:
        if not self.get(name, "0").isdecimal():
            raise self._refusal(name, "a number")
        return int(self.get(name, default))

    def truth(self, name: str) -> bool:
        if (truth := _TRUTHS.get(self.get(name, "false").lower())) is None:
            raise self._refusal(name, "true or false")
        return truth

    def seconds(self, name: str, default: float, *, most: int) -> float:
        text = self.get(name, str(default))
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= most:
            raise self._refusal(name, f"a number of seconds above 0, and {most} at most")
        return float(text)

    def _refusal(self, name: str, expected: str) -> ValueError:
        return ValueError(f"the URL's {name} must be {expected}, not {brief(self[name])}")
