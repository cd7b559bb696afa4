"""The routes of one job that exists."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from ....broker.queue.job_records import JobState
from ....client.internals import result_of
from ....client.job_board import JobBoard
from ....client.jobs import AsyncJob
from ....client.response import carries_response
from ....core import wire
from ....core.messages import REPLY_JOB
from ....core.tensor import from_array
from ...calls import Call
from ...inference import Inference
from ...waits import Waits
from .. import infer_codec
from ..exchange import Exchange
from ..json_values import dump, plain
from ..replies import Reply, event, json_reply, tensor_reply
from ..routes import MODEL, NAME, Route
from .events import send_events
from .forms import JobForm, info_report, status_report
from .query import Query

_JOB = f"{MODEL}/jobs/{NAME}"


class _NamedJob(NamedTuple):
    """The job that a path names, as its caller may see it."""

    call: Call
    board: JobBoard
    job: AsyncJob

    async def look(self, responses: range = range(0)) -> JobState:
        """Raises `NotFound` for another tenant's job, in the words for one that does not exist."""
        state = await self.board.look(self.job.id, responses)
        if not self.call.caller.may_see(state.tenant):
            raise self.board.not_found(self.job.id)
        return state


class JobRoutes:
    """Fetches, follows, cancels, retries and deletes jobs. It keeps nothing: they are in Redis."""

    def __init__(self, inference: Inference, waits: Waits) -> None:
        self._inference, self._waits = inference, waits

    def routes(self) -> list[Route]:
        return [
            Route("GET HEAD", _JOB, self._get),
            Route("DELETE", _JOB, self._cancel),
            Route("GET", f"{_JOB}/events", self._events),
            Route("GET HEAD", f"{_JOB}/details", self._details),
            Route("POST", f"{_JOB}/cancel", self._cancel),
            Route("POST", f"{_JOB}/retry", self._retry),
            Route("POST", f"{_JOB}/delete", self._delete),
        ]

    async def _get(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "wait", "binary_data_output", "flat", lenient=True)
        flat, binary = query.boolean("flat"), query.boolean("binary_data_output")
        named, state = await self._find(exchange, query)
        call = named.call
        if flat and binary:
            raise call.invalid("a flat answer is all JSON, so it cannot have binary data")
        if (wait_s := query.seconds("wait")) is not None:
            async with self._waits.until(wait_s):
                while not state.finished:
                    state = await named.board.wait(call.id, range(0))
            state = await named.look()

        error = state.error
        result = None
        if error is None and state.finished and state.reply == REPLY_JOB:
            last = await named.look(range(state.count - 1, state.count))
            if (last.state, last.count) != (state.state, state.count):  # It has been retried.
                return await self._get(exchange)
            result = wire.decode_response(last.responses[0])[2]
            error = result.error
        report = status_report(call, state.state, error)
        if call.config.decoupled or state.count > 1:
            # A finished job's last entry may be only an error or an end marker, and not a response.
            ends_with_response = result is not None and carries_response(result)
            report["responses"] = state.count - state.finished + ends_with_response
        elif result is not None and error is None:
            form = JobForm.from_note(state.note).as_asked(flat, binary)
            return tensor_reply(form.encode(call, result, state.state))
        return json_reply(report)

    async def _events(self, exchange: Exchange) -> None:
        query = Query(exchange.target, "flat", lenient=True)
        last = query.last_event_id()
        named, state = await self._find(exchange, query)
        # Asking for a response raises if the job has a `reply_to`, while a status can still be
        # sent. A job with an error is not asked, since that error is to be sent as an event.
        if state.error is None:
            await named.look(range(1))
        form = JobForm.from_note(state.note).as_asked(query.boolean("flat"), binary=False)
        events = _response_events(named, form, 0 if last is None else last + 1)
        await send_events(exchange, self._waits, events, {"id": named.job.id})

    async def _details(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "binary_data_output")
        is_binary = bool(query.boolean("binary_data_output"))
        named, _ = await self._find(exchange, query)
        call, job = named.call, named.job
        details = await job.details()
        report = info_report(details.info) | {"model_name": job.model}
        parts: list[bytes] = []
        if details.inputs is not None:
            tensors = {name: from_array(array) for name, array in details.inputs.items()}
            report["inputs"], parts = infer_codec.describe_inputs(tensors, is_binary)
            report["parameters"] = {n: plain(v) for n, v in (details.parameters or {}).items()}
        if details.traceback and not call.caller.is_confined:  # It shows the model's source.
            report["traceback"] = details.traceback
        return tensor_reply([dump(report), *parts])

    async def _cancel(self, exchange: Exchange) -> Reply:
        """A job that has finished stays as it is, which the status shows."""
        named, _ = await self._find(exchange, Query(exchange.target, lenient=True))
        await named.job.cancel()
        return json_reply(status_report(named.call, (await named.look()).state))

    async def _retry(self, exchange: Exchange) -> Reply:
        named, _ = await self._find(exchange, Query(exchange.target))
        await named.job.retry()
        return json_reply(status_report(named.call, "queued"), 202)

    async def _delete(self, exchange: Exchange) -> Reply:
        named, _ = await self._find(exchange, Query(exchange.target))
        await named.job.delete()
        return json_reply({"id": named.job.id, "model_name": named.job.model, "deleted": True})

    async def _find(self, exchange: Exchange, query: Query) -> tuple[_NamedJob, JobState]:
        target = exchange.target
        call = await self._inference.open_for_reading(target.model, target.version, query.caller)
        call.id = target.name
        board = self._inference.board(call)
        named = _NamedJob(call, board, AsyncJob(board, target.name))
        return named, await named.look()


async def _response_events(
    named: _NamedJob, form: JobForm, start: int
) -> AsyncGenerator[bytes, None]:
    async with named.job.stream(start) as responses:
        async for response in responses:
            [data] = form.encode(named.call, result_of(response))
            yield event(data, index=response.index)
    yield event(dump({"id": named.job.id, "status": "succeeded"}), kind="end")
