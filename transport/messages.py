"""What coordinators and workers say to each other. docs/wire-format.md has the table."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec

from ..core import wire
from ..core.errors import BatchlineError, Lethal, Postponed, error_from_code
from ..core.messages import Result
from ..core.tensor import TensorLost
from .arena import ArenaAddress
from .steps import StepRequest

#: A block, by its arena's name and its generation.
Loan: TypeAlias = tuple[str, int]


class _Message(msgspec.Struct, array_like=True, tag=str.lower):
    """Fields go by position: unlike the Redis format, this one is private, and busier."""


class Welcome(_Message):
    """Asks an instance for its offer. Any steps that it was sent before have been taken back."""

    #: The coordinator's own arena.
    arena: ArenaAddress | None = None


class Shares(_Message):
    """The instance could open the coordinator's arena, so they are neighbours. See `Memory`."""

    arena: ArenaAddress
    gpu: str
    reaches: Sequence[str]


class Release(_Message):
    """Nothing will read these blocks again."""

    loans: Sequence[Loan]


class Offer(_Message):
    model: str
    version: int
    #: Whether this instance takes the steps that name no version.
    is_default: bool
    #: How many rows to send it at a time: a batch, or if it has no batching, a series.
    batch_rows: int
    #: How many rows the instance may be sent and not yet have answered. 0 while it drains.
    credit_rows: int
    #: Whether a step may be a cohort of several requests.
    takes_cohorts: bool = False


class Steps(_Message):
    steps: list[StepRequest]


class Results(_Message):
    results: list[tuple[int, Result]]


class Launched(_Message):
    """These steps are streaming, and no longer count against the instance's credit."""

    steps: Sequence[int]


class Acks(_Message):
    """For each streaming step's id, how many of its responses the coordinator has taken."""

    counts: Sequence[tuple[int, int]]


class Goodbye(_Message):
    """The instance is leaving, and has not started any step that it has not answered."""


Message: TypeAlias = (
    Welcome | Shares | Offer | Steps | Results | Launched | Acks | Release | Goodbye
)

#: Errors that share a code with others, but that a coordinator must tell apart. They are decoded
#: by their class's name.
_SPECIAL_ERRORS = {kind.__name__: kind for kind in (Lethal, TensorLost)}


def encoder(plain: Callable[[object], object] = wire.plain) -> Callable[[Message], bytes]:
    """`plain` is given what MessagePack has no type for."""

    def convert(value: object) -> object:
        if isinstance(value, BatchlineError):
            return (*wire.error_fields(value), _kind_and_details(value))
        return plain(value)

    encode = msgspec.msgpack.Encoder(enc_hook=convert).encode
    return lambda message: encode((wire.FORMAT_VERSION, message))


def decoder(resolve: Callable[[int, memoryview], object] | None = None) -> Callable[[bytes], Any]:
    """`resolve` is given the extension types. Raises `ValueError` for a frame that is not ours."""
    frames = msgspec.msgpack.Decoder(tuple[int, Message], dec_hook=_decode_error, ext_hook=resolve)

    def decode(frame: bytes) -> Message:
        version, message = frames.decode(frame)
        if version != wire.FORMAT_VERSION:
            raise ValueError(f"it has format version {version}")
        return message

    return decode


def _kind_and_details(error: BatchlineError) -> str:
    """An error's third field: its class's name, then as JSON any traceback and retry terms.

    They share a field because release 0.1.0 reads exactly three, and ignores a kind that it does
    not know. It must still recognise the `_SPECIAL_ERRORS`, so those carry no details.
    """
    kind = type(error).__name__
    retry_terms = (error.after, error.max_attempts) if isinstance(error, Postponed) else ()
    if kind in _SPECIAL_ERRORS or not (error.traceback or retry_terms):
        return kind
    return f"{kind} {json.dumps([error.traceback, *retry_terms])}"


def _decode_error(_type: type, fields: Sequence[Any]) -> BatchlineError:
    code, message, kind_and_details = fields[:3]
    kind, _, details = kind_and_details.partition(" ")
    traceback, *retry_terms = json.loads(details) if details else [""]
    error: BatchlineError
    if kind == Postponed.__name__:
        error = Postponed(message, *retry_terms[:2])
    else:
        special = _SPECIAL_ERRORS.get(kind)
        error = special(message) if special else error_from_code(code, message)
    error.traceback = traceback
    return error
