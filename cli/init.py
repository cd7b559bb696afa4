"""`batchline init`."""

import shlex
import shutil
from pathlib import Path

from ..core.errors import ConfigError

_STARTER = Path(__file__).parent / "starter"


def write_starter(directory: Path) -> str:
    """Returns what to tell the user."""
    try:
        names = [path.name for path in directory.iterdir()] if directory.exists() else []
        if any(not name.startswith(".") and name != "lost+found" for name in names):
            raise ConfigError(f"{directory} is not empty; choose a new folder")
        for source in _STARTER.rglob("*"):
            if source.is_file() and "__pycache__" not in source.parts:
                target = directory / source.relative_to(_STARTER)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
    except OSError as error:
        raise ConfigError(f"cannot write {directory}: {error}") from None
    return (
        f"Wrote two models, softmax and best, and classify, an ensemble of them, to {directory}.\n"
        "Serve them, and call the ensemble from a second terminal in this folder:\n\n"
        f"    batchline serve {shlex.quote(str(directory))}\n"
        "    batchline infer classify 'SCORES=[[1, 2, 3]]'"
    )
