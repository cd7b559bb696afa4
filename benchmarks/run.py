"""Batchline beside Triton and mosec. docs/performance.md has the method."""

import argparse
import contextlib
import functools
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pathlib import Path

import clients
import repositories
import servers
import uvloop
import wrk
from report import LOOP, SORTED, Results, Row, plot, table
from workloads import WORKLOADS, Measurement, embedder, measure, sentences

Turn = Callable[[float], Awaitable[Measurement]]

ROWS = [
    *(Row(name, concurrency) for concurrency in (64, 1) for name in ("tiny", "chain")),
    Row("image", 8),
    Row("stream", 8),
    Row("embed", 32),
    Row("chain", 64, "HTTP"),
    Row("tiny", 64, "HTTP"),
    Row("tiny", 64, "gRPC"),
]
#: A batch of `embed` takes a fifth of a second, so it gets fewer turns, and longer ones.
_EMBED_STRETCH = 3


async def line_up(
    stack: contextlib.AsyncExitStack, rows: list[Row], delay_us: int
) -> dict[tuple[Row, str], Turn]:
    """Starts the servers that these rows need. Returns each one's turn at each row."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    if embeds := rows[0].workload == "embed":
        ours = repositories.write_our_embed(scratch / "ours")
        theirs = repositories.write_tritons_embed(scratch / "theirs", delay_us)
    else:
        ours = theirs = repositories.write_shared(scratch / "models", delay_us)
    files = repositories.embed_files() if embeds else None
    running = {
        "Batchline": stack.enter_context(servers.batchline(ours, scratch / "batchline")),
        "Triton": stack.enter_context(servers.triton(theirs, scratch / "triton")),
        "mosec": stack.enter_context(servers.mosec(scratch / "mosec", delay_us, files)),
    }
    turns = {}
    for row in rows:
        workload = WORKLOADS[row.workload]
        for name, server in running.items():
            if row.way == "HTTP":
                turn = functools.partial(wrk.measure, server.http, bool(server.grpc))
            elif server.redis and not row.way:
                turn = await _turn_with(stack, clients.over_redis(server.redis))
            elif server.grpc:
                turn = await _turn_with(stack, clients.over_grpc(server.grpc))
            elif not row.way:
                turn = await _turn_with(stack, clients.over_bare_http(server.http))
            else:
                continue
            turns[row, name] = functools.partial(turn, workload, row.concurrency)
            if embeds and name == "Triton":
                turns[row, SORTED] = functools.partial(
                    turn, WORKLOADS["embed_sorted"], row.concurrency
                )
                turns[row, LOOP] = _in_process
    return turns


async def _turn_with(stack: contextlib.AsyncExitStack, client: object) -> Callable:
    return functools.partial(measure, await stack.enter_async_context(client))


async def _in_process(_seconds: float) -> Measurement:
    started = time.perf_counter()
    embedder()(sentences(), 8)
    return Measurement(len(sentences()) / (time.perf_counter() - started), 0.0)


async def run(rows: list[Row], delays: list[int], rounds: int, seconds: float) -> Results:
    """The servers take turns at each row, so that a slow spell of the machine falls on all."""
    plain, embed = (
        [r for r in rows if (r.workload == "embed") == wanted] for wanted in (False, True)
    )
    found = defaultdict(list)
    for group, stretch, group_delays in ((plain, 1, delays), (embed, _EMBED_STRETCH, [1000])):
        async with contextlib.AsyncExitStack() as stack:
            turns = {
                (*key, delay_us): turn
                for delay_us in (group_delays if group else ())
                for key, turn in (await line_up(stack, group, delay_us)).items()
                if key[0].concurrency > 1 or delay_us == min(delays)  # Nobody to wait for.
            }
            for _ in range(max(3, rounds // stretch)):
                for key in sorted(turns, key=lambda key: rows.index(key[0])):
                    found[key].append(result := await turns[key](seconds * stretch))
                    print(*key, f"{result.per_second:.0f}/s", sep=", ", file=sys.stderr)

    best: Results = {row: {} for row in rows}
    for (row, name, _), results in found.items():
        median = Measurement(*map(statistics.median, zip(*results, strict=True)))
        best[row][name] = max(median, best[row].get(name, median))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows whose names have one of these"
    )
    parser.add_argument("--delays", nargs="+", type=int, default=[0, 1000], help="in microseconds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each measurement")
    parser.add_argument("--plot", type=Path, default=Path("build/performance.svg"))
    options = parser.parse_args()
    rows = [row for row in ROWS if any(word in str(row) for word in options.only)]
    if any(row.way == "HTTP" for row in rows) and not shutil.which("wrk"):
        parser.error("the HTTP rows need wrk: install it, or choose others with --only")
    results = uvloop.run(run(rows, options.delays, options.rounds, options.seconds))
    print(*table(results), sep="\n")
    plot(results, options.plot)


if __name__ == "__main__":
    main()
