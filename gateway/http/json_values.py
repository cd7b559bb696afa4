"""JSON as KServe uses it. What is written here is always valid JSON."""

import json
import math
import re
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from ...core.errors import InvalidRequest
from ...core.names import brief
from ..statuses import TooLarge

T = TypeVar("T")

#: The most arrays and objects in a request. Once parsed, an array takes some thirty times its
#: JSON's size in memory, and it takes far longer to parse than a number.
MAX_CONTAINERS = 2**21
#: JSON up to this size needs no count of its containers, since each takes at least two bytes.
_SAFE_BYTES = 2 * MAX_CONTAINERS

#: What an error message calls each type.
_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}
#: The same, by msgspec's names for them.
_KIND_NAMES = {
    "object": "an object",
    "array": "an array",
    "str": "a string",
    "int": "an integer",
    "float": "a number",
    "bool": "a boolean",
}
#: Two of msgspec's error messages, which `_in_plain_words` rewords.
_WRONG_KIND = re.compile(r"Expected `(\w+).*`, got `(\w+)` - at `\$\.(.*)`")
_MISSING = re.compile(r"Object missing required field `(\w+)`(?: - at `\$\.(.*)`)?")
_NEITHER_OPENING_NOR_QUOTE = bytes(set(range(256)) - set(b'[{"'))
_encode = msgspec.json.Encoder().encode
_ascii_encoder = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=msgspec.to_builtins
)


class ObjectReader(Generic[T]):
    """Reads a JSON object into a `msgspec.Struct`, which checks the kinds of its members."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(kind).decode

    def read(self, text: bytes) -> T:
        """Raises `InvalidRequest`."""
        if len(text) > _SAFE_BYTES:
            _limit_containers(text)
        try:
            return self._decode(text)
        except (ValueError, RecursionError):
            members = load_object(text)  # Slower, but accepts NaN and has better error messages.
        return self.convert(members)

    def convert(self, members: dict[str, Any]) -> T:
        """From an object that has been parsed. Raises `InvalidRequest`."""
        try:
            return msgspec.convert(members, self._kind)
        except ValueError as error:
            raise InvalidRequest(_in_plain_words(str(error))) from None


def load_object(text: bytes) -> dict[str, Any]:
    if len(text) > _SAFE_BYTES:
        _limit_containers(text)
    try:
        value = _load(text)
    except RecursionError:
        raise InvalidRequest("the JSON nests too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    return expect(value, dict, "the body")


def _limit_containers(text: bytes) -> None:
    """Raises `TooLarge` if the JSON has more than `MAX_CONTAINERS` arrays and objects.

    It counts the opening brackets that are outside of strings, far quicker than a parser could.
    """
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    marks = np.frombuffer(unescaped.translate(None, _NEITHER_OPENING_NOR_QUOTE), np.uint8)
    is_quote = marks == ord('"')
    # A mark is inside a string if an odd number of quotes comes before it.
    if np.count_nonzero(~(is_quote | np.logical_xor.accumulate(is_quote))) > MAX_CONTAINERS:
        raise TooLarge(
            f"the JSON has more than {MAX_CONTAINERS} arrays and objects; "
            "send a tensor's data as one flat array, or as binary data"
        )


def _in_plain_words(problem: str) -> str:
    if found := _WRONG_KIND.fullmatch(problem):
        wanted, given = (_KIND_NAMES.get(name, name) for name in found.groups()[:2])
        return f"{found[3]!r} must be {wanted}, but is {given}"
    if found := _MISSING.fullmatch(problem):
        return f"{repr(found[2]) if found[2] else 'the body'} has no {found[1]!r}"
    return f"the body is not a request: {problem}"


def _load(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:  # Python's own parser is slower, but takes NaN and says where a fault is.
        return json.loads(text)


def dump(value: object) -> bytes:
    """Encode as JSON, always in ASCII, so that no reader takes a character for a line break."""
    try:
        if (text := _encode(value)).isascii():
            return text
    except (TypeError, UnicodeEncodeError):
        pass
    return _ascii_encoder.encode(value).encode()


def expect(value: object, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        found = "missing" if value is None else _KINDS.get(type(value)) or brief(value)
        raise InvalidRequest(f"{what} must be {_KINDS[kind]}, but is {found}")
    return value


def member(parent: dict[str, Any], name: str, default: T) -> T:
    """An optional member, which must be of its default's kind."""
    value = parent.get(name)
    return default if value is None else expect(value, type(default), repr(name))


def plain(value: object) -> object:
    """The value as JSON can hold it: NaN and the infinities become strings."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
