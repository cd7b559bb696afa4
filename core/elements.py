"""The data of a BYTES tensor: each element's length in four bytes, and then the element.

Each function that reads elements has its own loop, since a shared generator would double the cost.
Faults are raised as `ValueError`.
"""

import struct
from collections.abc import Iterable
from typing import TypeVar

from .names import brief

Data = TypeVar("Data", bytes, memoryview)

_LENGTH = struct.Struct("<I")
_pack_length, _length_at, _LENGTH_BYTES = _LENGTH.pack, _LENGTH.unpack_from, _LENGTH.size
_CUT_SHORT = "ends in the middle of a BYTES element"


def pack_elements(elements: Iterable[object]) -> bytes:
    parts: list[bytes | bytearray] = []
    try:
        for element in elements:
            if type(element) is bytes:
                pass
            elif isinstance(element, str):
                element = element.encode()
            elif not isinstance(element, bytes | bytearray):
                raise ValueError(f"holds {brief(element)}, but BYTES elements are bytes or str")
            parts.append(_pack_length(len(element)))
            parts.append(element)
    except UnicodeEncodeError as error:
        raise ValueError(f"holds text that UTF-8 cannot encode: {error}") from None
    return b"".join(parts)


def count_elements(data: bytes) -> int:
    """Checks data that anyone may have written, and allocates nothing."""
    count = end = 0
    last_start = len(data) - _LENGTH_BYTES
    while end <= last_start:
        end += _LENGTH_BYTES + _length_at(data, end)[0]
        count += 1
    if end != len(data):
        raise ValueError(_CUT_SHORT)
    return count


def unpack_elements(data: Data) -> list[Data]:
    """Copies out of `bytes`, or views of a `memoryview`."""
    elements, end, last_start = [], 0, len(data) - _LENGTH_BYTES
    while end <= last_start:
        start = end + _LENGTH_BYTES
        end = start + _length_at(data, end)[0]
        elements.append(data[start:end])
    if end != len(data):
        raise ValueError(_CUT_SHORT)
    return elements


def element_offsets(data: bytes, every: int) -> list[int]:
    """In data that has been checked, where each run of `every` elements starts, and the end."""
    offsets, end, size = [0], 0, len(data)
    while end < size:
        for _ in range(every):
            end += _LENGTH_BYTES + _length_at(data, end)[0]
        offsets.append(end)
    return offsets
