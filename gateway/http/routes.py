"""Finds what a request's head asks for, and whether its caller may have that."""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from ...core.errors import InvalidRequest
from ..access import REFUSAL, Access
from ..forwarding import Forwarding
from .bodies import BodyForm, Limits, body_form
from .exchange import Handler, Target
from .heads import Head, HttpRefusal, parse_head
from .replies import error_reply

#: How a model's routes start, and how a route takes any other name.
MODEL = "/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[0-9]+))?"
NAME = "(?P<name>[^/]+)"

#: The body of a probe or of a refused request is read up to this size, to keep its connection.
_SKIPPED_BYTES = 2**16
_UNUSED = BodyForm(None, None, _SKIPPED_BYTES, "")
_REMEMBERED = 256


class Route(NamedTuple):
    #: Separated by spaces.
    methods: str
    #: A regular expression.
    path: str
    handler: Handler
    #: Binary tensors may follow the body's JSON.
    may_be_binary: bool = False
    #: Probes carry no token, and so may not make the gateway hold a body.
    needs_token: bool = True


class RouteTable:
    """Owns one port's routes, of which the first that fits is taken."""

    def __init__(
        self,
        routes: Iterable[Route],
        access: Access,
        limits: Limits,
        forwarding: Forwarding | None = None,
    ) -> None:
        self._routes = [(re.compile(route.path), route) for route in routes]
        self._access, self._limits, self._forwarding = access, limits, forwarding
        # A client sends the same head again and again, or at least the same path.
        self.target_of = functools.lru_cache(_REMEMBERED)(self._target_of)
        self._route_of = functools.lru_cache(_REMEMBERED)(self._find_route)

    def _target_of(self, text: bytes) -> Target:
        """Raises `HttpRefusal` if the head is so faulty that nothing after it can be read."""
        head = parse_head(text)
        route, names = self._route_of(head.method, head.path)
        if route.needs_token and not self._access.admits(head.headers.get("authorization")):
            route = _refusing(HttpRefusal(401, REFUSAL, {"WWW-Authenticate": "Bearer"}))
        form: BodyForm | InvalidRequest = _UNUSED
        if route.path and route.needs_token:
            try:
                form = body_form(head.headers, self._limits, route.may_be_binary)
            except InvalidRequest as error:
                form = error.with_traceback(None)
        most_bytes, is_compressed = _SKIPPED_BYTES, False
        if isinstance(form, BodyForm):
            most_bytes, is_compressed = form.most_bytes, form.coding is not None
        forwarded = self._forwarded(head)
        return Target(head, route.handler, *names, forwarded, form, most_bytes, is_compressed)

    def _forwarded(self, head: Head) -> dict[str, str]:
        if self._forwarding is None:
            return {}
        return self._forwarding.parameters(
            (name.decode(), value.strip().decode(errors="replace")) for name, value in head.fields
        )

    def _find_route(self, method: str, path: str) -> tuple[Route, tuple[str, str, str]]:
        allowed: list[str] = []
        for pattern, route in self._routes:
            if found := pattern.fullmatch(path):
                if method in route.methods.split():
                    parts = found.groupdict("")
                    model, name = unquote(parts.get("model", "")), unquote(parts.get("name", ""))
                    return route, (model, parts.get("version", ""), name)
                allowed += route.methods.split()
        asked = f"{method} {path[:200]}"
        refusal = HttpRefusal(404, f"Not Found: {asked}")
        if allowed:
            choices = ", ".join(sorted(set(allowed)))
            refusal = HttpRefusal(405, f"Method Not Allowed: {asked}", {"Allow": choices})
        return _refusing(refusal), ("", "", "")


def _refusing(refusal: HttpRefusal) -> Route:
    """A route with no path, which stands in for one that cannot be had."""
    reply = error_reply(refusal)
    return Route("", "", lambda _: reply)
