"""What coordinators and workers say to each other. docs/wire-format.md has the table."""

from typing import Any, NamedTuple, TypeAlias

from ..core import wire
from ..core.messages import Request, Result


class Welcome(NamedTuple):
    """Asks an instance for its offer."""


class Offer(NamedTuple):
    model: str
    version: int
    #: Whether this instance takes the steps that name no version.
    is_default: bool
    batch_rows: int
    #: How many rows it may be sent and not yet have answered. 0 while it drains.
    credit_rows: int


class StepRequest(NamedTuple):
    id: int
    #: 1 at first, and one more after each worker that died with it.
    attempt: int
    #: When its inputs were complete, and its deadline, both on Redis's clock.
    ready_s: float
    deadline_s: float | None
    request: Request


class Steps(NamedTuple):
    steps: list[StepRequest]


class Results(NamedTuple):
    results: list[tuple[int, Result]]


class Goodbye(NamedTuple):
    """The instance is leaving, and has not started any step that it has not answered."""


Message: TypeAlias = Welcome | Offer | Steps | Results | Goodbye

_PLAIN: dict[str, Any] = {"welcome": Welcome, "offer": Offer, "goodbye": Goodbye}


def encode(message: Message) -> bytes:
    body: object = message
    if isinstance(message, Steps):
        body = [(*step[:-1], wire.request_fields(step.request)) for step in message.steps]
    elif isinstance(message, Results):
        body = [(step_id, wire.result_fields(result)) for step_id, result in message.results]
    return wire.pack((wire.FORMAT_VERSION, type(message).__name__.lower(), body))


def decode(frame: bytes) -> Message:
    """Raises `ValueError` for what another format version wrote, or nothing of ours."""
    try:
        version, kind, body = wire.unpack(frame)
        if version != wire.FORMAT_VERSION:
            raise ValueError(f"it has format version {version}")
        if kind == "steps":
            return Steps(
                [
                    StepRequest(step_id, attempt, ready_s, deadline_s, wire.trusted_request(fields))
                    for step_id, attempt, ready_s, deadline_s, fields in body
                ]
            )
        if kind == "results":
            return Results([(step_id, wire.trusted_result(fields)) for step_id, fields in body])
        message: Message = _PLAIN[kind](*body)
        return message
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(repr(error)) from None
