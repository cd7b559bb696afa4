"""Moves tensors' bytes to a payload store and back, and checks what comes back."""

import functools
import secrets
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, cast

from msgspec import Struct

from ..core.datatypes import BYTES
from ..core.errors import Unavailable
from ..core.stored import MAX_STORED_BYTES, PayloadStore, StoredData, references
from ..core.tensor import Tensor, checked_tensor, with_data
from .store import ObjectMissing, Store

#: Stores are opened once, so that their connections are used again.
open_store = functools.lru_cache(maxsize=64)(Store)


class Parcel(Struct):
    """A tensor's bytes, on their way to the object that its reference names."""

    reference: StoredData
    data: bytes
    is_written: bool = False


def offload(
    tensors: Mapping[str, Tensor], store: PayloadStore, model: str
) -> tuple[dict[str, Tensor], list[Parcel]]:
    """Returns the tensors with a reference in place of each large one, and the parcels to write.

    The parcels share no memory that the caller could alter. Raises `ValueError` for a tensor of
    over `MAX_STORED_BYTES`.
    """
    referring = dict(tensors)
    parcels = []
    for name, tensor in tensors.items():
        if (size := len(tensor.data)) > MAX_STORED_BYTES:
            raise ValueError(f"{name!r} has {size} bytes but the limit is {MAX_STORED_BYTES}")
        if size >= store.threshold_bytes:
            data = bytes(tensor.data)
            reference = StoredData(store.url, model, secrets.token_hex(16), size, zlib.crc32(data))
            referring[name] = with_data(tensor, cast(Any, reference))
            parcels.append(Parcel(reference, data))
    return referring, parcels


def with_parcels(tensors: Mapping[str, Tensor], parcels: Iterable[Parcel]) -> dict[str, Tensor]:
    """The tensors as they were before `offload`."""
    data = {parcel.reference.id: parcel.data for parcel in parcels}
    return dict(tensors) | {
        name: with_data(tensors[name], data[reference.id])
        for name, reference in references(tensors)
    }


def write_parcel(parcel: Parcel) -> None:
    """Raises `StoreError`."""
    open_store(parcel.reference.store).write(parcel.reference.name, parcel.data)
    parcel.is_written = True


def fetch(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors with their bytes in place of their references.

    Raises `Unavailable` if an object is missing or altered, and `StoreError` for other failures.
    """
    return dict(tensors) | {
        name: _fetch_one(tensors[name], reference) for name, reference in references(tensors)
    }


def _fetch_one(tensor: Tensor, reference: StoredData) -> Tensor:
    try:
        data = open_store(reference.store).read_sized(reference.name, reference.size)
    except ObjectMissing:
        raise Unavailable(f"the object {reference.url} is missing") from None
    if data is None or zlib.crc32(data) != reference.checksum:
        what = "size" if data is None else "checksum"
        raise Unavailable(f"the object {reference.url} has been altered: it has another {what}")
    if tensor.datatype != BYTES:
        return with_data(tensor, data)
    try:
        return checked_tensor(BYTES, tensor.shape, bytes(data))
    except ValueError as error:
        raise Unavailable(f"the object {reference.url} {error}") from None
