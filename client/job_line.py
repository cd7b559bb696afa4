"""Jobs on their way to Redis, of which some must first have their inputs in the payload store."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..broker.queue.routing import Admission
from ..storage.payloads import Parcel
from .coalescer import Coalescer, settle
from .payloads import JobParcel, Payloads

#: About how many bytes of inputs are written to the store before their jobs are admitted.
_GROUP_BYTES = 64 * 2**20


class _LinedJob(NamedTuple):
    job: Admission
    stored: "asyncio.Future[str]"
    parcels: Sequence[Parcel]

    def keyed_parcels(self) -> list[JobParcel]:
        return [(self.job.key, parcel) for parcel in self.parcels]


class JobLine:
    """Passes jobs to `admit` in order, each once its large inputs are in the payload store.

    A job with no such inputs waits only if others are ahead of it. Requests whose callers wait do
    not stand in this line, so they may overtake its jobs.
    """

    def __init__(
        self, payloads: Payloads, admit: Callable[[Admission, "asyncio.Future[str]"], None]
    ) -> None:
        self._payloads = payloads
        self._admit = admit
        self._groups = Coalescer(self._send, _GROUP_BYTES)
        self._waiting_jobs = 0

    def add(self, job: Admission, stored: "asyncio.Future[str]", parcels: Sequence[Parcel]) -> None:
        if not (parcels or self._waiting_jobs):
            self._admit(job, stored)
            return
        self._waiting_jobs += 1
        self._groups.add(_LinedJob(job, stored, parcels), sum(len(each.data) for each in parcels))

    async def flush(self) -> None:
        await self._groups.flush()

    async def _send(self, group: list[_LinedJob]) -> None:
        """Write the jobs' parcels, admit the jobs, and pass each verdict on to its caller."""
        loop = asyncio.get_running_loop()
        error = None
        try:
            await self._payloads.write([each for lined in group for each in lined.keyed_parcels()])
        except Exception as raised:
            error = raised
        sent = []
        for lined in group:
            # A failed write also fails the jobs of sequences, which must not skip a failed request.
            if error and (lined.parcels or "in_sequence" in lined.job.extras):
                settle(lined.stored, error)
            else:
                # A future of our own, since the caller may cancel `stored` before Redis answers.
                verdict = loop.create_future()
                sent.append((lined, verdict))
                self._admit(lined.job, verdict)
        self._waiting_jobs -= len(group)
        admitted = []
        for lined, verdict in sent:
            try:
                settle(lined.stored, await verdict)
                admitted += lined.keyed_parcels()
            except Exception as refusal:
                settle(lined.stored, refusal)
        await self._payloads.hand_over(admitted)
