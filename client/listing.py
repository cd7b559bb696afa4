"""Lists a model's jobs, a page at a time."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import get_args

from ..broker.queue.job_listing import JobInfo, JobStatus, read_listed, read_tickets
from ..core.errors import InvalidRequest
from ..core.names import brief, suggest
from .job_board import JobBoard
from .requests import checked_name

PAGE_JOBS, MAX_PAGE_JOBS = 100, 1000

_STATUSES = get_args(JobStatus)
#: A cursor is the submission time, in microseconds, of the last job of the page before.
_CURSOR_DIGITS = 16


@dataclass(frozen=True, slots=True)
class JobFilter:
    """Which jobs to list. None stands for any."""

    status: str | None = None
    job_set: str | None = None
    tenant: str | None = None

    def __post_init__(self) -> None:
        if self.status is not None and self.status not in _STATUSES:
            hint = suggest(str(self.status), _STATUSES)
            raise InvalidRequest(f"{brief(self.status)} is not a job's status; {hint}")
        for what, name in (("job set", self.job_set), ("tenant", self.tenant)):
            if name is not None:
                checked_name(what, name)


async def list_page(
    board: JobBoard,
    wanted: JobFilter,
    cursor: str | None = None,
    limit: int = PAGE_JOBS,
    *,
    newest_first: bool = False,
) -> tuple[list[JobInfo], str | None]:
    """Some jobs, and the cursor of the next page. A page that has one may still be short."""
    if not 1 <= limit <= MAX_PAGE_JOBS:
        raise InvalidRequest(f"a page's limit must be from 1 to {MAX_PAGE_JOBS}, not {limit}")
    if cursor is not None and not (
        len(cursor) == _CURSOR_DIGITS and cursor.isascii() and cursor.isdecimal()
    ):
        raise InvalidRequest(f"{brief(cursor)} is not the cursor of a page of jobs")
    broker, keys = board.channel.broker, board.channel.keys
    tickets = await read_tickets(
        broker,
        keys,
        await board.retention(),
        status=wanted.status,
        tenant=wanted.tenant,
        job_set=wanted.job_set,
        after_us=None if cursor is None else int(cursor),
        limit=limit + 1,  # The one more tells whether there is a next page.
        newest_first=newest_first,
    )
    listed = await read_listed(broker, keys, tickets[:limit])
    # A job may have changed its status between the two reads.
    jobs = [job for job in listed if wanted.status in (None, job.status)]
    if len(tickets) <= limit:
        return jobs, None
    return jobs, f"{tickets[limit - 1].submitted_us:0{_CURSOR_DIGITS}}"


async def job_pages(board: JobBoard, wanted: JobFilter) -> AsyncGenerator[list[JobInfo], None]:
    cursor = None
    while True:
        jobs, cursor = await list_page(board, wanted, cursor)
        if not jobs:
            await board.channel.config_watch.warn_if_unregistered("and no job was found")
        yield jobs
        if cursor is None:
            return
