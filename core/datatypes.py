"""KServe's datatypes, under KServe's names, and their numpy counterparts."""

from typing import Any

import numpy as np

BYTES = "BYTES"
BF16 = "BF16"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    "UINT8": np.dtype("u1"),
    "UINT16": np.dtype("<u2"),
    "UINT32": np.dtype("<u4"),
    "UINT64": np.dtype("<u8"),
    "INT8": np.dtype("i1"),
    "INT16": np.dtype("<i2"),
    "INT32": np.dtype("<i4"),
    "INT64": np.dtype("<i8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    BYTES: np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in _DTYPES.items()}

#: Bytes in one element. For BYTES this is the least, which is its length prefix.
ITEM_SIZES = {name: dtype.itemsize for name, dtype in _DTYPES.items()} | {BF16: 2, BYTES: 4}


def numpy_dtype(datatype: str) -> np.dtype[Any]:
    if datatype == BF16:
        import ml_dtypes  # Few programs use BF16, and the others should not pay for the import.

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return _DTYPES[datatype]


def datatype_of(dtype: np.dtype[Any]) -> str | None:
    """The datatype that holds this dtype's values unchanged, if there is one."""
    if datatype := _DATATYPES.get(dtype):
        return datatype
    if dtype.kind in "SUT":
        return BYTES
    if dtype.name == "bfloat16":
        return BF16
    return _DATATYPES.get(dtype.newbyteorder("<"))


def from_config_name(name: str) -> str:
    """`TYPE_FP32` is FP32, and `TYPE_STRING` is BYTES."""
    return BYTES if name == "TYPE_STRING" else name.removeprefix("TYPE_")
