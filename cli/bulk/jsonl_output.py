"""Writes results as JSON Lines. The file is its own record of how far a run came."""

import json
import os
import re
from pathlib import Path

from ..output import plain
from .rows import CannotRun, Row, Tally

_encode = json.JSONEncoder(ensure_ascii=False).encode
#: JSON lets these characters stand in a string, but some readers end a line at them.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class JsonLinesWriter:
    """Appends a line for each row to an output, after those that an earlier run left."""

    #: The names that an output cannot have.
    RESERVED = ("row", "error", "file")

    def __init__(self, path: Path) -> None:
        """Keeps the whole lines that are there, and drops a last one that was cut off."""
        self.tally = Tally()
        self._file = path.open("a+b")
        self._file.seek(0)
        kept_bytes = 0
        for line in self._file:
            start = b'{"row": %d' % self.tally.rows
            # After a power cut, a file may end in zeros.
            if not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)]):
                self._file.truncate(kept_bytes)
                break
            if not (line.startswith((start + b",", start + b"}")) and line.endswith(b"}\n")):
                self._file.close()
                raise CannotRun(
                    f"line {self.tally.rows + 1} of {path} is not as the earlier run left it; "
                    "give --overwrite to start again, or another -o"
                )
            # Inside a string the quotes would be escaped, so this can only be the member.
            self.tally.count(b', "error": ' in line)
            kept_bytes += len(line)

    def write(self, row: Row) -> None:
        members: dict[str, object] = {"row": row.number}
        if row.file is not None:
            members["file"] = row.file
        if row.error is not None:
            members["error"] = row.error
        members |= {name: plain(array) for name, array in row.outputs.items()}
        line = _encode(members)
        if not line.isascii():
            line = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
        self._file.write(f"{line}\n".encode())
        self.tally.count(row.error is not None)

    def flush(self) -> None:
        self._file.flush()

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
