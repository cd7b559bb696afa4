"""Bulk load: `submit_many` stores jobs, while `consume` reads and acknowledges their responses."""

import asyncio
import time
import uuid

from servers import Server
from workloads import Measurement, Workload

import batchline

_JOBS_A_SECOND = 10_000
_WARM_UP_JOBS = 500
_ACKNOWLEDGED_TOGETHER = 64


async def load(server: Server, workload: Workload, _callers: int, seconds: float) -> Measurement:
    """Times a fixed number of jobs, from the first submission to the last acknowledgement."""
    count = round(seconds * _JOBS_A_SECOND)
    async with batchline.AsyncClient(server.redis) as client:
        await _run_jobs(client, workload, _WARM_UP_JOBS)
        elapsed_s = await _run_jobs(client, workload, count)
    return Measurement(count / elapsed_s, requests=_WARM_UP_JOBS + count)


async def _run_jobs(client: batchline.AsyncClient, workload: Workload, count: int) -> float:
    prefix, pairs = uuid.uuid4().hex[:8], workload.pairs(0)
    unanswered = {f"{prefix}-{n}": pairs[n % len(pairs)] for n in range(count)}
    items = [(name, {"X": x}) for name, (x, _) in unanswered.items()]

    async def consume() -> None:
        held = []
        async with client.consume(workload.model, "out", group="g", idle_timeout=30) as deliveries:
            async for delivery in deliveries:
                workload.check(delivery.response["Y"], unanswered.pop(delivery.request_id)[1])
                held.append(delivery)
                if len(held) == _ACKNOWLEDGED_TOGETHER or not unanswered:
                    await asyncio.gather(*(delivery.ack() for delivery in held))
                    held.clear()
                if not unanswered:
                    return
        raise AssertionError(f"{len(unanswered)} jobs of {workload.model} were never answered")

    started = time.perf_counter()
    await asyncio.gather(client.submit_many(workload.model, items, reply_to="out"), consume())
    return time.perf_counter() - started
