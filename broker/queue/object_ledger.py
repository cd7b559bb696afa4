"""Redis's record of a model's objects in payload stores. See scripts/sweep_objects.lua."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core import wire
from ...core.stored import StoredData, references
from .. import lua
from ..connection.async_client import AsyncRedisClient
from ..connection.client import RedisClient
from ..keys import ModelKeys

#: The `use` of an object that holds a request's input. For an output it is the request's `reply`.
INPUT = "input"
#: A verdict of `note_objects`: the object had no record or may be deleted, so it must be written.
NEW = b"new"
#: Another: the object is an output, and its job has ended.
OVER = b"over"

#: How long an object is spared for a writer that has fallen silent, besides the time to write it.
GRACE_S = 60.0
#: The rate by which that time is estimated.
_SLOWEST_BYTES_PER_S = 2**20
_NOTE, _SWEEP = lua.Script("note_objects"), lua.Script("sweep_objects")


class ObjectNote(NamedTuple):
    reference: StoredData
    job_key: str
    use: str


def writing_s(notes: Iterable[ObjectNote]) -> float:
    """For how long to spare objects that are about to be written."""
    return GRACE_S + sum(note.reference.size for note in notes) / _SLOWEST_BYTES_PER_S


def note_objects(
    broker: RedisClient, keys: ModelKeys, notes: Sequence[ObjectNote], spared_s: float
) -> list[bytes]:
    """Record objects, and spare them from sweeps for `spared_s`. Returns a verdict on each."""
    return list(broker.run(_NOTE, keys.anchor, _arguments(notes, spared_s)))


async def note_objects_async(
    broker: AsyncRedisClient, keys: ModelKeys, notes: Sequence[ObjectNote], spared_s: float
) -> list[bytes]:
    return list(
        await broker.run(_NOTE, keys.anchor, _arguments(notes, spared_s), is_idempotent=True)
    )


def find_unneeded(
    broker: RedisClient, keys: ModelKeys, most: int
) -> tuple[int, list[tuple[str, str]]]:
    """How many objects were due for a look, and the id and the store of each that is to go."""
    looked_at, doomed = broker.run(_SWEEP, keys.anchor, (most,))
    return looked_at, [(name.decode(), store.decode()) for name, store in doomed]


def forget_objects(broker: RedisClient, keys: ModelKeys, deleted: Sequence[str]) -> None:
    broker.run(_SWEEP, keys.anchor, (0, *deleted))


def has_objects(broker: RedisClient, model: str) -> bool:
    return bool(broker.call("EXISTS", broker.model_keys(model).objects))


def stored_ids(request: bytes) -> list[str]:
    """The objects that an encoded request refers to."""
    try:
        return [reference.id for _, reference in references(wire.decode_request(request).inputs)]
    except wire.MalformedRequest:
        return []


def _arguments(notes: Sequence[ObjectNote], spared_s: float) -> list[lua.Argument]:
    arguments: list[lua.Argument] = [math.ceil(spared_s * 1000)]
    for reference, job_key, use in notes:
        arguments += reference.id, reference.store, job_key, use
    return arguments
