"""Arrays as the commands print them."""

import base64
import math

import numpy as np

from ..core.tensor import Array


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
    number = float(text := str(value))  # By way of its text, FP32's 0.1 stays 0.1.
    return number if math.isfinite(number) else text
