"""A model's files that came with a call to load it. Redis has them while that order stands."""

import secrets
from collections.abc import Iterable
from pathlib import PurePosixPath

import msgspec

from ...core import wire
from ...core.errors import InvalidRequest
from ...core.names import brief
from ..connection.client import RedisClient

_MAX_PATH_CHARACTERS = 1024


class Upload(msgspec.Struct):
    """Raises `InvalidRequest` unless every file stays inside the model's folder."""

    #: In Triton's JSON form.
    config: str
    #: By path within the model's folder.
    files: dict[str, bytes]

    def __post_init__(self) -> None:
        for path in self.files:
            if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
                raise InvalidRequest(
                    f"the file {brief(path)} must have a plain path inside the model's folder, "
                    "such as 1/model.onnx"
                )
            is_too_long = len(path) > _MAX_PATH_CHARACTERS
            if is_too_long or not self.files.keys().isdisjoint(_folders_of(path)):
                raise InvalidRequest(f"the path {brief(path)} is too long, or leads through a file")
        if sum(map(len, self.files.values())) > wire.MAX_MESSAGE_BYTES:
            raise InvalidRequest(f"a load's files may have {wire.MAX_MESSAGE_BYTES:,} bytes in all")


def store_upload(broker: RedisClient, upload: Upload) -> str:
    """Returns the name to read it by."""
    name = secrets.token_hex(8)
    broker.call("HSET", broker.registry_keys.uploads, name, wire.pack(upload))
    return name


def read_upload(broker: RedisClient, name: str) -> Upload | None:
    packed = broker.call("HGET", broker.registry_keys.uploads, name)
    return msgspec.msgpack.decode(packed, type=Upload) if packed else None


def delete_upload(broker: RedisClient, name: str) -> None:
    broker.call("HDEL", broker.registry_keys.uploads, name)


def _folders_of(path: str) -> Iterable[str]:
    return map(str, PurePosixPath(path).parents)
