"""The Prometheus endpoint. Its figures are the whole fleet's, read from Redis at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aiohttp import web

from ..broker.backlog import Backlog, read_backlog
from ..broker.connection import Broker
from ..broker.model_metrics import Family, read_families
from ..broker.statistics import REASONS, read_statistics
from ..core.config import ModelConfig
from .directory import Directory
from .reports import Report, model_statistics

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Reading(NamedTuple):
    config: ModelConfig
    counts: dict[int, Counter[str]]
    backlog: Backlog


def _microseconds(name: str) -> Callable[[Report], float]:
    return lambda report: report["inference_stats"][name]["ns"] // 1000


def _count(name: str) -> Callable[[Report], float]:
    return lambda report: report["inference_stats"][name]["count"]


#: Triton's names, so that its dashboards work.
_COUNTERS: dict[str, tuple[str, Callable[[Report], float]]] = {
    "nv_inference_request_success": ("Requests that succeeded", _count("success")),
    "nv_inference_count": ("Rows computed", lambda report: report["inference_count"]),
    "nv_inference_exec_count": ("Batches run", lambda report: report["execution_count"]),
    "nv_inference_request_duration_us": ("Requests' whole time", _microseconds("success")),
    "nv_inference_queue_duration_us": ("Requests' time waiting", _microseconds("queue")),
    "nv_inference_compute_input_duration_us": (
        "Requests' time while their batch was put together",
        _microseconds("compute_input"),
    ),
    "nv_inference_compute_infer_duration_us": (
        "Requests' time while their batch was in the model",
        _microseconds("compute_infer"),
    ),
    "nv_inference_compute_output_duration_us": (
        "Requests' time while their batch was taken apart",
        _microseconds("compute_output"),
    ),
    "nv_cache_num_hits_per_model": ("Requests answered from the cache", _count("cache_hit")),
    "nv_cache_num_misses_per_model": ("Requests not found in the cache", _count("cache_miss")),
}


def metrics_route(directory: Directory) -> web.RouteDef:
    async def scrape(request: web.Request) -> web.Response:
        models = (await directory.current()).models

        def read(broker: Broker) -> str:
            readings = [
                Reading(config, read_statistics(broker, name), read_backlog(broker, name))
                for name, config in models.items()
            ]
            ours = families(readings)
            taken = {family.name for family in ours}
            return render(ours + [f for f in read_families(broker, models) if f.name not in taken])

        text = await directory.run(read)
        return web.Response(body=text.encode(), headers={"Content-Type": _CONTENT_TYPE})

    return web.get("/metrics", scrape)


def families(readings: Iterable[Reading]) -> list[Family]:
    counters = {name: Family(name, text, "counter") for name, (text, _) in _COUNTERS.items()}
    failures = Family("nv_inference_request_failure", "Requests that failed", "counter")
    pending = Family("nv_inference_pending_request_count", "Requests that wait", "gauge")
    for config, counts, backlog in readings:
        for version in config.versions:
            labels = {"model": config.name, "version": str(version)}
            report = model_statistics(config.name, version, counts[version])
            for name, (_, value) in _COUNTERS.items():
                counters[name].samples.append((name, labels, value(report)))
            for reason in REASONS:
                count = counts[version][f"failures:{reason}"]
                failures.samples.append((failures.name, labels | {"reason": reason}, count))
            waiting = backlog.waiting if version == config.versions[-1] else 0
            pending.samples.append((pending.name, labels, waiting))
    return [*counters.values(), failures, pending]


def render(families: Iterable[Family]) -> str:
    """Written here, because prometheus-client would add `_total` to the name of each counter."""
    lines: list[str] = []
    for family in families:
        lines += (
            f"# HELP {family.name} {_escaped(family.description)}",
            f"# TYPE {family.name} {family.kind}",
        )
        for name, labels, value in family.samples:
            pairs = ",".join(f"{key}={_quoted(text)}" for key, text in sorted(labels.items()))
            number = str(int(value)) if float(value).is_integer() else repr(value)
            lines.append(f"{name}{{{pairs}}} {number}" if pairs else f"{name} {number}")
    return "\n".join([*lines, ""])


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', r"\"") + '"'
