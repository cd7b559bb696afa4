"""Arrays as the commands print them."""

import base64
import codecs
import json
import math
import sys

import numpy as np

from ..core.tensor import Array


def is_utf8() -> bool:
    """Whether standard output can hold any text."""
    return codecs.lookup(sys.stdout.encoding).name == "utf-8"


def plain(array: Array) -> object:
    """Bytes that are not text become {"base64": ...}, and NaN and infinities become strings."""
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
