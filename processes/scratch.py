"""Where Unix sockets go. Their paths hold only about a hundred bytes."""

import os
import tempfile
from pathlib import Path

MAX_SOCKET_PATH = 100


def short_temporary_directory() -> Path:
    """$TMPDIR, unless it is so deep that a folder and a socket inside it would not fit."""
    usual = tempfile.gettempdir()
    return Path(usual if len(os.fsencode(usual)) + 35 <= MAX_SOCKET_PATH else "/tmp")


def private_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="batchline-", dir=short_temporary_directory()))
