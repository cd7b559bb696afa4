"""How Batchline scales out, and what it costs. docs/performance.md has the method."""

import argparse
import asyncio
import contextlib
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import clients
import psutil
import repositories
import servers
import uvloop
from sleepers import X, chain, sleeper, write
from workloads import WORKLOADS, adding, measure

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
        url = stack.enter_context(servers.batchline(usual, folder, "--gateway=0")).redis
        async with clients.over_redis(url) as call:
            first = None
            for name, added in (
                ("1", []),
                ("8", [usual] * 7),
                ("8, and one ten times slower", [repository(200)]),
            ):
                for path in added:
                    stack.enter_context(
                        servers.batchline_role(folder, "worker", path, "--redis", url)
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
                instance = _family(server)["m/1"]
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
            async with clients.over_redis(server.redis) as call:
                for count in [5, 50] * 5:
                    rate = (await measure(call, adding(f"e{count}", count), 64, 1.5)).per_second
                    found[count].append(1e6 / rate / count)
    _compare("Steps", "a step", found)


async def footprint() -> None:
    with scratch() as folder:
        repository = write(folder / "models", **{f"m{n}": sleeper("0") for n in range(20)})
        with servers.batchline(repository, folder) as server:
            family = _family(server)
            await asyncio.sleep(3)
            before = _cpu_s(family)
            await asyncio.sleep(20)
            print(f"Idle, with 20 models: {(_cpu_s(family) - before).total() / 20:.1%} of a core")
            memory = family["m0/1"].memory_full_info()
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


async def roles() -> None:
    names = ["client", "gateway", "redis", "coordinator", "instances"]
    print("| µs of CPU a request |", " | ".join(names), "|\n" + "|---" * 6 + "|")
    with scratch() as folder:
        repository = repositories.write_shared(folder / "models", 0)
        with servers.batchline(repository, folder) as server:
            family = _family(server) | {"client": psutil.Process(os.getpid())}
            for name, workload, client in (
                ("`tiny`", "tiny", clients.over_redis(server.redis)),
                ("`chain`", "chain", clients.over_redis(server.redis)),
                ("`tiny` over gRPC", "tiny", clients.over_grpc(server.grpc)),
            ):
                async with client as call:
                    count, before = 0, _cpu_s(family)

                    async def counted(*arguments, call=call):
                        nonlocal count
                        count += 1
                        return await call(*arguments)

                    await measure(counted, WORKLOADS[workload], 64, 5)
                    used = _cpu_s(family) - before
                used["instances"] = sum(seconds for role, seconds in used.items() if "/" in role)
                print(f"| {name} |", " | ".join(f"{used[n] / count * 1e6:.0f}" for n in names), "|")


def _family(server: servers.Server) -> dict[str, psutil.Process]:
    """By role, or for an instance, by `model/version`."""
    serve = psutil.Process(server.pid)
    children = {p.cmdline()[-1] if "python" in p.name() else "redis": p for p in serve.children()}
    return children | {"serve": serve}


def _cpu_s(family: dict[str, psutil.Process]) -> Counter[str]:
    return Counter({name: sum(process.cpu_times()[:2]) for name, process in family.items()})


def _compare(heading: str, unit: str, found: dict[int, list[float]]) -> None:
    medians = {size: statistics.median(times) for size, times in found.items()}
    print(f"| {heading} | Time {unit} | Ratio |\n|---|---|---|")
    for size, median in medians.items():
        print(f"| {size:,} | {median:.1f} µs | {median / medians[min(medians)]:.2f} |")


def main() -> None:
    parts = {part.__name__: part for part in (workers, backlog, steps, footprint, roles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        print(f"\n## {name}\n")
        uvloop.run(parts[name]())


if __name__ == "__main__":
    main()
