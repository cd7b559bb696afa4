"""Runs one claimed batch to its end, resuming from whatever an earlier gateway has recorded."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from msgspec.structs import replace

from ...broker.openai.batches import BatchRecords, LeaseLost, LeaseStatus, StoredBatch
from ...broker.openai.files import FileRecords
from ...client.aio import AsyncClient
from ...client.internals import job_board
from ...core.errors import NotFound, Overloaded, Unavailable
from ...core.openai_task import EMBEDDINGS
from ..callers import Caller
from ..calls import Call
from ..http.json_values import dump
from ..inference import Inference
from ..registry_cache import RegistryCache
from ..statuses import OWN_FAULT
from .batch_jobs import BatchJobs
from .batch_lines import InputCheck, InputLine, batch_error, split_lines
from .batch_pipeline import LinePipeline, WeightedSemaphore
from .batch_share import BatchTurn, queue_share
from .endpoints import OpenAiModels
from .errors import BadParameter
from .fields import Json
from .translation import Translation

log = logging.getLogger(__name__)

_RENEWAL_S = 0.5
#: How often a line looks again for a model that has been unloaded.
_MODEL_PAUSE_S = 1.0


class BatchServices(NamedTuple):
    """What a gateway's runs share."""

    batches: BatchRecords
    files: FileRecords
    client: AsyncClient
    inference: Inference
    registry: RegistryCache
    models: OpenAiModels
    max_line_bytes: int


class BatchRun:
    """Owns this gateway's lease on one batch, and the work that is done under it."""

    def __init__(self, services: BatchServices, batch: StoredBatch) -> None:
        self._services = services
        self._batches = services.batches
        self._batch = batch
        #: `cancelled` or `expired`, once the batch is to stop.
        self._stop_reason: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        #: Limits the batch's rows that are queued or running. Each renewal sets the limit.
        self._queued = WeightedSemaphore(0)
        self._turn = BatchTurn()
        #: The latest call with no inputs, from which lines' calls are copied. It is kept so that a
        #: stopped batch can still read its finished jobs after the model has been unloaded.
        self._blank: Call | None = None

    async def run(self) -> None:
        """Raises a group with `LeaseLost`, or with Redis's `Unavailable` or `Overloaded`."""
        await self._renew()
        async with asyncio.TaskGroup() as group:
            lease = group.create_task(self._keep_lease())
            status, errors = await self._work()
            lease.cancel()
        await self._batches.finish(self._batch, status, dump(errors) if errors else b"")

    async def _work(self) -> tuple[str, list[Json]]:
        """Returns the status with which the batch ends, and its errors."""
        try:
            is_validated = bool(self._batch.model)
            if not is_validated and (errors := await self._validate()):
                return "failed", errors
            return await self._answer_all(), []
        except* (LeaseLost, Unavailable, Overloaded):
            raise
        except* NotFound:
            cause = BadParameter("input_file_id", "Redis has lost the input file", "not_found")
        except* Exception:  # Every gateway that took the batch over would meet the same fault.
            log.exception("the batch %s has failed", self._batch.id)
            cause = BadParameter(None, OWN_FAULT, "server_error")
        if self._batch.model:
            await self._jobs().cancel()
        return "failed", [batch_error(cause, None)]

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(_RENEWAL_S)
            await self._renew()

    async def _renew(self) -> None:
        """Renew the lease, and act on what Redis says of the batch in its reply."""
        ends_turn = self._turn.is_overdue or (self._turn.is_over and self._queued.is_unused)
        standing = await self._batches.renew(self._batch, ends_turn=ends_turn)
        if not self._stop_reason.done():
            if standing.status == "cancelling":
                self._stop_reason.set_result("cancelled")
            elif standing.remaining_s <= 0:
                self._stop_reason.set_result("expired")
        self._update_row_limit(standing)

    def _update_row_limit(self, standing: LeaseStatus) -> None:
        view = self._services.registry.view
        if config := view.models.get(self._batch.model):
            task = self._services.models.task_of(config)
            share = queue_share(view, config, task.batch_concurrency if task else None)
            call_rows = max(1, config.max_batch_size) if task and task.name == EMBEDDINGS else 1
            self._queued.set_limit(self._turn.rows(share, call_rows, standing, time.monotonic()))

    async def _validate(self) -> list[Json]:
        """Returns the input file's errors. If it has none, the batch is marked as in progress."""
        check = InputCheck(self._batch.endpoint, self._services.max_line_bytes)
        async for line in self._lines(self._services.max_line_bytes):
            if not check.check(line):
                break
        check.finish()
        if check.errors:
            return check.errors
        models = self._services.models
        try:
            models.require_task(await models.find(check.model), self._batch.endpoint)
        except BadParameter as error:
            return [batch_error(error, check.model_line) | {"param": "body.model"}]
        await self._batches.start(self._batch, check.model, check.total)
        self._batch = replace(self._batch, model=check.model, total=check.total)
        await self._renew()  # Sets the row limit, now that the model is known.
        return []

    async def _answer_all(self) -> str:
        """Returns the status with which the batch ends."""
        if not self._stop_reason.done() and await self._run_lines():
            return "completed"
        stop_reason = self._stop_reason.result()
        await self._record_rest(stop_reason)
        return stop_reason

    async def _run_lines(self) -> bool:
        """Returns whether every line was recorded before the batch was stopped."""
        jobs = self._jobs()
        pipeline = LinePipeline(
            self._batches, self._batch, self._queued, jobs=jobs, translate=self._translate_or_wait
        )
        async with jobs.held_open(), asyncio.TaskGroup() as group:
            work = group.create_task(pipeline.run(self._lines()))
            self._stop_reason.add_done_callback(lambda _: work.cancel())
        return not work.cancelled()

    async def _record_rest(self, stop_reason: str) -> None:
        """Cancels a stopped batch's jobs, and records each line that is left, answered or not."""
        jobs = self._jobs()
        await jobs.cancel()
        latest = await self._batches.get(self._batch.id)
        if latest is None or latest.runner != self._batch.runner:
            raise LeaseLost
        pipeline = LinePipeline(
            self._batches,
            latest,
            self._queued,
            stop_reason,
            jobs=jobs,
            translate=self._translate_as_last_seen,
        )
        await pipeline.run(self._lines())

    def _jobs(self) -> BatchJobs:
        return BatchJobs(job_board(self._services.client, self._batch.model), self._batch)

    async def _translate_or_wait(self, body: Json) -> Translation:
        """A line waits for a model that has been unloaded, as the jobs before it do."""
        while (blank := await self._open_blank_call()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_MODEL_PAUSE_S)
        return self._translate(blank, body)

    async def _translate_as_last_seen(self, body: Json) -> Translation | None:
        """None if the model has not been loaded at any time in this run."""
        blank = self._blank or await self._open_blank_call()
        return None if blank is None else self._translate(blank, body)

    async def _open_blank_call(self) -> Call | None:
        """A call of the batch's model with no inputs yet. None if the model is not loaded."""
        batch, inference = self._batch, self._services.inference
        try:
            self._blank = await inference.open(batch.model, "", None, Caller(batch.tenant))
        except NotFound:
            return None
        return self._blank

    def _translate(self, blank: Call, body: Json) -> Translation:
        del body["model"]
        if body.get("stream") is True:
            raise BadParameter("stream", "a line of a batch cannot stream", "unsupported_parameter")
        own = replace(blank, options=blank.options.copy())  # A translation adds to the options.
        return self._services.models.translate(self._batch.endpoint, own, body)

    async def _lines(self, max_bytes: float = math.inf) -> AsyncIterator[InputLine]:
        """Raises `NotFound` if the file is gone."""
        files = self._services.files
        if (file := await files.get(self._batch.input_file_id)) is None:
            raise NotFound(f"the file {self._batch.input_file_id!r} is gone")
        async for line in split_lines(files.read(file), max_bytes):
            yield line
