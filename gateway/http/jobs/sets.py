"""The routes of a job set."""

import contextlib
import dataclasses
from collections.abc import AsyncGenerator

from ....broker.queue.set_records import SetProgress
from ....client.internals import result_of
from ....client.job_sets import AsyncJobSet, JobResult
from ....core.errors import InvalidRequest, Unavailable, Unsupported
from ... import statuses
from ...calls import Call
from ...inference import Inference
from ...waits import Waits
from ..exchange import Exchange
from ..json_values import dump
from ..replies import Reply, event, json_reply
from ..routes import MODEL, NAME, Route
from .events import send_events
from .forms import JobForm, Report, status_report
from .query import Query

_SET = f"{MODEL}/job_sets/{NAME}"


class JobSetRoutes:
    """Reports on job sets, and follows, cancels and retries them."""

    def __init__(self, inference: Inference, waits: Waits) -> None:
        self._inference, self._waits = inference, waits

    def routes(self) -> list[Route]:
        return [
            Route("GET HEAD", _SET, self._get),
            Route("GET", f"{_SET}/events", self._events),
            Route("POST", f"{_SET}/cancel", self._cancel),
            Route("POST", f"{_SET}/retry", self._retry),
        ]

    async def _get(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "wait")
        _, job_set = await self._find(exchange, query)
        if (wait_s := query.seconds("wait")) is not None:
            async with self._waits.until(wait_s):
                return json_reply(_progress_report(job_set, await job_set.wait()))
        return json_reply(_progress_report(job_set, await job_set.progress()))

    async def _events(self, exchange: Exchange) -> None:
        query = Query(exchange.target, "after", "flat")
        # A browser that reconnects sends its first URL again, so the header goes first.
        after = query.last_event_id() or query.integer("after", 0)
        call, job_set = await self._find(exchange, query)
        events = _result_events(call, job_set, after, query.boolean("flat"))
        await job_set.progress()  # Raises for an unknown set, while a 404 can still be sent.
        await send_events(exchange, self._waits, events, {"job_set": job_set.name})

    async def _cancel(self, exchange: Exchange) -> Reply:
        _, job_set = await self._find(exchange, Query(exchange.target))
        count = await job_set.cancel()
        return json_reply(_progress_report(job_set, await job_set.progress()) | {"changed": count})

    async def _retry(self, exchange: Exchange) -> Reply:
        _, job_set = await self._find(exchange, Query(exchange.target))
        async with self._waits.until(None):  # It waits for as long as the queue is full.
            count = await job_set.retry_failed()
            report = _progress_report(job_set, await job_set.progress())
            return json_reply(report | {"changed": count}, 202)
        raise Unavailable("the gateway is stopping; call again to retry the jobs that are left")

    async def _find(self, exchange: Exchange, query: Query) -> tuple[Call, AsyncJobSet]:
        """The set's methods raise `NotFound` if it is not the caller's to see."""
        target, caller = exchange.target, query.caller
        call = await self._inference.open_for_reading(target.model, target.version, caller)
        owner = caller.tenant if caller.is_confined else None
        return call, AsyncJobSet(self._inference.board(call), target.name, owner)


async def _result_events(
    call: Call, job_set: AsyncJobSet, after: int, flat: bool | None
) -> AsyncGenerator[bytes, None]:
    while True:
        async with contextlib.aclosing(job_set.pages(after)) as pages:
            async for page in pages:
                yield b"".join(event(_event_data(call, j, flat), index=j.position) for j in page)
                after = page[-1].position
        # The pages stop when the set ends, but a new job may have reopened it since.
        if (progress := await job_set.progress()).ended:
            yield event(dump(_progress_report(job_set, progress)), kind="end")
            return


def _event_data(call: Call, job: JobResult, flat: bool | None) -> bytes:
    """The data of one finished job's event.

    Outputs that an event cannot hold are reported as `omitted`. Raising would end the stream, and
    keep the reader from the later jobs.
    """
    call.id = job.id
    report = status_report(call, job.status, job.error)
    if job.error is not None:
        return dump(report)
    if call.config.decoupled:
        return dump(report | {"omitted": "its responses are in the job's own events"})
    try:
        form = JobForm.from_note(job.note).as_asked(flat, binary=False)
        return form.encode(call, result_of(job.response), job.status)[0]
    except (InvalidRequest, Unsupported) as error:
        return dump(report | {"omitted": statuses.message(error)})


def _progress_report(job_set: AsyncJobSet, progress: SetProgress) -> Report:
    about = {"job_set": job_set.name, "model_name": job_set.model, "total": progress.total}
    return about | dataclasses.asdict(progress)
