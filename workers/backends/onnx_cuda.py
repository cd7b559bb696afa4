"""ONNX Runtime on a GPU: on the instance's stream, with inputs and outputs bound where they are."""

from typing import Any

import numpy as np
import onnxruntime

from ...core.errors import ConfigError
from ...core.tensor import Array

_PROVIDER = "CUDAExecutionProvider"
_DTYPES = {"float": "float32", "double": "float64"}


def session_settings(gpu: Any) -> dict[str, Any]:
    """The arguments of `InferenceSession` that put it on this `Gpu`'s compute stream."""
    if (needed := _cuda_major()) > gpu.cuda.driver_major:
        raise ConfigError(
            f"this ONNX Runtime was built for CUDA {needed}, but NVIDIA's driver runs only CUDA "
            f"{gpu.cuda.driver_major}; update the driver, or for CUDA 12 install Batchline with "
            "its `onnx-gpu-cuda12` extra in place of `onnx-gpu`"
        )
    onnxruntime.preload_dlls()  # Finds CUDA and cuDNN if they came as wheels.
    options = {"device_id": str(gpu.index), "user_compute_stream": str(gpu.cuda.compute.ptr)}
    return {"providers": [(_PROVIDER, options)], "enable_fallback": False}


def _cuda_major() -> int:
    """The CUDA that ONNX Runtime was built for. 0 for a build that does not say."""
    return int((onnxruntime.cuda_version or "0").partition(".")[0])


def require_cuda(session: Any) -> None:
    """Raises `ConfigError` if the session is on the CPU, and keeps it from moving there."""
    if _PROVIDER not in session.get_providers():  # ONNX Runtime only logs the failure.
        extra = "onnx-gpu-cuda12" if _cuda_major() == 12 else "onnx-gpu"
        raise ConfigError(
            f"ONNX Runtime could not start on the GPU; it needs CUDA {_cuda_major()} and "
            f"cuDNN, which come with Batchline's `{extra}` extra, and its own message above "
            "says which library is lacking"
        )
    session.disable_fallback()


class BoundSession:
    """Runs a session on arrays that are on the GPU, and leaves its outputs there."""

    def __init__(self, session: Any, gpu: Any) -> None:
        self._session, self._gpu = session, gpu
        self._options = onnxruntime.RunOptions()
        # There is no need to wait for a run: all that touches its outputs is on the same stream.
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def run(self, wanted: list[str], arrays: dict[str, Any]) -> list[Array]:
        binding, index = self._session.io_binding(), self._gpu.index
        for name, array in arrays.items():
            if isinstance(array, np.ndarray):
                binding.bind_cpu_input(name, array)
            else:
                binding.bind_input(name, "cuda", index, array.dtype, array.shape, array.data.ptr)
        for name in wanted:
            binding.bind_output(name, "cuda", index)
        self._session.run_with_iobinding(binding, self._options)
        return [self._array(value, (binding, arrays)) for value in binding.get_outputs()]

    def _array(self, value: Any, owners: object) -> Any:
        """An output as an array. One on the GPU is not copied, and keeps `owners` alive."""
        if value.device_name() != "cuda":
            return value.numpy()
        element = value.data_type().removeprefix("tensor(").removesuffix(")")
        shape, dtype = tuple(value.shape()), np.dtype(_DTYPES.get(element, element))
        if 0 in shape:
            return np.empty(shape, dtype)
        return self._gpu.cuda.wrap(value.data_ptr(), shape, dtype, (value, owners))
