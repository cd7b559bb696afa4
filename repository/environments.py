"""`EXECUTION_ENV_PATH`: the Python environment that a model asks to run in."""

from pathlib import Path

from ..core.config import Document
from .backends import runs_python

PARAMETER = "EXECUTION_ENV_PATH"
_OWN_FOLDER = "$$TRITON_MODEL_DIRECTORY"


def environment_path(document: Document, model_directory: Path) -> Path | None:
    """A folder or an archive. None if the model runs in its worker's environment."""
    parameter = document["parameters"].get(PARAMETER) if runs_python(document) else None
    if not (parameter and (text := parameter["string_value"])):
        return None
    return Path(text.replace(_OWN_FOLDER, str(model_directory))).absolute()


def environment_problem(path: Path) -> str | None:
    """Why the environment cannot be used, as far as that shows without unpacking or running it."""
    if not path.exists():
        return f"{path} is missing"
    if path.is_dir() and not (path / "bin" / "python").exists():
        return f"{path} has no bin/python, or that is a link to nothing"
    return None
