"""Decides whether an output is new, unfinished, finished or somebody else's, and finishes it.

An output's record is the hidden file `.OUT.run`, which has digests of its run's identity. Its
journal takes the rows as they are answered, and so tells a later run how many to skip.
"""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .destinations import Destination, LocalDestination
from .formats import OutputFormat
from .npz_output import tally_in_comment
from .rows import WAY_OUT, CannotRun, Contents, Identity, Journal, Row, Source, Tally
from .spool import Spool

#: A record's key for a random token, which differs at each fresh start. Release 0.1.0 wrote none.
_STARTED = "started"
#: A record's key for the finished output's stamp, rows and failed rows, or else `_PUBLISHING`.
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
        self._assemble = kind.assemble
        self._contents = contents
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


class OutputClaim(NamedTuple):
    record: dict[str, Any]
    #: The output's tally if an earlier run finished it. If not, `RunOutput` carries on.
    finished: Tally | None


@contextlib.contextmanager
def claim_output(
    destination: Destination, identity: Identity, source: Source, *, overwrite: bool
) -> Iterator[OutputClaim]:
    """Holds the output for this run, and decides whether it starts, resumes or is finished.

    Raises `CannotRun` if the output is another run's.
    """
    digests = {
        what: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
        for what, value in identity.items()
    }
    if not overwrite and destination.read_record() is None and destination.stamp():
        raise _foreign(destination)  # Before the claim, which would leave a record beside it.
    with destination.claim():
        text, stamp = destination.read_record(), destination.stamp()
        finished = None
        if overwrite or not (stamp or destination.has_journal()):
            # The old rows go first, so that a kill cannot leave them under the new run's name.
            destination.remove_output()
            destination.remove_journal()
            record: dict[str, Any] = digests | {_STARTED: secrets.token_hex(8)}
            destination.write_record(json.dumps(record))
        else:
            record = _earlier_record(destination, text, digests)
            # After a kill during `publish` the journal is whole, so the output is published again.
            if stamp and not destination.grows and record.get(_RESULT) is not _PUBLISHING:
                finished = _finished(destination, record, stamp, digests)
                destination.remove_journal()
            elif _STARTED not in record and not source.has_rows_of_first_release():
                raise CannotRun(
                    f"{destination} was begun by release 0.1.0, which counted this table's rows "
                    "differently, because of a title, a repeated header or stray quotes; "
                    f"run it with that release, or {WAY_OUT}"
                )
        yield OutputClaim(record, finished)


def _earlier_record(
    destination: Destination, text: str | None, digests: dict[str, str]
) -> dict[str, Any]:
    """Parses the record. Raises `CannotRun` unless it has these digests."""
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


def _finished(
    destination: Destination, record: dict[str, Any], stamp: str, digests: dict[str, str]
) -> Tally:
    """The tally of an output that this run finished. Raises `CannotRun` for any other output."""
    run = "".join(digests.values())  # As release 0.1.0 named it in a .npz.
    match record.get(_RESULT), destination:
        case [recorded, int(rows), int(failed)], _ if recorded == stamp:
            return Tally(rows, failed)
        case None, LocalDestination(path=path) if tally := tally_in_comment(path, run):
            return tally
    raise _foreign(destination)


def _foreign(destination: Destination) -> CannotRun:
    return CannotRun(f"{destination} exists, and this run did not write it; {WAY_OUT}")
