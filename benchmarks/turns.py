"""One side's turn at a workload. Run as a program, this is a caller with a process of its own."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import uvloop
from rows import Load, Row, Side
from servers import Server, cpu_s_by_role
from workloads import WORKLOADS, Measurement


class Turn(NamedTuple):
    workload: str
    callers: int
    side: Side

    @classmethod
    def of(cls, row: Row, side: Side) -> "Turn":
        return cls(row.workload, row.callers, side)


class Outcome(NamedTuple):
    measurement: Measurement
    cpu_s: Counter[str]


async def take(turn: Turn, server: Server | None, seconds: float) -> Outcome:
    arguments = turn.side.load, server, turn.workload, turn.callers, seconds
    if not turn.side.apart:
        return Outcome(*await _measure(*arguments))
    env = os.environ | server.client_env
    if not turn.side.shares_memory:
        env["BATCHLINE_SHARED_MEMORY_MB"] = "0"
    output = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, __file__], input=pickle.dumps(arguments), env=env
    )
    return Outcome(*pickle.loads(output))


async def _measure(
    load: Load, server: Server | None, workload: str, callers: int, seconds: float
) -> tuple[Measurement, Counter[str]]:
    before = cpu_s_by_role(server) if server else Counter()
    before["caller"] = _own_cpu_s()
    measurement = await load(server, WORKLOADS[workload], callers, seconds)
    after = Counter(caller=_own_cpu_s())
    after.update(cpu_s_by_role(server) if server else {})
    return measurement, after - before


def _own_cpu_s() -> float:
    """With that of the children that have ended, such as wrk."""
    return sum(os.times()[:4])


if __name__ == "__main__":
    pickle.dump(uvloop.run(_measure(*pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
