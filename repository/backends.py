"""Which backends there are, and which one a model needs.

Instances import this module, so it must not import protobuf.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.config import Document
from ..core.names import is_safe_name, suggest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "batchline.backends"
#: Holds `--backend-directory`, so that each process of a worker, and a unit test, can find it.
DIRECTORY_VARIABLE = "BATCHLINE_BACKEND_DIRECTORY"
#: The `runtime` of a backend that Triton runs in Python.
PYTHON_RUNTIME = "model.py"

#: Each `model_type` of the `fil` backend, with the file that it implies.
FOREST_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
#: Each built-in backend, with the names that its model's file may have.
BUILT_IN = {
    "onnxruntime": ("model.onnx",),
    "pytorch": ("model.pt", "model.pt2"),
    "python": ("model.py",),
    "tensorflow": ("model.savedmodel",),
    "openvino": ("model.xml",),
    "fil": tuple(FOREST_FILES.values()),
}
#: Each platform's backend, and the file that it implies.
PLATFORMS = {
    "onnxruntime_onnx": ("onnxruntime", "model.onnx"),
    "pytorch_libtorch": ("pytorch", "model.pt"),
    "torch_aoti": ("pytorch", "model.pt2"),
    "tensorflow_savedmodel": ("tensorflow", "model.savedmodel"),
}
#: The module that a backend needs, and the extra that installs it.
LIBRARIES = {
    "onnxruntime": ("onnxruntime", "onnx"),
    "pytorch": ("torch", "torch"),
    "openvino": ("openvino", "openvino"),
    "fil": ("treelite", "fil"),
    "tensorflow": ("tensorflow", "tensorflow"),
}
#: The backends whose files declare their tensors, and so can complete a configuration.
SELF_DESCRIBING = ("onnxruntime", "openvino", "fil", "tensorflow")
CPU_ONLY = ("openvino", "fil", "tensorflow")
#: The only built-in backends that an installed backend of the same name replaces.
_REPLACEABLE = ("openvino", "fil", "tensorflow")

_NO_TENSORRT = (
    "serve the ONNX model that the engine was built from with backend 'onnxruntime', "
    "or call TensorRT from a Python model"
)
#: What to do in place of each backend or platform of Triton's that is not built in.
ALTERNATIVES = {
    "tensorrt": _NO_TENSORRT,
    "tensorrt_plan": _NO_TENSORRT,
    "tensorflow_graphdef": "convert the GraphDef to a SavedModel",
    "vllm": "pass a --backend-directory whose vllm/ has the files of Triton's vLLM backend",
    "tensorrtllm": "call TensorRT-LLM from a Python model",
    "dali": "call DALI from a Python model",
}
#: The files that imply an unsupported platform, each with that platform.
_REFUSED_FILES = {"model.plan": "tensorrt_plan", "model.graphdef": "tensorflow_graphdef"}


def installed_backends() -> dict[str, "EntryPoint"]:
    """Other packages' backends. This is slow, since it scans every installed distribution."""
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def built_in_name(backend: str) -> str:
    """This name, if Batchline's own backend is what runs its models. Otherwise empty."""
    is_replaced = backend in _REPLACEABLE and backend in installed_backends()
    return backend if backend in BUILT_IN and not is_replaced else ""


def directory_backends() -> list[str]:
    """The names of the Python-based backends in `--backend-directory`."""
    if not (directory := os.environ.get(DIRECTORY_VARIABLE)):
        return []
    files = sorted(Path(directory).absolute().glob(f"*/{PYTHON_RUNTIME}"))
    return [file.parent.name for file in files if is_safe_name(file.parent.name)]


def is_python_based(document: Document) -> bool:
    """Whether the model's code is its backend's `model.py`, in `--backend-directory`."""
    return document["runtime"] == PYTHON_RUNTIME and document["backend"] not in ("", *BUILT_IN)


def runs_python(document: Document) -> bool:
    return document["backend"] == "python" or is_python_based(document)


def file_to_load(document: Document, version_folder: Path) -> Path:
    """The model's own file, or the code of its Python-based backend."""
    if is_python_based(document):
        directory = Path(os.environ.get(DIRECTORY_VARIABLE, "")).absolute()
        return Path(directory, document["backend"], PYTHON_RUNTIME)
    return Path(version_folder, document["default_model_filename"])


def has_torch_runtime(document: Document) -> bool:
    """Whether the model is for the runtime that Triton's PyTorch backend has in Python."""
    return bool(document["backend"] == "pytorch" and document["runtime"] == PYTHON_RUNTIME)


def choose_backend(document: Document, version_folder: Path) -> None:
    """Fill in the backend, the platform and the model's file. Raises `ValueError`."""
    platform, filename = document["platform"], document["default_model_filename"]
    implied_backend, implied_file = PLATFORMS.get(platform, (platform, ""))
    backend = document["backend"] or implied_backend or _backend_of_file(filename, version_folder)
    ours = built_in_name(backend)
    if ours == "tensorflow" and _is_graphdef(platform, filename, version_folder):
        raise ValueError(f"a GraphDef is not supported; {ALTERNATIVES['tensorflow_graphdef']}")
    if backend not in BUILT_IN:
        _require_other_backend(document, backend)
    if runs_python(document):  # As in Triton, its platform is only a label.
        implied_file = ""
    elif implied_file and implied_backend != backend:
        raise ValueError(
            f"platform {platform!r} is for backend {implied_backend!r}, not {backend!r}"
        )

    platform = platform or next((p for p, (b, _) in PLATFORMS.items() if b == ours), "")
    document.update(backend=backend, platform=platform)
    if ours and not filename:
        names = _usual_filenames(document, implied_file)
        present = (name for name in names if (version_folder / name).exists())
        document["default_model_filename"] = next(present, names[0])


def _usual_filenames(document: Document, implied_file: str) -> list[str]:
    """The names that a built-in backend's file may have, best first."""
    backend = document["backend"]
    if has_torch_runtime(document):
        return ["model.py", "model.pt"]
    model_type = document["parameters"].get("model_type", {}).get("string_value", "").lower()
    if backend == "fil" and model_type in FOREST_FILES:
        return [FOREST_FILES[model_type]]
    return [name for name in (implied_file, *BUILT_IN[backend]) if name]


def _is_graphdef(platform: str, filename: str, version_folder: Path) -> bool:
    if platform or filename:
        return platform == "tensorflow_graphdef" or filename.endswith(".graphdef")
    saved_model, graphdef = version_folder / "model.savedmodel", version_folder / "model.graphdef"
    return graphdef.exists() and not saved_model.exists()


def _require_other_backend(document: Document, backend: str) -> None:
    """Raise `ValueError` unless the backend is in `--backend-directory` or is installed.

    For one in that directory, `runtime` is filled in as Triton does. `is_python_based` reads it.
    """
    if backend in (in_directory := directory_backends()):
        document["runtime"] = document["runtime"] or PYTHON_RUNTIME
    elif document["runtime"] == PYTHON_RUNTIME:
        raise ValueError(
            f"backend {backend!r} with runtime {PYTHON_RUNTIME!r} needs a --backend-directory "
            f"that has {backend}/{PYTHON_RUNTIME}"
        )
    elif backend not in (installed := installed_backends()):
        hint = ALTERNATIVES.get(backend) or suggest(backend, [*BUILT_IN, *in_directory, *installed])
        raise ValueError(f"backend {backend!r} is not supported; {hint}")


def _backend_of_file(filename: str, version_folder: Path) -> str:
    """Guess the backend of a model that names none. For a file that no backend here can load,
    such as model.plan, this is its platform, which the caller refuses. Raises `ValueError`.
    """
    # As in Triton, no file implies `fil`: any model may have a model.txt.
    backends = {name: b for b, names in BUILT_IN.items() if b != "fil" for name in names}
    for name, backend in backends.items():
        if name == f"model{Path(filename).suffix}":
            return backend
    for name, backend in backends.items():
        if (version_folder / name).exists():
            return backend
    # Triton's last resort is a model's name of the form `<name>.<backend>`.
    suffix = version_folder.parent.suffix.removeprefix(".")
    if suffix and (suffix in BUILT_IN or suffix in {*directory_backends(), *installed_backends()}):
        return suffix
    for name, platform in _REFUSED_FILES.items():
        if (version_folder / name).exists() or Path(filename).suffix == Path(name).suffix:
            return platform
    raise ValueError(
        f"no backend is configured, and {version_folder} has none of {', '.join(backends)}"
    )
