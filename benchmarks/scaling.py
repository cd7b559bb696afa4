"""How Batchline scales out, and what it costs. docs/performance.md has the method."""

import argparse
import asyncio
import contextlib
import signal
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import clients
import psutil
import servers
import uvloop
from sleepers import X, chain, sleeper, write
from workloads import adding, measure

import batchline


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


async def workers() -> None:
    print("| Workers | Direct | As a step |\n|---|---|---|")
    with scratch() as folder, contextlib.ExitStack() as stack:

        def repository(cost_ms: int) -> Path:
            model = sleeper(str(cost_ms), max_batch_size=4, dynamic_batching={})
            return write(folder / f"models{cost_ms}", m=model, e=chain("m", max_batch_size=4))

        usual = repository(20)
        server = stack.enter_context(servers.batchline(usual, folder, "--gateway=0"))
        async with clients.over_redis(server) as call:
            first = None
            for name, added in (
                ("1", []),
                ("8", [usual] * 7),
                ("8, and one ten times slower", [repository(200)]),
            ):
                for path in added:
                    stack.enter_context(
                        servers.batchline_role(folder, "worker", path, "--redis", server.redis)
                    )
                rates = [
                    statistics.median(
                        [
                            (await measure(call, adding(model, 1), 128, 1.5)).per_second
                            for _ in range(3)
                        ]
                    )
                    for model in "me"
                ]
                first = first or rates
                cells = (
                    f"{rate:,.0f}/s, {rate / one:.2f} times"
                    for rate, one in zip(rates, first, strict=True)
                )
                print(f"| {name} | {' | '.join(cells)} |")


async def backlog() -> None:
    """The instance is stopped while the queue fills. Then its first 8,000 jobs are timed."""
    found = defaultdict(list)
    with scratch() as folder:
        repository = write(folder / "models", m=sleeper("0", dynamic_batching={}))
        for number, depth in enumerate([10_000, 100_000] * 3):
            with servers.batchline(
                repository, folder / str(number), "--gateway=0", "--lease=600"
            ) as server:
                instance = _instance(server, "m")
                async with batchline.AsyncClient(server.redis) as client:
                    instance.send_signal(signal.SIGSTOP)
                    jobs = await client.submit_many("m", ((None, X) for _ in range(depth)))
                    await asyncio.sleep(1)
                    instance.send_signal(signal.SIGCONT)
                    started = time.perf_counter()
                    await jobs[8000].result()
                    found[depth].append((time.perf_counter() - started) / 8000 * 1e6)
    _compare("Queued", "a request", found)


async def steps() -> None:
    found = defaultdict(list)
    with scratch() as folder:
        ensembles = {f"e{n}": chain(*["m"] * n, max_batch_size=32) for n in (5, 50)}
        repository = write(folder / "models", m=sleeper("0", dynamic_batching={}), **ensembles)
        with servers.batchline(repository, folder, "--gateway=0") as server:
            async with clients.over_redis(server) as call:
                for count in [5, 50] * 5:
                    rate = (await measure(call, adding(f"e{count}", count), 64, 1.5)).per_second
                    found[count].append(1e6 / rate / count)
    _compare("Steps", "a step", found)


async def footprint() -> None:
    with scratch() as folder:
        repository = write(folder / "models", **{f"m{n}": sleeper("0") for n in range(20)})
        with servers.batchline(repository, folder) as server:
            await asyncio.sleep(3)
            before = servers.cpu_s_by_role(server)
            await asyncio.sleep(20)
            used = servers.cpu_s_by_role(server) - before
            print(f"Idle, with 20 models: {used.total() / 20:.1%} of a core")
            memory = _instance(server, "m0").memory_full_info()
            print(
                f"An instance: {memory.uss / 1e6:.0f} MB its own, {memory.rss / 1e6:.0f} MB in all"
            )
        await asyncio.to_thread(
            subprocess.check_output, [*servers.COMMAND, "init", folder / "starter"]
        )
        times = []
        for number in range(5):
            started = time.perf_counter()
            with servers.batchline(folder / "starter", folder / str(number)):
                times.append(time.perf_counter() - started)
        print(f"`serve` on the starter repository: ready in {statistics.median(times):.2f} s")


def _instance(server: servers.Server, model: str) -> psutil.Process:
    children = psutil.Process(server.pid).children()
    return next(child for child in children if child.cmdline()[-1] == f"{model}/1")


def _compare(heading: str, unit: str, found: dict[int, list[float]]) -> None:
    medians = {size: statistics.median(times) for size, times in found.items()}
    print(f"| {heading} | Time {unit} | Ratio |\n|---|---|---|")
    for size, median in medians.items():
        print(f"| {size:,} | {median:.1f} µs | {median / medians[min(medians)]:.2f} |")


def main() -> None:
    parts = {part.__name__: part for part in (workers, backlog, steps, footprint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        print(f"\n## {name}\n")
        uvloop.run(parts[name]())


if __name__ == "__main__":
    main()
