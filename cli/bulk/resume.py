"""Decides whether an output is new, unfinished, finished or somebody else's."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .jsonl_output import JsonLinesWriter
from .npz_output import NpzWriter, finished_tally, spool_of
from .rows import CannotRun, Identity, Tally, Writer

_WAY_OUT = "give --overwrite to start again, or another -o"


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


@contextlib.contextmanager
def open_output(path: Path, identity: Identity, *, overwrite: bool) -> Iterator[Writer | Tally]:
    """A writer that carries on where this same run stopped, or the tally of a finished .npz.

    A hidden file beside the output says which run it belongs to, and is that run's lock.
    """
    digests = {
        what: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
        for what, value in identity.items()
    }
    run = "".join(digests.values())
    files = [path, spool_of(path)] if is_npz(path) else [path]
    record_path = path.with_name(f".{path.name}.run")
    if path.exists() and not overwrite and not record_path.exists():
        raise CannotRun(f"{path} exists, and this run did not write it; {_WAY_OUT}")
    with record_path.open("a+") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotRun(f"another run is writing {path}") from None
        if found := [file for file in files if file.exists() and not overwrite]:
            _check(found[0], record, digests)
        else:
            # The old rows go first, so that a kill cannot leave them under the new run's name.
            for file in files:
                file.unlink(missing_ok=True)
            record.truncate(0)
            record.write(json.dumps(digests))
            record.flush()
            os.fsync(record.fileno())

        if is_npz(path) and path.exists():
            if (tally := finished_tally(path, run)) is None:
                raise CannotRun(f"{path} exists, and this run did not write it; {_WAY_OUT}")
            spool_of(path).unlink(missing_ok=True)
            yield tally
        else:
            writer = NpzWriter(path, run) if is_npz(path) else JsonLinesWriter(path)
            with contextlib.closing(writer):
                yield writer


def _check(path: Path, record: IO[str], digests: dict[str, str]) -> None:
    record.seek(0)
    try:
        earlier = dict(json.load(record))
    except (ValueError, TypeError):
        raise CannotRun(f"{path} exists, and this run did not write it; {_WAY_OUT}") from None
    if changed := [what for what, digest in digests.items() if earlier.get(what) != digest]:
        raise CannotRun(
            f"{path} is from an earlier run, and {' and '.join(changed)} changed since; {_WAY_OUT}"
        )
