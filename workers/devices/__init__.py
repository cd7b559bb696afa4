"""Where an instance computes. CuPy is imported only by an instance that has a GPU."""

from ..spec import InstanceSpec
from .base import Device


def open_device(spec: InstanceSpec) -> Device:
    """Raises `ConfigError`."""
    if spec.gpu is None:
        return Device()
    from .gpu import Gpu

    return Gpu(spec.gpu, spec.cuda_ipc)
