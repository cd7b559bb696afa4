"""Where Unix sockets go. Their paths hold only about a hundred bytes."""

import os
import tempfile
from pathlib import Path

MAX_SOCKET_PATH = 100
#: The bytes of that to keep for a folder in the temporary directory and a socket's name inside it.
_FOLDER_AND_SOCKET_BYTES = 35


def short_temporary_directory() -> Path:
    """$TMPDIR, unless it is so deep that a folder and a socket inside it would not fit."""
    usual = tempfile.gettempdir()
    fits = len(os.fsencode(usual)) + _FOLDER_AND_SOCKET_BYTES <= MAX_SOCKET_PATH
    return Path(usual if fits else "/tmp")


def private_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="batchline-", dir=short_temporary_directory()))
