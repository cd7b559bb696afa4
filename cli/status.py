"""`batchline status`."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from ..broker.connection.client import RedisClient, RedisError, describe_fault
from ..broker.fleet.membership import read_live_fleet
from ..broker.fleet.registry import Catalog
from ..broker.fleet.view import FleetView
from ..broker.telemetry.statistics import CANCELED
from ..monitoring.readings import ModelReading, take_readings
from ..monitoring.reports import Report, model_statistics

#: For each key of a model's report that the table shows: its heading and its format.
_COLUMNS = {
    "instances": ("Instances", "{}"),
    "waiting": ("Waiting", "{:,}"),
    "oldest_seconds": ("Oldest", "{:,.1f} s"),
    "requests_per_second": ("Rate", "{:,.0f}/s"),
    "failures": ("Failed", "{:,}"),
    "batch_fill": ("Fill", "{:.0%}"),
    "latency_ms": ("Latency", "{:,.1f} ms"),
}


def run_status(broker: RedisClient, watch: bool, as_json: bool, interval_s: float) -> None:
    # Into a pipe, rich would squeeze the table into 80 columns.
    width = None if Console().is_terminal else 200
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    readings = (_reports_through_outages if watch else _reports)(broker, interval_s)
    reports = islice(readings, None if watch else 1)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for report in reports:
                click.echo(json.dumps(report))
        elif watch and console.is_terminal:
            with Live(console=console, auto_refresh=False) as live:
                for report in reports:
                    live.update(_table(report), refresh=True)
        else:
            for report in reports:
                console.print(_table(report))


def _reports_through_outages(broker: RedisClient, interval_s: float) -> Iterator[Report]:
    while True:
        try:
            yield from _reports(broker, interval_s)
        except RedisError as error:
            yield {"error": describe_fault(broker.address, error)}
            time.sleep(interval_s)


def _reports(broker: RedisClient, interval_s: float) -> Iterator[Report]:
    catalog = Catalog(broker)
    before = take_readings(broker, catalog.read(), read_live_fleet(broker))
    before_s = time.monotonic()
    while True:
        time.sleep(interval_s)
        models, fleet = catalog.read(), read_live_fleet(broker)
        now, view = take_readings(broker, models, fleet), FleetView(models, fleet)
        now_s = time.monotonic()
        coordinators = sum(member.endpoint is not None for member in fleet.members)
        yield {
            "workers": len(fleet.members) - coordinators,
            "coordinators": coordinators,
            "models": [
                {"name": name, "ready": not view.obstacle(name), "reason": view.obstacle(name)}
                | {"fault": view.faults.get(name)}
                | summary(reading, before.get(name, reading), now_s - before_s)
                for name, reading in now.items()
                if reading.config or reading.unfinished or name in view.faults
            ],
        }
        before, before_s = now, now_s


def summary(now: ModelReading, before: ModelReading, elapsed_s: float) -> Report:
    """One model's figures, from two readings that are `elapsed_s` apart.

    Fill and latency are of that interval, or if nothing succeeded in it, of all time.
    """
    total, earlier = (sum(r.counts.values(), Counter[str]()) for r in (now, before))
    recent = total - earlier
    stats = model_statistics("", 0, recent if recent["successes"] else total)
    successes, batches = stats["inference_stats"]["success"], stats["batch_stats"]
    rows = sum(batch["batch_size"] * batch["compute_infer"]["count"] for batch in batches)
    config = now.config
    max_rows = config.batching.max_rows if config and not config.is_ensemble else 0
    capacity_rows = max_rows * stats["execution_count"]
    return {
        "versions": list(config.versions) if config else [],
        "instances": now.instances,
        "waiting": now.backlog.waiting,
        "unfinished": now.unfinished,
        "oldest_seconds": now.backlog.oldest_s if now.unfinished else None,
        "requests_per_second": recent["successes"] / elapsed_s,
        "successes": total["successes"],
        "failures": sum(n for name, n in total.items() if name.startswith("failures:"))
        - total[f"failures:{CANCELED}"],
        "dead_letters": total["dead_letters"],
        "batch_fill": rows / capacity_rows if capacity_rows else None,
        "latency_ms": successes["ns"] / successes["count"] / 1e6 if successes["count"] else None,
    }


def _remark(model: Report) -> str | None:
    if model["fault"] and model["ready"]:
        return f"{model['name']} serves as it was, because {model['fault']}"
    if model["unfinished"] and not (model["versions"] or model["fault"]):
        name = model["name"]
        return f"{name} is not loaded, but has jobs; `batchline cancel {name} --all` ends them"
    remark: str | None = model["fault"] or model["reason"]
    return remark


def _table(report: Report) -> Group | str:
    if "error" in report:
        return str(report["error"])
    title = "workers: {workers}, coordinators: {coordinators}".format(**report)
    table = Table(box=None, title=title, title_justify="left")
    table.add_column("Model", overflow="fold")
    table.add_column("Ready")
    for heading, _ in _COLUMNS.values():
        table.add_column(heading, justify="right")
    for model in report["models"]:
        cells = (
            "-" if model[k] is None else form.format(model[k]) for k, (_, form) in _COLUMNS.items()
        )
        ready, style = ("yes", None) if model["ready"] else ("no", "red")
        table.add_row(model["name"], ready, *cells, style=style)
    return Group(table, *dict.fromkeys(filter(None, map(_remark, report["models"]))))
