"""Where a model's folder may lie."""

import os
from pathlib import Path

from ..core.messages import is_text


def path_problem(directory: Path) -> str | None:
    """Messages between processes, and the libraries that load models, take a path as text."""
    if is_text(str(directory)):
        return None
    shown = os.fsencode(directory).decode(errors="backslashreplace")
    return f"the path {shown} is not UTF-8, which a worker needs; rename or move the repository"
