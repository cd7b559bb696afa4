"""Metadata, configuration, statistics and the index, as the JSON that both protocols send."""

import importlib.metadata
from collections import Counter
from typing import Any, TypeAlias

from ..broker.statistics import PHASES, REASONS
from ..core.config import ModelConfig, TensorSpec
from .view import View

Report: TypeAlias = dict[str, Any]

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "generate",
    "jobs",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)
_PHASE_NAMES = {"input": "compute_input", "compute": "compute_infer", "output": "compute_output"}


def server_metadata() -> Report:
    version = importlib.metadata.version("batchline")
    return {"name": "batchline", "version": version, "extensions": list(EXTENSIONS)}


def model_metadata(config: ModelConfig, version: int | None) -> Report:
    def tensor(spec: TensorSpec) -> Report:
        return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.full_dims)}

    return {
        "name": config.name,
        "versions": list(map(str, config.versions if version is None else [version])),
        "platform": config.document["platform"] or config.backend,
        "inputs": list(map(tensor, config.inputs.values())),
        "outputs": list(map(tensor, config.outputs.values())),
    }


def model_config(config: ModelConfig) -> Report:
    return {k: v for k, v in config.document.items() if k not in ("batchline", "derived")}


def repository_index(view: View, only_ready: bool) -> list[Report]:
    reports = []
    for entry in view.index():
        report = {"name": entry.name}
        if entry.version is not None:
            report["version"] = str(entry.version)
        if entry.obstacle is None:
            reports.append(report | {"state": "READY"})
        elif not only_ready:
            reports.append(report | {"state": "UNAVAILABLE", "reason": entry.obstacle})
    return reports


def model_statistics(name: str, version: int, counts: Counter[str]) -> Report:
    """As in Triton, a request's compute time is that of its whole batch."""

    def duration(count: int, ns: int) -> Report:
        return {"count": count, "ns": ns}

    successes, hits = counts["successes"], counts["cache_hits"]
    phases_ns = {p: counts[f"{p}_ns"] + counts[f"shared_{p}_ns"] for p in PHASES}
    total_ns = counts["request_ns"] or counts["queue_ns"] + sum(phases_ns.values())
    sizes = sorted(int(key[8:]) for key in counts if key.startswith("batches:"))
    return {
        "name": name,
        "version": str(version),
        "last_inference": counts["last_ms"],
        "inference_count": counts["rows"],
        "execution_count": sum(counts[f"batches:{rows}"] for rows in sizes),
        "inference_stats": {
            "success": duration(successes, total_ns),
            "fail": duration(sum(counts[f"failures:{reason}"] for reason in REASONS), 0),
            "queue": duration(successes, counts["queue_ns"]),
            **{_PHASE_NAMES[p]: duration(max(0, successes - hits), phases_ns[p]) for p in PHASES},
            "cache_hit": duration(hits, 0),
            "cache_miss": duration(counts["cache_misses"], 0),
        },
        "response_stats": {},
        "batch_stats": [
            {"batch_size": rows}
            | {
                _PHASE_NAMES[p]: duration(counts[f"batches:{rows}"], counts[f"batch_{p}_ns:{rows}"])
                for p in PHASES
            }
            for rows in sizes
        ],
        "memory_usage": [],
    }
