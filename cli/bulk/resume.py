"""Decides whether an output is new, unfinished, finished or somebody else's, and finishes it."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from .destinations import Destination, LocalDestination
from .formats import OutputFormat
from .npz_output import tally_in_comment
from .rows import WAY_OUT, CannotRun, Contents, Identity, Journal, Row, Tally
from .spool import Spool

#: In a record, unless release 0.1.0 wrote it: what tells this start from any other.
_STARTED = "started"
#: In a record: the output's stamp, rows and failed rows, or else `_PUBLISHING`.
_RESULT = "result"
#: A record's result while the output is being put in its place.
_PUBLISHING = True


class RunOutput:
    """The `Writer` of a run: its rows go to a journal, which `finish` makes the output."""

    def __init__(
        self,
        destination: Destination,
        record: dict[str, Any],
        kind: OutputFormat,
        contents: Contents,
    ) -> None:
        self._destination, self._record = destination, record
        self._assemble, self._contents = kind.assemble, contents
        self._file = file = destination.open_journal()
        self._journal: Journal = (
            kind.append(file, str(destination), contents) if kind.append else Spool(file)
        )
        self.tally = self._journal.tally

    def write(self, row: Row) -> None:
        self._journal.write(row)

    def flush(self, *, now: bool = False) -> None:
        self._destination.save(now=now)

    def finish(self, check_input: Callable[[], None]) -> None:
        """`check_input` is called once nothing more will be read from the input."""
        destination = self._destination
        destination.save(now=True)
        with contextlib.ExitStack() as stack:
            file = self._file
            if self._assemble and isinstance(self._journal, Spool):
                file = stack.enter_context(destination.open_draft())
                self._assemble(file, self._journal, self._contents)
            check_input()
            if destination.grows:
                return
            self._record_result(_PUBLISHING)
            destination.publish(file)
        self._record_result([destination.stamp(), self.tally.rows, self.tally.failed])
        destination.remove_journal()

    def _record_result(self, result: object) -> None:
        self._destination.write_record(json.dumps(self._record | {_RESULT: result}))


@contextlib.contextmanager
def open_output(
    destination: Destination,
    identity: Identity,
    kind: OutputFormat,
    contents: Contents,
    *,
    overwrite: bool,
) -> Iterator[RunOutput | Tally]:
    """A writer that carries on where this same run stopped, or the tally of a finished output."""
    digests = {
        what: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
        for what, value in identity.items()
    }
    if not overwrite and destination.read_record() is None and destination.stamp():
        raise _foreign(destination)  # Before the claim, which would leave a record beside it.
    with destination.claim():
        text, stamp = destination.read_record(), destination.stamp()
        if overwrite or not (stamp or destination.has_journal()):
            # The old rows go first, so that a kill cannot leave them under the new run's name.
            destination.remove_output()
            destination.remove_journal()
            record: dict[str, Any] = digests | {_STARTED: secrets.token_hex(8)}
            destination.write_record(json.dumps(record))
        else:
            record = _earlier_record(destination, text, digests)
            # A kill just before or after the output was put there leaves only that to do again.
            if stamp and not destination.grows and record.get(_RESULT) is not _PUBLISHING:
                tally = _finished(destination, record, stamp, "".join(digests.values()))
                destination.remove_journal()
                yield tally
                return
            if _STARTED not in record and not contents.source.has_rows_of_first_release():
                raise CannotRun(
                    f"{destination} was begun by release 0.1.0, which counted this table's rows "
                    "differently, because of a title, a repeated header or stray quotes; "
                    f"run it with that release, or {WAY_OUT}"
                )
        yield RunOutput(destination, record, kind, contents)


def _earlier_record(
    destination: Destination, text: str | None, digests: dict[str, str]
) -> dict[str, Any]:
    try:
        record = dict(json.loads(text or ""))
    except (ValueError, TypeError):
        raise _foreign(destination) from None
    if changed := [what for what, digest in digests.items() if record.get(what) != digest]:
        raise CannotRun(
            f"{destination} is from an earlier run, and {' and '.join(changed)} changed since; "
            f"{WAY_OUT}"
        )
    return record


def _finished(destination: Destination, record: dict[str, Any], stamp: str, run: str) -> Tally:
    match record.get(_RESULT), destination:
        case [recorded, int(rows), int(failed)], _ if recorded == stamp:
            return Tally(rows, failed)
        case None, LocalDestination(path=path) if tally := tally_in_comment(path, run):
            return tally
    raise _foreign(destination)


def _foreign(destination: Destination) -> CannotRun:
    return CannotRun(f"{destination} exists, and this run did not write it; {WAY_OUT}")
