"""Arrays as the commands print and save them."""

import base64
import codecs
import json
import math
import sys
import zipfile
from collections.abc import Mapping

import click
import numpy as np

from ..core.datatypes import BF16, BYTES
from ..core.errors import ConfigError
from ..core.tensor import Array, Tensor, to_array

#: What to save for the datatypes that `.npy` lacks. Fixed-width bytes drop any NULs at their end.
_STORED_AS = {BYTES: np.bytes_, BF16: np.float32}


def is_utf8() -> bool:
    """Whether standard output can hold any text."""
    return codecs.lookup(sys.stdout.encoding).name == "utf-8"


def plain(array: Array) -> object:
    """An array as lists and values that JSON can hold.

    Bytes that are not text become {"base64": ...}, and NaN and infinities become strings.
    """
    if array.dtype.kind in "biu":
        return array.tolist()
    elements = np.fromiter(map(_element, array.flat), object, array.size)
    return elements.reshape(array.shape).tolist()


def _element(value: object) -> object:
    if isinstance(value, np.ndarray):
        return plain(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    number = float(str(value))  # By way of its text, FP32's 0.1 stays 0.1.
    return number if math.isfinite(number) else json.dumps(number)


def save_tensors(path: str, tensors: Mapping[str, Tensor]) -> None:
    """As a file that `numpy.load` reads without pickle."""
    arrays = {}
    for name, tensor in tensors.items():
        array = to_array(tensor)
        arrays[name] = array.astype(_STORED_AS.get(tensor.datatype, array.dtype), copy=False)
        if tensor.datatype == BYTES and any(each.endswith(b"\0") for each in array.flat):
            arrays[f"{name}.lengths"] = np.vectorize(len)(array)
            advice = f"numpy drops the NULs that end {name!r}; {name}.lengths has the true lengths"
            click.echo(f"warning: {advice}", err=True)
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
