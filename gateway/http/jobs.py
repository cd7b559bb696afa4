"""The HTTP routes of jobs, which outlive the connection, and the gateway, that submitted them."""

import json
import math
from urllib.parse import quote

from aiohttp import web

from ...broker.queue.job_records import JobState
from ...client.jobs import AsyncJob
from ...client.requests import request_options
from ...client.submit import submit
from ...core import wire
from ...core.errors import BatchlineError, InvalidRequest
from ...core.messages import REPLY_JOB
from ...core.names import brief
from .. import statuses
from ..calls import Call
from ..inference import Inference
from ..waits import Waits
from . import infer_codec
from .base import (
    MODEL_PATHS,
    event,
    event_stream,
    json_response,
    kept_alive,
    model_of,
    tensor_response,
)
from .infer_codec import Encoding
from .inference import InferenceRoutes
from .json_values import dump


class JobRoutes:
    """Submits, fetches, follows and cancels jobs. It keeps nothing: they are all in Redis."""

    def __init__(
        self, inference: Inference, inference_routes: InferenceRoutes, waits: Waits
    ) -> None:
        self._inference, self._read_call = inference, inference_routes.read_call
        self._waits = waits

    def routes(self) -> list[web.RouteDef]:
        return [
            route
            for path in MODEL_PATHS
            for route in (
                web.post(path + "/jobs", self._submit),
                web.get(path + "/jobs/{id:[^/]+}", self._get),
                web.delete(path + "/jobs/{id:[^/]+}", self._cancel),
                web.get(path + "/jobs/{id:[^/]+}/events", self._events, allow_head=False),
            )
        ]

    async def _submit(self, request: web.Request) -> web.Response:
        call, encoding = await self._read_call(request)
        if "deadline" in request.query:
            call.options["timeout"] = max(_seconds(request, "deadline"), 1e-6)
        if call.id in (".", ".."):
            raise call.invalid(f"a job cannot have the id {call.id!r}, which no URL could name")
        note = json.dumps([call.outputs, encoding.default, encoding.outputs])
        board, name = self._inference.board(call), call.config.name
        fields = request_options(name, call.options)
        job_id = await submit(board.channel, REPLY_JOB, call.inputs, fields, note)
        location = f"/v2/models/{name}/jobs/{quote(job_id, safe='')}"
        return json_response({"id": job_id, "model_name": name}, 202, {"Location": location})

    async def _get(self, request: web.Request) -> web.Response:
        call, job = await self._find(request)
        board = self._inference.board(call)
        state = await board.look(job.id)
        if "wait" in request.query:
            async with self._waits.until(_seconds(request, "wait")):
                while not state.finished:
                    state = await board.wait(job.id, range(0))
            state = await board.look(job.id)

        report: dict[str, object] = {"id": job.id, "status": state.state, "model_name": job.model}
        streams = call.config.decoupled or state.count > 1
        if streams:
            report["responses"] = state.count - state.finished
        if not state.finished or state.reply != REPLY_JOB:
            return json_response(report)
        [payload] = (await board.look(job.id, range(state.count - 1, state.count))).responses
        result = wire.decode_response(payload)[2]
        if result.error is not None:
            return json_response(report | _error_report(result.error))
        if streams:
            return json_response(report | {"responses": result.index + bool(result.outputs)})
        encoding = _as_submitted(call, state)
        if request.query.get("binary_data_output") == "true":
            encoding = Encoding(default=True)
        body = infer_codec.encode(call.answer(result), encoding, status=state.state)
        return await tensor_response(request, *body)

    async def _cancel(self, request: web.Request) -> web.Response:
        """A job that has finished stays as it is, which the status shows."""
        _, job = await self._find(request)
        await job.cancel()
        return json_response({"id": job.id, "status": await job.status(), "model_name": job.model})

    async def _events(self, request: web.Request) -> web.StreamResponse:
        call, job = await self._find(request)
        last = request.headers.get("Last-Event-ID", "")
        if last and not (last.isascii() and last.isdecimal() and len(last) < 16):
            raise InvalidRequest(f"Last-Event-ID must be the id of an event, not {brief(last)}")
        _as_submitted(call, await self._inference.board(call).look(job.id, range(1)))

        response = event_stream()
        await response.prepare(request)
        async with self._waits.until(None), kept_alive(response.write):
            try:
                async with job.stream(int(last) + 1 if last else 0) as responses:
                    async for item in responses:
                        data, _ = infer_codec.encode(call.answer(item._result), Encoding())
                        await response.write(event(data, index=item.index))
                ending = event(dump({"id": job.id, "status": "succeeded"}), kind="end")
            except BatchlineError as error:
                ending = event(dump({"id": job.id} | _error_report(error)), kind="error")
            await response.write(ending)
        return response

    async def _find(self, request: web.Request) -> tuple[Call, AsyncJob]:
        call = await self._inference.open_for_reading(*model_of(request))
        call.options["request_id"] = job_id = request.match_info["id"]
        request_options(call.config.name, call.options)
        return call, AsyncJob(self._inference.board(call), job_id)


def _as_submitted(call: Call, state: JobState) -> Encoding:
    """How the request wanted its outputs. A job from another kind of client has no such note."""
    if state.note is None:
        return Encoding()
    call.outputs, default, outputs = json.loads(state.note)
    return Encoding(default, outputs)


def _error_report(error: BatchlineError) -> dict[str, object]:
    return {"error": statuses.message(error), "code": error.code}


def _seconds(request: web.Request, name: str) -> float:
    try:
        seconds = float(text := request.query[name])
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise InvalidRequest(f"?{name}= must be a number of seconds, not {brief(text)}")
    return seconds
