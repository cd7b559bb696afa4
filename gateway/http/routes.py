"""Routing: matches a request's head to a route, and checks its origin and its token."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from ...core.errors import InvalidRequest
from .. import statuses
from ..access import TENANT_HEADER, Access
from ..callers import OPERATOR, Caller
from ..forwarding import Forwarding
from .bodies import BodyForm, Limits, body_form
from .common_heads import common_head, traceparent_of
from .exchange import ErrorForm, Handler, Target
from .heads import Head, HttpRefusal, header_fields, parse_head
from .origins import Origins
from .replies import Reply, error_reply

#: Pieces of a `Route.path`. Their groups become `Target.model`, `.version` and `.name`.
MODEL = "/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[0-9]+))?"
NAME = "(?P<name>[^/]+)"

#: The body of a probe or of a refused request is read up to this size, to keep its connection.
_SKIPPED_BYTES = 2**16
_SKIPPED_BODY = BodyForm(json_size=None, coding=None, max_bytes=_SKIPPED_BYTES, flag="")
_CACHE_SIZE = 256


class Route(NamedTuple):
    #: HTTP methods, separated by spaces: "GET HEAD".
    methods: str
    #: A regular expression.
    path: str
    handler: Handler
    #: Binary tensors may follow the body's JSON.
    may_be_binary: bool = False
    needs_token: bool = True
    #: False for a health probe or a refusal. Those need no token, so if their bodies were read,
    #: anyone could make the gateway hold a large one.
    reads_body: bool = True
    #: A tenant's token is refused.
    is_for_operator: bool = False
    #: The body is a file, and so has only the limit of a whole request. The handler starts before
    #: all of it has come, and calls `Exchange.read_upload`.
    is_upload: bool = False


class _RouteMatch(Struct, frozen=True, gc=False):
    """A path's route, and the values of the path's groups."""

    route: Route
    error_form: ErrorForm
    model: str = ""
    version: str = ""
    name: str = ""


class RouteTable:
    """Owns one port's routes, of which the first that fits is taken."""

    def __init__(
        self,
        routes: Iterable[Route],
        access: Access,
        limits: Limits,
        forwarding: Forwarding | None = None,
        origins: Iterable[str] = (),
        error_forms: Mapping[str, ErrorForm] | None = None,
    ) -> None:
        """`error_forms` maps a path prefix to its format of errors, where that is not KServe's."""
        self._origins = Origins(origins)
        self._error_forms = error_forms or {}
        self._routes = [(re.compile(route.path), route) for route in routes]
        self._access = access
        self._limits = limits
        self._forwarding = forwarding
        # Three caches, each tried when the one before misses. Their keys are the exact head, the
        # head without what varies between requests (see `common_head`), and the method and path.
        self.target_of = functools.lru_cache(_CACHE_SIZE)(self._target_of)
        self._common_target_of = functools.lru_cache(_CACHE_SIZE)(self._find_target)
        self._route_of = functools.lru_cache(_CACHE_SIZE)(self._find_route)

    def _target_of(self, text: bytes) -> Target:
        """Raises `HttpRefusal` if the head is so faulty that nothing after it can be read."""
        common, body_size = common_head(text)
        target = self._common_target_of(common)
        return replace(
            target,
            head=target.head if body_size is None else replace(target.head, body_size=body_size),
            traceparent=traceparent_of(text),
            forwarded=self._forwarded(text),
        )

    def _find_target(self, text: bytes) -> Target:
        """Parse, route and authorize a head. A refused one gets a handler that sends the error."""
        head = parse_head(text)
        matched = self._route_of(head.method, head.path)
        route, error_form = matched.route, matched.error_form
        caller = OPERATOR
        try:
            self._origins.check(head)
            if reply := self._origins.preflight(head):
                route = _fixed_reply_route(reply)
            elif route.needs_token:
                caller = self._caller(head, route)
        except HttpRefusal as refusal:
            route = _fixed_reply_route(error_form(refusal))
        form: BodyForm | InvalidRequest = _SKIPPED_BODY
        if route.reads_body:
            try:
                form = body_form(head.headers, self._limits, route.may_be_binary, route.is_upload)
            except InvalidRequest as error:
                form = error.with_traceback(None)
        max_bytes, is_compressed = _SKIPPED_BYTES, False
        if isinstance(form, BodyForm):
            max_bytes, is_compressed = form.max_bytes, form.coding is not None
        return Target(
            head,
            route.handler,
            matched.model,
            matched.version,
            matched.name,
            form,
            max_bytes,
            is_compressed,
            route.is_upload,
            caller,
            error_form,
            self._origins.headers(head),
        )

    def _caller(self, head: Head, route: Route) -> Caller:
        """Who sent the request. Raises `HttpRefusal` if they may not use the route."""
        headers = head.headers
        try:
            caller = self._access.caller(headers.get("authorization"), headers.get(TENANT_HEADER))
            if route.is_for_operator:
                caller.require_operator()
        except InvalidRequest as error:
            status = statuses.http_status(error)
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            raise HttpRefusal(status, statuses.message(error), challenge) from None
        return caller

    def _forwarded(self, text: bytes) -> dict[str, str]:
        if self._forwarding is None:
            return {}
        fields = header_fields(text)
        return self._forwarding.parameters(
            (name.decode(), value.strip().decode(errors="replace")) for name, value in fields
        )

    def _find_route(self, method: str, path: str) -> _RouteMatch:
        forms = (form for start, form in self._error_forms.items() if path.startswith(start))
        error_form = next(forms, error_reply)
        allowed: list[str] = []
        for pattern, route in self._routes:
            if found := pattern.fullmatch(path):
                if method in route.methods.split():
                    parts = found.groupdict("")
                    model, name = unquote(parts.get("model", "")), unquote(parts.get("name", ""))
                    return _RouteMatch(route, error_form, model, parts.get("version", ""), name)
                allowed += route.methods.split()
        asked = f"{method} {path[:200]}"
        refusal = HttpRefusal(404, f"Not Found: {asked}")
        if allowed:
            choices = ", ".join(sorted(set(allowed)))
            refusal = HttpRefusal(405, f"Method Not Allowed: {asked}", {"Allow": choices})
        return _RouteMatch(_fixed_reply_route(error_form(refusal)), error_form)


def _fixed_reply_route(reply: Reply) -> Route:
    """A route that always sends `reply`: a refusal, or the answer to a CORS preflight."""
    return Route("", "", lambda _: reply, reads_body=False)
