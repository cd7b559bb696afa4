"""Writes tensors to a file that `numpy.load` reads without pickle."""

import zipfile
from collections.abc import Mapping

import numpy as np

from ..core.datatypes import BF16, BYTES
from ..core.errors import ConfigError
from ..core.tensor import Tensor, to_array

#: An `.npy` file holds neither of these. Fixed-width bytes drop any NULs at their end.
_STORED_AS = {BYTES: np.bytes_, BF16: np.float32}


def save_tensors(path: str, tensors: Mapping[str, Tensor]) -> None:
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, tensor in tensors.items():
                array = to_array(tensor)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array.astype(_STORED_AS.get(tensor.datatype, array.dtype)))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error}") from None
