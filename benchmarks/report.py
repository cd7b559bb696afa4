"""The table and the plot of `make bench`."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from workloads import Measurement

#: Two more peers, for `embed` alone.
SORTED, LOOP = "Triton, sorted by hand into fours", "a loop with no server, all sorted into eights"
_COLOURS = {"Batchline": "#1f6feb", "mosec": "#adb5bd"}


class Row(NamedTuple):
    workload: str
    concurrency: int
    #: Empty for each server's own client.
    way: str = ""

    def __str__(self) -> str:
        return f"{self.workload} x{self.concurrency}" + (f" over {self.way}" if self.way else "")


Results = dict[Row, dict[str, Measurement]]


def table(results: Results) -> Iterator[str]:
    yield "| Workload | Callers | Batchline | Triton | mosec | Batchline ÷ Triton |"
    yield "|---" * 6 + "|"
    for row, found in results.items():
        alone = row.concurrency == 1
        figures = {n: m.median_ms if alone else m.per_second for n, m in found.items()}
        form = "{:.2f} ms" if alone else "{:,.0f}/s"
        name = f"`{row.workload}`" + (f" over {row.way}" if row.way else "")
        for peer in (peer for peer in ("Triton", SORTED) if peer in figures):
            cells = [
                form.format(figures[n]) if n in figures else ""
                for n in ("Batchline", peer, "mosec")
            ]
            ratio = f"{figures['Batchline'] / figures[peer]:.2f}" + (
                " of its time" if alone else ""
            )
            label = name if peer == "Triton" else f"{name}, Triton sorting by hand"
            yield f"| {label} | {row.concurrency} | {' | '.join(cells)} | {ratio} |"
    for found in (found for found in results.values() if LOOP in found):
        rate = found[LOOP].per_second
        share = found["Batchline"].per_second / rate
        yield f"\n`embed` in {LOOP}: {rate:,.0f}/s, of which Batchline has {share:.0%}"


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.45 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in zip((-0.2, 0.2), _COLOURS.items(), strict=True):
        speeds = {
            at + offset: found["Triton"].median_ms / found[name].median_ms
            if row.concurrency == 1
            else found[name].per_second / found["Triton"].per_second
            for at, (row, found) in enumerate(results.items())
            if name in found
        }
        bars = axes.barh(list(speeds), list(speeds.values()), 0.38, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1, label="Triton", zorder=0)
    axes.set_yticks(range(len(results)), list(map(str, results)))
    axes.invert_yaxis()
    axes.set_xlabel("Speed as a multiple of Triton's (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "batchline"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
