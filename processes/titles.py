"""The command line that `ps` shows to every user of the machine.

setproctitle would join the arguments into one, rename the process, and fail on any that is not
UTF-8. Here only the secret's bytes change.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

#: Among the fields of /proc/self/stat that follow the name: where the arguments start and end.
_ARGUMENTS = slice(45, 47)


def replace_in_title(secret: str, shown: str) -> None:
    """Overwrite `secret` with `shown`, cut or padded to its length, in what `ps` shows.

    This works only on Linux. `sys.argv` is a copy, and keeps the secret.
    """
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARGUMENTS])
        if 0 < start < end:
            old = os.fsencode(secret)
            new = os.fsencode(shown)[: len(old)].ljust(len(old), b"\0")
            title = ctypes.string_at(start, end - start).replace(old, new)
            ctypes.memmove(start, title, len(title))
