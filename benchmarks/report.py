"""The tables and the plot of `make bench`."""

import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from rows import Row, Side
from servers import ROLES, TRITON
from turns import Outcome, Turn


class Summary(NamedTuple):
    per_second: float
    median_ms: float
    #: For a request, by role.
    cpu_us: dict[str, float]


Results = dict[Turn, Summary]


def summary(outcomes: list[Outcome]) -> Summary:
    measurements = [outcome.measurement for outcome in outcomes]
    warm = outcomes[1:] or outcomes  # The first turn's CPU time includes what is done only once.
    requests = sum(outcome.measurement.requests for outcome in warm)
    cpu_s = sum((outcome.cpu_s for outcome in warm), Counter())
    return Summary(
        statistics.median(measurement.per_second for measurement in measurements),
        statistics.median(measurement.median_ms for measurement in measurements),
        {role: seconds / requests * 1e6 for role, seconds in cpu_s.items()},
    )


def table(rows: list[Row], results: Results) -> Iterator[str]:
    yield from _head("Row", "Callers", "Batchline", "Peer", "Its figure", "mosec", "Ratio", "Reach")
    for row in rows:
        ours, peer, mosec = (_figure(row, s, results) for s in (row.ours, row.peer, row.mosec))
        ratio, reach = _ratio(row, row.ours, results), str(row.reach or "")
        if row.reach and ratio < row.reach:
            reach += f", **short by {1 - ratio / row.reach:.1%}**"
        yield _line(
            row.name, row.callers or "", ours, row.peer.label, peer, mosec, f"{ratio:.2f}", reach
        )
    yield "\nA ratio is Batchline's rate ÷ the peer's, or for one caller, the peer's median ÷ ours."


def cpu_table(rows: list[Row], results: Results) -> Iterator[str]:
    roles = ["caller", *ROLES]
    yield from _head("µs of CPU a request", "", *roles, "all")
    for row in rows:
        for side in row.sides:
            cpu_us = results[Turn.of(row, side)].cpu_us
            cells = (f"{cpu_us[role]:,.1f}" if role in cpu_us else "" for role in roles)
            yield _line(row.name, side.label, *cells, f"{sum(cpu_us.values()):,.1f}")


def plot(rows: list[Row], results: Results, path: Path) -> None:
    figure = Figure(figsize=(8.5, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    names = [r.name + ("" if r.peer.label == TRITON else f" ÷ {r.peer.label}") for r in rows]
    ratios = [_ratio(row, row.ours, results) for row in rows]
    bars = axes.barh(names, ratios, 0.7, color="#1f6feb", label="Batchline")
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    mosec = {at: _ratio(row, row.mosec, results) for at, row in enumerate(rows) if row.mosec}
    if mosec:
        axes.scatter(mosec.values(), mosec.keys(), 16, "#adb5bd", label="mosec", zorder=2)
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.invert_yaxis()
    axes.set_xlabel("Speed as a multiple of Triton's, or of the peer named (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "batchline"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _ratio(row: Row, side: Side, results: Results) -> float:
    its, peers = results[Turn.of(row, side)], results[Turn.of(row, row.peer)]
    if row.callers == 1:
        return peers.median_ms / its.median_ms
    return its.per_second / peers.per_second


def _figure(row: Row, side: Side | None, results: Results) -> str:
    if side is None:
        return ""
    found = results[Turn.of(row, side)]
    return f"{found.median_ms:.2f} ms" if row.callers == 1 else f"{found.per_second:,.0f}/s"


def _head(*names: str) -> list[str]:
    return [_line(*names), "|---" * len(names) + "|"]


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
