"""Requests that could never be served, kept for a person to look at and send again."""

from dataclasses import dataclass

from ...core import wire
from ...core.messages import Request
from .. import lua
from ..connection.client import RedisClient, as_dict
from ..keys import entry_time_s, job_key
from .retention import retention_of


@dataclass(frozen=True)
class DeadLetter:
    model: str
    id: str
    error: str
    payload: bytes

    @property
    def time_s(self) -> float:
        return entry_time_s(self.id.encode())

    def request(self) -> Request | None:
        """None if what was queued is not a request."""
        try:
            return wire.decode_request(self.payload)
        except wire.MalformedRequest:
            return None


def read_dead_letter(
    broker: RedisClient, model: str, start: str, end: str = "+"
) -> DeadLetter | None:
    """The first dead letter in this range of ids. Only one is read, since each may be large."""
    for entry, flat in broker.call("XRANGE", broker.model_keys(model).dead, start, end, "COUNT", 1):
        fields = as_dict(flat)
        return DeadLetter(model, entry.decode(), fields[b"error"].decode(), fields[b"request"])
    return None


def has_dead_letters(broker: RedisClient, model: str) -> bool:
    return bool(broker.call("XLEN", broker.model_keys(model).dead))


def delete_dead_letter(broker: RedisClient, letter: DeadLetter) -> None:
    broker.call("XDEL", broker.model_keys(letter.model).dead, letter.id)


def forget_foreign_job(broker: RedisClient, model: str, request_id: str) -> None:
    """Delete the record of a failed job that came by a plain XADD, and so has no digest. Such a
    job cannot be retried, so it makes way for a new submission with its id.
    """
    keys, key = broker.model_keys(model), job_key(request_id)
    if not broker.call("HEXISTS", keys.job(key), "digest"):
        broker.run(lua.FORGET_JOB, keys.anchor, (key, "", retention_of(None), "failed"))
