"""Batchline beside Triton, on one model repository. docs/performance.md has the method."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uvloop
from servers import SERVERS, Call
from workloads import WORKLOADS, Workload, write_repository

WARM_UP_S = 0.2


class Case(NamedTuple):
    workload: str
    concurrency: int
    server: str
    delay_us: int


class Measurement(NamedTuple):
    per_second: float
    median_ms: float


async def measure(call: Call, workload: Workload, concurrency: int, seconds: float) -> Measurement:
    """A closed loop. Each caller has inputs of its own, and every answer is checked."""
    latencies = []
    start = time.perf_counter() + WARM_UP_S
    end = start + seconds

    async def caller(seed: int) -> None:
        inputs = np.random.default_rng(seed).integers(0, 10**6, (64, 1, 16)).astype(np.float32)
        pairs = [(x, (x + workload.added).tobytes()) for x in inputs]
        while True:
            for x, expected in pairs:
                if (sent := time.perf_counter()) >= end:
                    return
                y = await call(workload.model, x)
                answered = time.perf_counter()
                if y.shape != x.shape or y.tobytes() != expected:
                    raise AssertionError(f"{workload.model} answered {y} to {x}")
                if start <= answered < end:
                    latencies.append(answered - sent)

    await asyncio.gather(*map(caller, range(concurrency)))
    return Measurement(len(latencies) / seconds, statistics.median(latencies) * 1000)


async def run(options: argparse.Namespace) -> dict[Case, Measurement]:
    """The servers take turns at each case, so that a slow spell of the machine falls on both."""
    rounds = defaultdict(list)
    for delay_us in options.delays:
        async with contextlib.AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_repository(scratch / "models", delay_us)
            calls = {}
            for server in options.servers:
                (scratch / server).mkdir()
                starting = SERVERS[server](scratch / "models", scratch / server)
                calls[server] = await stack.enter_async_context(starting)
            for _, name, concurrency, server in itertools.product(
                range(options.rounds), options.workloads, options.concurrency, options.servers
            ):
                case = Case(name, concurrency, server, delay_us)
                result = await measure(calls[server], WORKLOADS[name], concurrency, options.seconds)
                rounds[case].append(result)
                print(*case, f"{result.per_second:.0f}/s", file=sys.stderr)
    return {
        case: Measurement(*map(statistics.median, zip(*results, strict=True)))
        for case, results in rounds.items()
    }


def report(medians: dict[Case, Measurement], servers: list[str]) -> None:
    """Each server at the queue delay that suits it best."""
    columns = [f"{server}: requests/s, median, queue delay" for server in servers]
    print("| Workload | Concurrency |", " | ".join(columns), "| Ratio of requests/s |")
    print("|---" * (len(servers) + 3) + "|")
    for row in dict.fromkeys(case[:2] for case in medians):
        best = [
            max((c for c in medians if c[:3] == (*row, server)), key=medians.__getitem__)
            for server in servers
        ]
        cells = [
            f"{medians[c].per_second:,.0f}, {medians[c].median_ms:.2f} ms, {c.delay_us} µs"
            for c in best
        ]
        ratio = medians[best[-1]].per_second / medians[best[0]].per_second
        print(f"| `{row[0]}` | {row[1]} | {' | '.join(cells)} | {ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    parser.add_argument("--concurrency", nargs="+", type=int, default=[64, 1])
    parser.add_argument("--delays", nargs="+", type=int, default=[0, 1000], help="in microseconds")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each measurement")
    options = parser.parse_args()
    report(uvloop.run(run(options)), options.servers)


if __name__ == "__main__":
    main()
