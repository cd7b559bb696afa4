"""Every gateway looks for batches that nobody runs: new ones, and those whose gateway has died.

These parts run a batch:

    BatchRunner   claims it, and starts a task for it
    BatchRun      keeps its lease, validates its file, and sets its final status
    BatchTurn     decides how many rows it may have queued or running in its model
    LinePipeline  translates its lines into model calls, and records their answers in order
    BatchJobs     runs each call as a job
"""

import asyncio
import contextlib
import logging

from ...broker.openai.batches import LeaseLost, StoredBatch
from ...core.errors import BatchlineError, Overloaded, Unavailable
from .batch_run import BatchRun, BatchServices

log = logging.getLogger(__name__)

_CLAIM_INTERVAL_S = 1.0
#: How long a stopping gateway tries to hand its batches on, rather than let their leases lapse.
_RELEASE_S = 0.5


class BatchRunner:
    """Owns the tasks of the batches that this gateway has claimed."""

    def __init__(self, services: BatchServices) -> None:
        self._services = services
        self._woken = asyncio.Event()
        self._runs: dict[asyncio.Task[None], StoredBatch] = {}

    def start(self) -> None:
        self._claiming = asyncio.create_task(self._keep_claiming())

    def wake(self) -> None:
        self._woken.set()

    async def stop(self) -> None:
        tasks = [self._claiming, *self._runs]
        claimed = list(self._runs.values())
        for task in tasks:
            task.cancel()
        releases = map(self._services.batches.release, claimed)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELEASE_S):
                await asyncio.gather(*tasks, *releases, return_exceptions=True)

    async def _keep_claiming(self) -> None:
        while True:
            self._woken.clear()
            try:
                while batch := await self._services.batches.claim():
                    task = asyncio.create_task(self._run(batch))
                    self._runs[task] = batch
                    task.add_done_callback(self._runs.pop)
            except BatchlineError:
                pass  # The health check reports Redis's absence.
            except Exception:
                log.exception("a batch could not be claimed")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLAIM_INTERVAL_S):
                    await self._woken.wait()

    async def _run(self, batch: StoredBatch) -> None:
        """However a run fails, its lease lapses, and the batch is claimed again."""
        try:
            await BatchRun(self._services, batch).run()
        except* LeaseLost:
            log.info("the batch %s is no longer this gateway's", batch.id)
        except* (Unavailable, Overloaded) as errors:
            log.warning("the batch %s is interrupted: %s", batch.id, _first_error(errors))
        except* Exception:
            log.exception("the batch %s is interrupted", batch.id)


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
