"""The routes that take jobs: one, or many in a call."""

import asyncio
import dataclasses
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from ....client.channel import Channel
from ....client.job_options import JobOptions, job_options
from ....client.submit import Submission, submit
from ....core.errors import BatchlineError, InvalidRequest
from ....core.names import brief, suggest
from ... import statuses
from ...calls import Call
from ...inference import Inference
from ...statuses import TooLarge
from .. import infer_codec
from ..exchange import Exchange
from ..json_values import expect, load_object
from ..replies import Reply, compressible_json, json_reply
from ..routes import MODEL, Route
from .forms import JobForm, error_report, has_tensors
from .query import Query
from .storing import SubmitOutcome, prepare_channel, store_many

MAX_JOBS = 10_000
MAX_HOLD_S = 3600
#: These may be in the query, or members of the body.
_JOB_OPTIONS = ("job_set", "callback", "reply_to")
#: After checking this many jobs, a call yields to the event loop so that other requests are served.
_JOBS_A_TURN = 64
#: A request's timeout must be above 0, so `?deadline=0` becomes this.
_SHORTEST_DEADLINE_S = 1e-6


class SubmitRoutes:
    """Reads jobs in either form, and stores them."""

    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def routes(self) -> list[Route]:
        return [
            Route("POST", f"{MODEL}/jobs", self._submit, may_be_binary=True),
            Route("POST", f"{MODEL}/submit_many", self._submit_many),
        ]

    async def _submit(self, exchange: Exchange) -> Reply:
        query = Query(exchange.target, "deadline", *_JOB_OPTIONS, lenient=True)
        call = await self._open(exchange, query)
        with self._inference.counting_refusals(call):
            text, binary = exchange.take_body()
            if exchange.target.is_raw:
                options = _merged_options(query, {})
                form = JobForm(encoding=infer_codec.decode_raw(call, binary))
            else:
                members = load_object(text)
                options = _merged_options(query, _take_options(call, members))
                form = JobForm.decode(call, members, binary)
        fields = _request_fields(call, exchange)
        name = call.config.name
        options = dataclasses.replace(options, note=form.note)
        job_id = await submit(self._inference.board(call).channel, options, call.inputs, fields)
        location = f"/v2/models/{name}/jobs/{quote(job_id, safe='')}"
        return json_reply({"id": job_id, "model_name": name}, 202, {"Location": location})

    async def _submit_many(self, exchange: Exchange) -> Reply:
        """Every job is checked before any is stored, so a bad one leaves nothing behind."""
        query = Query(exchange.target, "deadline", *_JOB_OPTIONS, "hold")
        blank = await self._open(exchange, query)
        members = load_object(exchange.take_body()[0])
        items = _take_jobs(members)
        options = _merged_options(query, members)
        hold_s = query.seconds("hold") or 0
        if hold_s > MAX_HOLD_S or (hold_s and options.job_set is None):
            raise InvalidRequest(f"?hold= needs a job_set, and is at most {MAX_HOLD_S} seconds")

        channel = self._inference.board(blank).channel
        await prepare_channel(channel, options)
        submissions: dict[str, Submission] = {}
        for position, item in enumerate(items):
            call = replace(blank, options=dict(blank.options), inputs={}, outputs={})
            try:
                with self._inference.counting_refusals(call):
                    submission = _submission(call, channel, exchange, options, item)
                if submissions.setdefault(call.id, submission) is not submission:
                    raise InvalidRequest(f"an earlier job has the id {brief(call.id)} too")
            except BatchlineError as error:
                report = error_report(
                    error.within(f"nothing was stored, because of jobs[{position}]")
                )
                return json_reply(
                    report | {"stored": 0, "index": position}, statuses.http_status(error)
                )
            if position % _JOBS_A_TURN == _JOBS_A_TURN - 1:
                await asyncio.sleep(0)
        outcomes = await store_many(
            channel, list(submissions.values()), options, blank.caller.tenant or None, hold_s
        )
        return _outcomes_reply(channel.model, submissions.keys(), outcomes)

    async def _open(self, exchange: Exchange, query: Query) -> Call:
        target = exchange.target
        call = await self._inference.open(
            target.model, target.version, target.traceparent, query.caller
        )
        if (deadline_s := query.seconds("deadline")) is not None:
            call.options["timeout"] = max(deadline_s, _SHORTEST_DEADLINE_S)
        return call


def _outcomes_reply(model: str, job_ids: Iterable[str], outcomes: list[SubmitOutcome]) -> Reply:
    """The answer to `submit_many`. Its status is 202, or else that of the first error."""
    jobs = [
        {"id": job_id, "stored": outcome.is_stored} | error_report(outcome.error)
        for job_id, outcome in zip(job_ids, outcomes, strict=True)
    ]
    errors = [outcome.error for outcome in outcomes if outcome.error]
    report = {"model_name": model, "stored": len(jobs) - len(errors), "jobs": jobs}
    if not errors:
        return compressible_json(report, 202)
    summary = errors[0].within(f"{report['stored']} of {len(jobs)} jobs were stored")
    return compressible_json(error_report(summary) | report, statuses.http_status(summary))


def _take_jobs(members: dict[str, Any]) -> list[Any]:
    items: list[Any] = expect(members.pop("jobs", None), list, "'jobs'")
    if len(items) > MAX_JOBS:
        raise TooLarge(
            f"a call takes at most {MAX_JOBS:,} jobs, not {len(items):,}; none was stored"
        )
    for name in members:
        if name not in _JOB_OPTIONS:
            raise InvalidRequest(
                f"the body has no member {brief(name)}; {suggest(name, _JOB_OPTIONS)}"
            )
    return items


def _take_options(call: Call, members: dict[str, Any]) -> dict[str, Any]:
    """Remove the job options from a body. In a flat one, an input of the same name wins."""
    inputs = () if has_tensors(call, members) else call.config.inputs
    names = [name for name in _JOB_OPTIONS if name in members and name not in inputs]
    return {name: members.pop(name) for name in names}


def _merged_options(query: Query, members: dict[str, Any]) -> JobOptions:
    given: dict[str, str | None] = {}
    for name in _JOB_OPTIONS:
        given[name] = query.text(name)
        if (value := members.get(name)) is not None:
            if given[name] not in (None, value):
                raise InvalidRequest(f"the query and the body each give another {name}")
            given[name] = expect(value, str, repr(name))
    if given["reply_to"] is not None:
        query.caller.check_stream(given["reply_to"])
    return job_options(given["reply_to"], given["job_set"], given["callback"])


def _request_fields(call: Call, exchange: Exchange) -> dict[str, Any]:
    call.forward(exchange.target.forwarded)
    if call.extents:
        raise call.invalid("a job outlives its gateway, so no output can go to shared memory")
    if call.id in (".", ".."):
        raise call.invalid(f"a job cannot have the id {call.id!r}, which no URL could name")
    return call.fields()


def _submission(
    call: Call, channel: Channel, exchange: Exchange, options: JobOptions, item: object
) -> Submission:
    """One of many jobs. Raises `BatchlineError`."""
    members: dict[str, Any] = expect(item, dict, "a job")
    if shared := _take_options(call, members):
        raise InvalidRequest(f"{min(shared)} is for the whole call, and goes beside 'jobs'")
    form = JobForm.decode(call, members)
    if not call.id:
        raise InvalidRequest("each job needs an 'id', which makes the call safe to repeat")
    options = dataclasses.replace(options, note=form.note)
    return Submission(channel, options, call.inputs, _request_fields(call, exchange))
