"""Jobs and callbacks as the commands print them.

Control characters are escaped, so that no caller's text can act on the terminal.
"""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeAlias

import click

from ...broker.callbacks.undelivered import UndeliveredCallback
from ...broker.queue.job_listing import JobInfo
from ...client.jobs import JobDetails
from ...core.errors import InvalidRequest
from ...core.tensor import Array, Tensor, from_array
from ..output import plain

Report: TypeAlias = dict[str, Any]
#: Each heading, with what makes its cell. None stands for nothing.
Columns: TypeAlias = Mapping[str, Callable[[Report], object]]

_SHOWN_ELEMENTS = 16
_SHOWN_CHARACTERS = 400
_SHOWN_PROBLEMS = 20
#: One long id must not push every other row's columns to the right.
_WIDEST_PADDING = 48


def printable(text: str) -> str:
    """On one line, with control characters spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _id(text: str) -> str:
    """In quotes where it could be taken for several columns, or for another id."""
    return text if text.isprintable() and not {" ", "'", '"'} & set(text) else repr(text)


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 3]}..."


def _time(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z") if moment else None


def _to_the_second(time: str | None) -> str | None:
    """Drops the milliseconds from what `_time` wrote."""
    return time and f"{time[:19]}Z"


JOB_COLUMNS: Columns = {
    "MODEL": lambda job: job["model"],
    "ID": lambda job: _id(job["id"]),
    "STATUS": lambda job: job["status"],
    "SET": lambda job: job["job_set"],
    "TENANT": lambda job: job["tenant"],
    "ATTEMPTS": lambda job: job["attempts"],
    "SUBMITTED": lambda job: _to_the_second(job["submitted"]),
    "FINISHED": lambda job: _to_the_second(job["finished"]),
    "ERROR": lambda job: job["error"] and _shortened(job["error"]["message"]),
}
CALLBACK_COLUMNS: Columns = {
    "MODEL": lambda callback: callback["model"],
    "ID": lambda callback: callback["id"],
    "STATUS": lambda callback: callback["status"],
    "EVENT": lambda callback: callback["type"],
    "OF": lambda callback: _id(callback["data"].get("id") or callback["data"]["job_set"]),
    "ENDED": lambda callback: _to_the_second(callback["timestamp"]),
    "ATTEMPTS": lambda callback: callback["attempts"],
    "URL": lambda callback: callback["url"],
    "ERROR": lambda callback: callback["error"],
}


def job_report(model: str, job: JobInfo) -> Report:
    return {
        "model": model,
        **{name: getattr(job, name) for name in ("id", "status", "job_set", "tenant", "attempts")},
        **{name: _time(getattr(job, name)) for name in ("submitted", "started", "finished")},
        "error": job.error and {"code": job.error.code, "message": str(job.error)},
    }


def callback_report(model: str, callback: UndeliveredCallback) -> Report:
    names = ("id", "status", "url", "type", "data", "attempts", "error")
    fields = {name: getattr(callback, name) for name in names}
    return {"model": model, **fields, "timestamp": _time(callback.timestamp)}


class Listing:
    """A table that is printed page by page, so a later page may have wider columns."""

    def __init__(self, columns: Columns, what: str, *, as_json: bool, limit: int | None) -> None:
        self._columns, self._what, self._as_json, self._limit = columns, what, as_json, limit
        self._widths: list[int] = []

    async def show(self, pages: AsyncIterator[list[Report]]) -> None:
        count = 0
        async for page in pages:
            room = None if self._limit is None else self._limit - count
            if page := page[:room]:
                click.echo("\n".join(map(json.dumps, page) if self._as_json else self._lines(page)))
                count += len(page)
            if count == self._limit:
                break
        if not count and not self._as_json:
            click.echo(f"no {self._what}", err=True)

    def _lines(self, page: Sequence[Report]) -> list[str]:
        rows = [[_cell(make(report)) for make in self._columns.values()] for report in page]
        if not self._widths:  # The first page gets the headings.
            rows = [list(self._columns), *rows]
            self._widths = [0] * len(self._columns)
        self._widths = [
            min(max(width, *map(len, cells)), _WIDEST_PADDING)
            for width, cells in zip(self._widths, zip(*rows, strict=True), strict=True)
        ]
        return ["  ".join(map(str.ljust, row, self._widths)).rstrip() for row in rows]


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def show_details(model: str, details: JobDetails, *, as_json: bool) -> None:
    job, report = details.info, job_report(model, details.info)
    if as_json:
        report |= {"parameters": details.parameters, "traceback": details.traceback, "inputs": None}
        if details.inputs is not None:
            report["inputs"] = {name: plain(array) for name, array in details.inputs.items()}
        click.echo(json.dumps(report))
        return
    fields = report | {
        "id": _id(job.id),
        "started": _time_after(job.started, job.submitted, "it was submitted"),
        "finished": _time_after(job.finished, job.started, "it started"),
        "error": job.error and f"{job.error.code}: {job.error}",
        "parameters": json.dumps(details.parameters) if details.parameters else None,
    }
    if details.inputs is None:
        fields["inputs"] = "no longer kept" if job.status == "failed" else "kept only if it fails"
    lines = [f"{name:<11} {_cell(value)}" for name, value in fields.items() if value is not None]
    for name, array in (details.inputs or {}).items():
        lines.append(f"{'input':<11} {printable(f'{name} {_glimpse(array)}')}")
    if details.traceback:
        lines += ["", *map(printable, details.traceback.rstrip().split("\n"))]
    click.echo("\n".join(lines))


def _time_after(moment: datetime | None, earlier: datetime | None, event: str) -> str | None:
    if moment and earlier:
        return f"{_time(moment)}, {(moment - earlier).total_seconds():,.3f} s after {event}"
    return _time(moment)


def _glimpse(array: Array) -> str:
    first = json.dumps(plain(array.reshape(-1)[:_SHOWN_ELEMENTS]), ensure_ascii=False)[1:-1]
    rest = ", ..." if array.size > _SHOWN_ELEMENTS else ""
    return f"{from_array(array).datatype}{list(array.shape)}: {_shortened(first + rest)}"


def input_tensors(details: JobDetails) -> dict[str, Tensor]:
    if details.inputs is None:
        raise InvalidRequest("there are no inputs to save: only those of a failed job are kept")
    return {name: from_array(array) for name, array in details.inputs.items()}


def show_outcome(done: str, count: int, problems: Sequence[str], *, as_json: bool) -> None:
    """Exits with status 1 if there are problems."""
    click.echo(json.dumps({done: count}) if as_json else f"{done} {count:,}")
    for problem in problems[:_SHOWN_PROBLEMS]:
        click.echo(printable(problem), err=True)
    if len(problems) > _SHOWN_PROBLEMS:
        click.echo(f"and {len(problems) - _SHOWN_PROBLEMS:,} more were not {done}", err=True)
    if problems:
        raise click.exceptions.Exit(1)
