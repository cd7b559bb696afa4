"""Batchline beside Triton, mosec and its last release. docs/performance.md has the method."""

import argparse
import contextlib
import fnmatch
import functools
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import report
import repositories
import servers
import uvloop
from rows import ROWS, Row
from turns import Outcome, Turn, take
from workloads import WORKLOADS

#: A request of these takes up to half a second, so they get fewer turns, and longer ones.
_SLOW = ("embed", "engine", "generate")
_SLOW_SECONDS, _SLOW_SHARE_OF_ROUNDS, _SLOW_DELAY_US = 2.1, 1 / 3, 1000
#: The programs that rows need, by a word in the rows' names.
_PROGRAMS = {"http": "wrk", "h2load": "h2load"}
_STARTERS = {
    servers.BATCHLINE: servers.batchline,
    servers.RELEASE: servers.release,
    servers.TRITON: servers.triton,
}


@contextlib.contextmanager
def serving(name: str, models: set[str], delay_us: int) -> Iterator[servers.Server]:
    embeds = "embed" in models
    with tempfile.TemporaryDirectory() as folder:
        scratch, root = Path(folder), Path(folder, "models")
        if name == servers.MOSEC:
            files = repositories.embed_files() if embeds else None
            started = servers.mosec(scratch, delay_us, files)
        elif "generate" in models:
            repositories.write_generate(root, 1 if name == servers.ONE_STREAM else 16)
            started = servers.batchline(root, scratch, **repositories.GENERATE_ENV)
        elif not embeds:
            started = _STARTERS[name](repositories.write_shared(root, delay_us, models), scratch)
        elif name == servers.TRITON:
            started = servers.triton(repositories.write_tritons_embed(root, delay_us), scratch)
        else:
            instances = 2 if name == servers.TWO_INSTANCES else 1
            started = servers.batchline(repositories.write_our_embed(root, instances), scratch)
        with started as server:
            yield server


async def compare(
    rows: list[Row], delays: list[int], rounds: int, seconds: float
) -> report.Results:
    """The sides take turns at each workload, so that a slow spell of the machine falls on all."""
    turns: dict[Turn, str] = {}
    for row in rows:
        for side in row.sides:
            turns.setdefault(Turn.of(row, side), row.name)  # Rows share the turns that they can.
    plan = [
        (turn, delay_us)
        for turn in sorted(turns, key=lambda turn: (turn.workload, turn.callers))
        # A lone caller has nobody to wait for.
        for delay_us in ([min(delays)] if turn.callers == 1 else delays)
    ]
    found: dict[tuple[Turn, int], list[Outcome]] = defaultdict(list)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(name: str | None, delay_us: int) -> servers.Server | None:
            models = {WORKLOADS[turn.workload].model for turn in turns if turn.side.server == name}
            return name and stack.enter_context(serving(name, models, delay_us))

        running = [server(turn.side.server, delay_us) for turn, delay_us in plan]
        for _ in range(rounds):
            for (turn, delay_us), its_server in zip(plan, running, strict=True):
                found[turn, delay_us].append(outcome := await take(turn, its_server, seconds))
                rate = f"{outcome.measurement.per_second:.0f}/s"
                print(
                    turns[turn], turn.side.label, f"{delay_us} µs", rate, sep=", ", file=sys.stderr
                )

    by_delay = defaultdict(list)
    for (turn, _), outcomes in found.items():
        by_delay[turn].append(report.summary(outcomes))
    return {turn: max(summaries) for turn, summaries in by_delay.items()}


async def run(rows: list[Row], delays: list[int], rounds: int, seconds: float) -> report.Results:
    results = await compare([r for r in rows if r.workload not in _SLOW], delays, rounds, seconds)
    for workload in _SLOW:
        results |= await compare(
            [row for row in rows if row.workload == workload],
            [_SLOW_DELAY_US],
            max(3, round(rounds * _SLOW_SHARE_OF_ROUNDS)),
            max(seconds, _SLOW_SECONDS),
        )
    return results


def main() -> None:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"rows: {', '.join(names)}")
    parser.add_argument("--only", nargs="+", default=["*"], help="rows' names, which may have a *")
    parser.add_argument("--no-mosec", action="store_true", help="leave mosec out")
    parser.add_argument("--cpu", action="store_true", help="also show each role's CPU a request")
    parser.add_argument("--delays", nargs="+", type=int, default=[0, 1000], help="in microseconds")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    parser.add_argument("--plot", type=Path, default=Path("build/performance.svg"))
    options = parser.parse_args()
    for pattern in options.only:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row is named {pattern!r}; there are {', '.join(names)}")
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, p) for p in options.only)]
    if options.no_mosec:
        rows = [row._replace(mosec=None) for row in rows]
    for word, program in _PROGRAMS.items():
        if any(word in row.name for row in rows) and not shutil.which(program):
            parser.error(
                f"the {word} rows need {program}: install it, or choose others with --only"
            )

    results = uvloop.run(run(rows, options.delays, options.rounds, options.seconds))
    print(*report.table(rows, results), sep="\n")
    if options.cpu:
        print("", *report.cpu_table(rows, results), sep="\n")
    report.plot(rows, results, options.plot)


if __name__ == "__main__":
    main()
