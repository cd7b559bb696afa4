"""Where a model's folder may lie."""

import os
from pathlib import Path

from ..core.messages import is_text


def path_problem(directory: Path) -> str | None:
    """Why a worker cannot use this path, if it cannot.

    It must be UTF-8, since messages between processes and the backends' libraries take it as text.
    """
    if is_text(str(directory)):
        return None
    shown = os.fsencode(directory).decode(errors="backslashreplace")
    return f"the path {shown} is not UTF-8, which a worker needs; rename or move the repository"
