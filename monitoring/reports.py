"""A model's counters, in the form of KServe's statistics extension."""

from collections import Counter
from typing import Any, TypeAlias

from ..broker.telemetry.statistics import PHASES, REASONS

Report: TypeAlias = dict[str, Any]

_PHASE_NAMES = {"input": "compute_input", "compute": "compute_infer", "output": "compute_output"}
_RESPONSE_OUTCOMES = ("success", "fail", "empty_response", "cancel")


def by_size(counts: Counter[str], name: str) -> dict[int, int]:
    """The values of the counters that are named `<name>:<size>`, by size in rising order."""
    pairs = (key.rpartition(":") for key in counts)
    return dict(
        sorted((int(size), counts[f"{name}:{size}"]) for key, _, size in pairs if key == name)
    )


def model_statistics(name: str, version: int, counts: Counter[str]) -> Report:
    """One version's statistics. As in Triton, a request's compute time is its whole batch's."""

    def duration(count: int, ns: int) -> Report:
        return {"count": count, "ns": ns}

    successes, hits = counts["successes"], counts["cache_hits"]
    # A request's own share of its batch, and the other requests' shares, which it sat through.
    phases_ns = {p: counts[f"{p}_ns"] + counts[f"shared_{p}_ns"] for p in PHASES}
    # Ensembles and decoupled models record `request_ns` with each success. For other models the
    # total is the sum of the costs. That sum is not used before the first success: it may hold the
    # costs of unfinished or failed streams, and the total would fall once `request_ns` replaced it.
    costs_ns = counts["queue_ns"] + sum(phases_ns.values()) if successes else 0
    total_ns = counts["request_ns"] or costs_ns
    sizes = by_size(counts, "batches")
    return {
        "name": name,
        "version": str(version),
        "last_inference": counts["last_ms"],
        "inference_count": counts["rows"],
        "execution_count": sum(sizes.values()),
        "inference_stats": {
            "success": duration(successes, total_ns),
            "fail": duration(sum(counts[f"failures:{reason}"] for reason in REASONS), 0),
            "queue": duration(successes, counts["queue_ns"]),
            **{_PHASE_NAMES[p]: duration(max(0, successes - hits), phases_ns[p]) for p in PHASES},
            "cache_hit": duration(hits, 0),
            "cache_miss": duration(counts["cache_misses"], 0),
        },
        "response_stats": _response_statistics(counts),
        "batch_stats": [
            {"batch_size": rows}
            | {
                _PHASE_NAMES[p]: duration(sizes[rows], counts[f"batch_{p}_ns:{rows}"])
                for p in PHASES
            }
            for rows in sizes
        ],
        "memory_usage": [],
    }


def _response_statistics(counts: Counter[str]) -> Report:
    """Counts and times for each position of a response in its stream.

    A response's time is how long the model took since the previous response.
    """
    report = {}
    indexes = {index for o in _RESPONSE_OUTCOMES for index in by_size(counts, f"responses_{o}")}
    for index in sorted(indexes):
        outcomes = {
            o: {
                "count": counts[f"responses_{o}:{index}"],
                "ns": counts[f"responses_{o}_ns:{index}"],
            }
            for o in _RESPONSE_OUTCOMES
        }
        computed = {key: sum(each[key] for each in outcomes.values()) for key in ("count", "ns")}
        written = {"count": outcomes["success"]["count"] + outcomes["fail"]["count"], "ns": 0}
        report[str(index)] = {"compute_infer": computed, "compute_output": written, **outcomes}
    return report
