"""Which GPUs a backend can use here, and Triton's rules for giving them to instance groups."""

import functools
import importlib.util
import subprocess
import sys
from typing import NamedTuple

from ..core.config import Document
from .backends import CPU_ONLY, built_in_name
from .findings import Findings

_COUNT_GPUS = "import cupy; print(cupy.cuda.runtime.getDeviceCount())"
#: By backend: a script that prints 1 if its library can use CUDA, and the reason to give if not.
_CUDA_CHECKS = {
    "onnxruntime": (
        "import onnxruntime\n"
        "print(int('CUDAExecutionProvider' in onnxruntime.get_available_providers()))",
        "this ONNX Runtime has no CUDA; in place of `onnx`, install the `onnx-gpu` extra, "
        "or `onnx-gpu-cuda12` for CUDA 12",
    ),
    "pytorch": (
        "import torch; print(int(torch.cuda.is_available()))",
        "this PyTorch cannot use CUDA",
    ),
}
_TIMEOUT_S = 120


class Gpus(NamedTuple):
    number: int
    #: Why there are none.
    reason: str = ""


@functools.cache
def usable_gpus(backend: str = "") -> Gpus:
    """How many GPUs a backend can use, or with no backend, how many the machine has.

    A child process finds out, so that this one never initialises CUDA.
    """
    if built_in_name(backend) in CPU_ONLY:
        return Gpus(0, f"backend {backend!r} has no GPU support in Batchline")
    if importlib.util.find_spec("cupy") is None:
        return Gpus(0, "CuPy is not installed; it comes with the `cuda12` or `cuda13` extra")
    if not backend:
        return _run_script(_COUNT_GPUS, "CUDA finds no GPU")
    gpus = usable_gpus()
    if gpus.number and backend in _CUDA_CHECKS:
        library = _run_script(*_CUDA_CHECKS[backend])
        if not library.number:
            return library
    return gpus


def assign_gpus(document: Document, findings: Findings) -> None:
    """Decide each KIND_AUTO, and give each KIND_GPU group that names no GPUs all of them."""
    for index, group in enumerate(document["instance_group"]):
        field = f"instance_group[{index}]"
        kind, named = group["kind"], group["gpus"]
        if kind in ("KIND_CPU", "KIND_MODEL"):
            if named:
                findings.fault(f"{field}.gpus", f"instance_group is {kind}, so it cannot name gpus")
            continue
        gpus = usable_gpus(document["backend"])
        if kind == "KIND_AUTO" and shortage(group, document["backend"]):
            if not gpus.number and usable_gpus().number:
                findings.warn(field, f"it runs on the CPU, because {gpus.reason}")
            group.update(kind="KIND_CPU", gpus=[])
        else:
            group.update(kind="KIND_GPU", gpus=named or list(range(gpus.number)))


def shortage(group: Document, backend: str) -> str | None:
    """What keeps a group from running on the GPUs that it asks for."""
    gpus = usable_gpus(backend)
    if not gpus.number:
        return gpus.reason
    if absent := [gpu for gpu in group["gpus"] if gpu not in range(gpus.number)]:
        return f"there is no GPU {absent[0]}; this machine has {list(range(gpus.number))}"
    return None


def _run_script(program: str, if_none: str) -> Gpus:
    """Run a script that prints a number. `if_none` is the reason if it prints 0, or fails."""
    command = [sys.executable, "-P", "-c", program]
    try:
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Gpus(0, f"{if_none} ({error})")
    if run.returncode == 0 and (answer := run.stdout.split()[-1:]) and answer[0].isdecimal():
        return Gpus(int(answer[0]), if_none if answer == ["0"] else "")
    complaint = run.stderr.strip().rpartition("\n")[2] or f"status {run.returncode}"
    return Gpus(0, f"{if_none} ({complaint})")
