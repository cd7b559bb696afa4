"""The options in the query of a job route."""

import difflib
import math
from urllib.parse import parse_qsl

from ....client.requests import Options
from ....core.errors import InvalidRequest
from ....core.names import brief
from ...callers import Caller
from ..exchange import Target

#: Every route refuses these if it does not take them, even with swapped letters or a suffix.
_ROUTE_OPTIONS = ("deadline", "wait", "binary_data_output")
#: The names that an unknown word is compared with, to catch a typo. They include the Python
#: client's options, which a caller may expect a route to take.
_KNOWN_OPTIONS = (
    *_ROUTE_OPTIONS,
    *sorted(Options.__optional_keys__),
    *("reply_to", "job_set", "callback", "start"),
)
#: The other routes' options. These are common words, so only an exact match is refused.
_OTHER_OPTIONS = ("after", "cursor", "flat", "hold", "limit", "newest_first", "status")
#: Likely wrong names for an option. A route that takes the option refuses them with a hint.
_SYNONYMS = {"state": "status", "set": "job_set", "next_cursor": "cursor", "offset": "cursor"}
_MAX_DIGITS = 16


class Query:
    """The query parameters of one request to a route that takes the options named in `taken`.

    A parameter that looks like a misspelt or misplaced option is refused, rather than dropped in
    silence. Any other unknown parameter is ignored, since proxies may add their own.

    Every route takes `tenant`, in place of the header. The methods raise `InvalidRequest`.
    A route that release 0.1.0 had is `lenient`: it goes on ignoring the later routes' options.
    """

    def __init__(self, target: Target, *taken: str, lenient: bool = False) -> None:
        self._headers = target.head.headers
        self._values: dict[str, str] = {}
        for word, value in parse_qsl(target.head.query, keep_blank_values=True):
            if word in taken or word == "tenant":
                if self._values.setdefault(word, value) != value:
                    raise InvalidRequest(f"?{word}= is given twice, but takes one value")
            elif meant := _option_meant_by(word.lower(), taken, lenient):
                hint = f"did you mean {meant!r}?"
                if meant not in (*taken, "tenant"):
                    hint = f"it takes {', '.join(taken) or 'none'}"
                raise InvalidRequest(f"this route has no option {brief(word)}; {hint}")
        self.caller: Caller = target.caller
        if tenant := self._values.get("tenant"):
            self.caller = self.caller.naming(tenant)

    def text(self, name: str) -> str | None:
        return self._values.get(name)

    def boolean(self, name: str) -> bool | None:
        if (text := self._values.get(name)) is None:
            return None
        if text.lower() not in ("true", "false"):
            raise InvalidRequest(f"?{name}= must be true or false, not {brief(text)}")
        return text.lower() == "true"

    def seconds(self, name: str) -> float | None:
        if (text := self._values.get(name)) is None:
            return None
        try:
            seconds = float(text)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < 1e9:
            raise InvalidRequest(f"?{name}= must be a number of seconds, not {brief(text)}")
        return seconds

    def integer(self, name: str, default: int) -> int:
        if (text := self._values.get(name)) is None:
            return default
        if not _is_number(text):
            raise InvalidRequest(f"?{name}= must be a whole number, not {brief(text)}")
        return int(text)

    def last_event_id(self) -> int | None:
        """Where a stream of events resumes."""
        if not (text := self._headers.get("last-event-id")):
            return None
        if not _is_number(text):
            raise InvalidRequest(f"Last-Event-ID must be the id of an event, not {brief(text)}")
        return int(text)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS


def _option_meant_by(word: str, taken: tuple[str, ...], lenient: bool) -> str | None:
    """The option that an unexpected query parameter was probably meant to be, if any."""
    if word in _OTHER_OPTIONS and not lenient:
        return word
    if (synonym := _SYNONYMS.get(word)) in taken:
        return synonym
    meant = difflib.get_close_matches(word, {*_KNOWN_OPTIONS, *taken}, n=1, cutoff=0.85)
    ours = (*_ROUTE_OPTIONS, *taken)
    # Swapped letters, as in `wiat`, or a unit, as in `wait_ms`.
    meant += (o for o in ours if sorted(word) == sorted(o) or word.startswith(f"{o}_"))
    return meant[0] if meant else None
