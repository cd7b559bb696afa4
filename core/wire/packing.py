"""What all messages share: the version, the limits, and MessagePack with its references."""

from collections.abc import Callable
from typing import Any, cast

import msgpack
import msgspec
from msgspec.msgpack import Ext

from ..datatypes import BYTES
from ..names import brief, is_safe_name
from ..stored import MAX_STORED_BYTES, MIN_STORED_BYTES, StoredData, is_object_id
from ..tensor import Resident, Tensor, typed_data_size, with_data

FORMAT_VERSION = 1
#: Half of what Redis takes in one argument by default; beyond that it just hangs up.
MAX_MESSAGE_BYTES = 256 * 2**20
#: The MessagePack extension type of a reference to a tensor's data in shared memory.
REFERENCE = 1
#: The extension type of a reference to a tensor's data in a payload store.
STORED = 2
#: From this size on, a reference costs less than sending a tensor through Redis and its log.
LENT_BYTES = 2**14
#: A consumer of any release puts this text in its error if it cannot read a reference. Clients look
#: for it, and then send the bytes instead, so it must not change.
NEEDS_BYTES = "needs binary data"


class Lent:
    """Stands for a tensor's data in a message that is to carry only this encoded `reference`."""

    def __init__(self, reference: bytes, size: int) -> None:
        self.reference = reference
        self._size = size

    def __len__(self) -> int:
        return self._size


def plain(value: object) -> object:
    """The encoder's hook: turns what it cannot pack into something it can. Raises `TensorLost`."""
    if isinstance(value, Resident):
        return value.read()
    if isinstance(value, Lent):
        return Ext(REFERENCE, value.reference)
    if isinstance(value, StoredData):
        return Ext(STORED, msgspec.msgpack.encode(value.fields()))
    if isinstance(value, str):  # A subclass, such as numpy's.
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"cannot pack {type(value).__name__}")


pack: Callable[[object], bytes] = msgspec.msgpack.Encoder(enc_hook=plain).encode
_decode_stored = msgspec.msgpack.Decoder(tuple[str, str, str, int, int]).decode


def unpack(payload: bytes | memoryview) -> Any:
    """Decode with no schema, giving arrays as tuples. msgpack can do that, and msgspec cannot."""
    return msgpack.unpackb(payload, use_list=False)


def decode_stored(encoded: bytes | memoryview) -> StoredData:
    """Raises `ValueError` unless it names a payload in a model's folder of its store."""
    try:
        reference = StoredData(*_decode_stored(encoded))
    except msgspec.DecodeError:
        raise ValueError(f"{NEEDS_BYTES}, not a reference that cannot be read") from None
    if not (is_safe_name(reference.model) and is_object_id(reference.id)):
        raise ValueError(f"refers to {brief(reference.name)}, which is not a payload's name")
    if not MIN_STORED_BYTES <= reference.size <= MAX_STORED_BYTES:
        raise ValueError(
            f"refers to {reference.size} bytes, but a stored tensor has from "
            f"{MIN_STORED_BYTES} to {MAX_STORED_BYTES}"
        )
    return reference


def checked_stored(tensor: Tensor, encoded: Ext) -> Tensor:
    """The tensor with a `StoredData` as its data. Raises `ValueError` unless the size fits."""
    datatype, shape, _ = tensor
    reference = decode_stored(bytes(encoded.data))
    size = typed_data_size(datatype, shape)  # For BYTES, only a lower bound.
    if reference.size < size or (reference.size > size and datatype != BYTES):
        raise ValueError(f"has {reference.size} bytes but {datatype} {list(shape)} needs {size}")
    return with_data(tensor, cast(bytes, reference))
