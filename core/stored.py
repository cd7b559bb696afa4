"""Tensors whose bytes lie in a payload store, while a reference to them travels."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from .tensor import Tensor

#: Smaller tensors always travel as bytes, so that a scheduler can read flags and shapes.
MIN_STORED_BYTES = 2**10
MAX_STORED_BYTES = 2 * 2**30

is_object_id = re.compile("[0-9a-f]{32}").fullmatch


class PayloadStore(NamedTuple):
    """Where one namespace's large tensors go, and from what size."""

    url: str
    threshold_bytes: Annotated[int, Meta(ge=MIN_STORED_BYTES)]


class StoredData:
    """Stands for a tensor's bytes, which are the object `<store>/<model>/<id>`."""

    __slots__ = ("checksum", "id", "model", "size", "store")

    def __init__(self, store: str, model: str, id: str, size: int, checksum: int) -> None:
        self.store = store
        self.model = model
        self.id = id
        self.size = size
        #: A CRC-32 of the bytes.
        self.checksum = checksum

    @property
    def name(self) -> str:
        return f"{self.model}/{self.id}"

    @property
    def url(self) -> str:
        return f"{self.store}/{self.name}"

    def fields(self) -> tuple[str, str, str, int, int]:
        return self.store, self.model, self.id, self.size, self.checksum

    def __len__(self) -> int:
        return self.size


def references(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, StoredData]]:
    """Those of the tensors that lie in a store, by name."""
    data: Any
    for name, (_, _, data) in tensors.items():
        if isinstance(data, StoredData):
            yield name, data


def has_references(tensors: Mapping[str, Tensor]) -> bool:
    data: Any
    for _, _, data in tensors.values():  # noqa: SIM110 (`any` is slower, on every request)
        if isinstance(data, StoredData):
            return True
    return False
