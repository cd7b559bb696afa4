"""What coordinators and workers say to each other. docs/wire-format.md has the table."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from ..core import wire
from ..core.errors import BatchlineError, Lethal, error_from_code
from ..core.messages import Request, Result, as_cost
from ..core.tensor import TensorLost
from .sharing import Loan


class Welcome(NamedTuple):
    """Asks an instance for its offer. Any steps that it was sent before have been taken back."""

    #: The address of the coordinator's arena.
    arena: Sequence[Any] | None = None


class Shares(NamedTuple):
    """The instance could open the coordinator's arena, so they are neighbours. See `Memory`."""

    arena: Sequence[Any]
    gpu: str
    reaches: Sequence[str]


class Release(NamedTuple):
    """Nothing will read these blocks again."""

    loans: Sequence[Loan]


class Offer(NamedTuple):
    model: str
    version: int
    #: Whether this instance takes the steps that name no version.
    is_default: bool
    batch_rows: int
    #: How many rows it may be sent and not yet have answered. 0 while it drains.
    credit_rows: int


#: Its id; if an instance has died while it held the step, the id that it had then, and else 0;
#: when its inputs were complete and its deadline, both on Redis's clock; the seconds that later
#: steps will need; the outputs that may stay on a GPU, or None if all must come as bytes; and the
#: request.
StepRequest: TypeAlias = tuple[
    int, int, float, float | None, float | None, Sequence[str] | None, Request
]


class Steps(NamedTuple):
    steps: list[StepRequest]


class Results(NamedTuple):
    results: list[tuple[int, Result]]


class Launched(NamedTuple):
    """These steps are streaming, and no longer count against the instance's credit."""

    steps: Sequence[int]


class Acks(NamedTuple):
    """For each step, how many of its responses have been taken."""

    counts: Sequence[tuple[int, int]]


class Goodbye(NamedTuple):
    """The instance is leaving, and has not started any step that it has not answered."""


Message: TypeAlias = (
    Welcome | Shares | Offer | Steps | Results | Launched | Acks | Release | Goodbye
)

_PLAIN: dict[str, Any] = {
    "welcome": Welcome,
    "shares": Shares,
    "release": Release,
    "offer": Offer,
    "launched": Launched,
    "acks": Acks,
    "goodbye": Goodbye,
}
#: Errors that a coordinator acts on, though their codes are those of others.
_SPECIAL_ERRORS = {kind.__name__: kind for kind in (Lethal, TensorLost)}


# Fields go by position: unlike the Redis format, this one is private, and it is the hotter one.
_request_fields = attrgetter(*(field.name for field in dataclasses.fields(Request)))
_other_fields = attrgetter("parameters", "version", "index", "final")


def encode(message: Message, pack: Callable[[object], bytes] = wire.pack) -> bytes:
    body: object = message
    if isinstance(message, Steps):
        body = [(step[:-1], _request_fields(step[-1])) for step in message.steps]
    elif isinstance(message, Results):
        body = [
            (i, r.outputs, r.error and _error_fields(r.error), r.cost, _other_fields(r))
            for i, r in message.results
        ]
    return pack((wire.FORMAT_VERSION, type(message).__name__.lower(), body))


def decode(frame: bytes, unpack: Callable[[bytes], Any] = wire.unpack) -> Message:
    """Raises `ValueError` for what another format version wrote, or nothing of ours."""
    try:
        version, kind, body = unpack(frame)
        if version != wire.FORMAT_VERSION:
            raise ValueError(f"it has format version {version}")
        if kind == "steps":
            return Steps([_step(*step) for step in body])
        if kind == "results":
            return Results([_result(*fields) for fields in body])
        message: Message = _PLAIN[kind](*body)
        return message
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(repr(error)) from None


def _error_fields(error: BatchlineError) -> tuple[str, str, str]:
    return (*wire.error_fields(error), type(error).__name__)


def _error(code: str, message: str, kind: str) -> BatchlineError:
    return (
        _SPECIAL_ERRORS[kind](message)
        if kind in _SPECIAL_ERRORS
        else error_from_code(code, message)
    )


def _step(header: Any, fields: Any) -> Any:
    request = Request(*fields)
    wire.trusted_tensors(request.inputs)
    return (*header, request)


def _result(step_id: int, outputs: Any, error: Any, cost: Any, others: Any) -> tuple[int, Result]:
    parameters, version, index, final = others
    tensors, raised = wire.trusted_tensors(outputs), error and _error(*error)
    return step_id, Result(tensors, raised, parameters, as_cost(cost), version, index, final)
