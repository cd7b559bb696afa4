"""Builds a callback's body from its id and the fields that Redis keeps for it."""

import json
from datetime import UTC, datetime
from typing import Any

#: A callback's id has the event's Unix time in milliseconds, and then a digest.
ID_PATTERN = r"msg_[0-9]{13}[0-9a-f]{16}"
_TIME_DIGITS = slice(4, 17)


def event_time(callback_id: str) -> datetime:
    """When the job or the set ended."""
    return datetime.fromtimestamp(int(callback_id[_TIME_DIGITS]) / 1000, UTC)


def event_data(model: str, stored: bytes) -> dict[str, Any]:
    """The body's `data`, from the JSON that a script has stored."""
    # The script may have cut an error's message short in the middle of a character.
    return {"model": model, **json.loads(stored.decode(errors="ignore"))}


def event_body(callback_id: str, event: str, data: dict[str, Any]) -> bytes:
    """The JSON to post, which is the same bytes at every attempt."""
    timestamp = event_time(callback_id).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    body = {"type": event, "timestamp": timestamp, "data": data}
    return json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
