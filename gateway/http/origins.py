"""Which web pages may call the gateway from a browser, and the headers that tell it so (CORS)."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from ...core.names import brief
from .heads import Head, HttpRefusal
from .replies import Reply, header_lines

_DEFAULT_PORTS = {"http": 80, "https": 443}
_VARY = b"Vary: Origin\r\n"
_PREFLIGHT_MAX_AGE_S = 600
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def parse_origin(text: str) -> str:
    """The origin as a browser spells it. Raises `ValueError`."""
    if "*" in text:
        raise ValueError(f"{brief(text)} has a wildcard; list each origin")
    try:
        url = urlsplit(text)
        host, port = (url.hostname or "").encode("idna").decode(), url.port
    except ValueError as error:
        raise ValueError(f"{brief(text)} is not an origin: {error}") from None
    has_more = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
    if has_more or not (url.scheme and host):
        raise ValueError(
            f"{brief(text)} is not an origin, which is like https://app.example.com, with no path"
        )
    origin = f"{url.scheme}://[{host}]" if ":" in host else f"{url.scheme}://{host}"
    return origin if port in (None, _DEFAULT_PORTS.get(url.scheme)) else f"{origin}:{port}"


class Origins:
    """The listed origins, as `parse_origin` gives them."""

    def __init__(self, listed: Iterable[str] = ()) -> None:
        #: The CORS header lines for each listed origin.
        self._grants = {
            origin: _VARY
            + header_lines(
                {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}
            )
            for origin in listed
        }

    def headers(self, head: Head) -> bytes:
        """The CORS header lines that every answer to this request must have."""
        return self._grants.get(head.headers.get("origin", ""), _VARY) if self._grants else b""

    def check(self, head: Head) -> None:
        """Raises `HttpRefusal` for another site's page, once any origin is listed.

        Leaving out the CORS headers would only hide the answer, since a browser sends a simple POST
        with no preflight. With no origin listed, all pass, as a proxy may be handling CORS.
        """
        headers = head.headers
        origin = headers.get("origin")
        if origin is None or not self._grants or origin in self._grants:
            return
        is_own_page = origin.partition("://")[2] == headers.get("host")
        if not (is_own_page or headers.get("sec-fetch-site") == "same-origin"):
            problem = f"the origin {brief(origin)} is not among the gateway's --cors-origin"
            raise HttpRefusal(403, problem)

    def preflight(self, head: Head) -> Reply | None:
        """The reply to a listed origin's CORS preflight, which has no token. Otherwise None."""
        headers = head.headers
        is_preflight = head.method == "OPTIONS" and "access-control-request-method" in headers
        if not is_preflight or headers.get("origin") not in self._grants:
            return None
        asked = headers.get("access-control-request-headers", "")
        granted = {
            "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
            "Access-Control-Allow-Headers": ", ".join(_HEADER_NAME.findall(asked)),
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
        }
        return Reply((), header_lines(granted))
