"""Turns a reading of the fleet into Prometheus families. docs/monitoring.md lists them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..broker.telemetry.model_metrics import Family, Kind
from ..broker.telemetry.statistics import ANY_VERSION, REASONS
from ..core.config import ModelConfig
from .readings import ModelReading, demand
from .reports import by_size, model_statistics

#: The upper bounds of histogram buckets: 1 to 4,096 rows, and 64 microseconds to about 268 s.
_ROW_BOUNDS = [2**n for n in range(13)]
_WAIT_BOUNDS_US = [4**n for n in range(3, 15)]
#: For each of Triton's `_duration_us` counters, its name in the statistics and its description.
_DURATIONS = {
    "request": ("success", "Requests' whole time"),
    "queue": ("queue", "Requests' time waiting"),
    "compute_input": ("compute_input", "Requests' time while their batch was put together"),
    "compute_infer": ("compute_infer", "Requests' time while their batch was in the model"),
    "compute_output": ("compute_output", "Requests' time while their batch was taken apart"),
}


class _Families(dict[str, Family]):
    """Gathers samples into their families, by name."""

    def add(self, name: str, kind: Kind, text: str, labels: dict[str, str], value: float) -> None:
        self.setdefault(name, Family(name, text, kind)).samples.append((name, labels, value))

    def add_histogram(
        self,
        name: str,
        text: str,
        labels: dict[str, str],
        counts: Mapping[int, int],
        bounds: Sequence[int],
        total: float,
        unit: float = 1,
    ) -> None:
        """`counts` says how often each size was seen, and `total` is the sum to report.

        Sizes and `bounds` are in the same unit. A bound is divided by `unit` for its `le` label.
        """
        samples = self.setdefault(name, Family(name, text, "histogram")).samples
        for bound in bounds:
            below = sum(count for size, count in counts.items() if size <= bound)
            samples.append((f"{name}_bucket", labels | {"le": str(bound / unit)}, below))
        samples += (
            (f"{name}_bucket", labels | {"le": "+Inf"}, sum(counts.values())),
            (f"{name}_count", labels, sum(counts.values())),
            (f"{name}_sum", labels, total),
        )


def queue_families(readings: Mapping[str, ModelReading]) -> list[Family]:
    """What autoscalers and alerts need. Every port serves these, so query them with `max`."""
    found = _Families()
    demands = demand(readings)
    for model, reading in readings.items():
        for name, text, value in (
            ("unfinished_requests", "Requests and steps that wait or run", reading.unfinished),
            ("oldest_request_age_seconds", "Of those in Redis", reading.backlog.oldest_s),
            ("demand", "Unfinished work, with what ensembles hold back for it", demands.get(model)),
            ("ready_instances", "Or for an ensemble, coordinators", reading.instances),
        ):
            if value is not None:
                found.add(f"batchline_{name}", "gauge", text, {"model": model}, value)
    return list(found.values())


def fleet_families(readings: Mapping[str, ModelReading]) -> list[Family]:
    """One port serves these at a time, so that a sum over all of them is right."""
    found = _Families()
    for model, reading in readings.items():
        if (config := reading.config) is None:
            continue
        for version in config.versions:
            labels = {"model": model, "version": str(version)}
            counts = reading.counts[version]
            # The backlog is the whole model's, so it is reported once, under the last version.
            waiting = reading.backlog.waiting if version == config.versions[-1] else 0
            _add_triton_series(found, labels, counts, waiting)
            if not config.is_ensemble:
                _add_batches(found, labels, counts)
                _add_bytes(found, labels, counts)
        if not config.is_ensemble:
            _add_settings(found, config)
            _add_tenants(found, model, reading.counts[ANY_VERSION])
        for name, text in (
            ("retries", "Requests and steps taken back from a process that went away"),
            ("postponed", "Times that a request was made to wait by a model's Retry"),
            ("dead_letters", "Requests put into the dead letters"),
        ):
            count = reading.counts[ANY_VERSION][name]
            found.add(f"batchline_{name}_total", "counter", text, {"model": model}, count)
    return list(found.values())


def _add_triton_series(
    found: _Families, labels: dict[str, str], counts: Counter[str], waiting: int
) -> None:
    """The series that have Triton's names, so that its dashboards work."""
    report = model_statistics(labels["model"], int(labels["version"]), counts)
    hits, misses = counts["cache_hits"], counts["cache_misses"]
    for name, text, value in (
        ("nv_inference_request_success", "Requests that succeeded", counts["successes"]),
        ("nv_inference_count", "Rows computed", report["inference_count"]),
        ("nv_inference_exec_count", "Batches run", report["execution_count"]),
        ("nv_cache_num_hits_per_model", "Requests answered from the cache", hits),
        ("nv_cache_num_misses_per_model", "Requests not found in the cache", misses),
    ):
        found.add(name, "counter", text, labels, value)
    for name, (statistic, text) in _DURATIONS.items():
        duration_us = report["inference_stats"][statistic]["ns"] // 1000
        found.add(f"nv_inference_{name}_duration_us", "counter", text, labels, duration_us)
    for reason in REASONS:
        why = labels | {"reason": reason}
        count = counts[f"failures:{reason}"]
        found.add("nv_inference_request_failure", "counter", "Requests that failed", why, count)
    found.add("nv_inference_pending_request_count", "gauge", "Requests that wait", labels, waiting)


def _add_batches(found: _Families, labels: dict[str, str], counts: Counter[str]) -> None:
    batches = by_size(counts, "batches")
    # Move each batch that was padded from its own size to the size that it was padded to.
    padded = Counter(batches) - Counter(by_size(counts, "padded_from"))
    padded.update(by_size(counts, "padded_to"))
    total_rows = sum(rows * count for rows, count in batches.items())
    for name, text, sizes, total in (
        ("input", "Rows in each request", by_size(counts, "requests_of"), counts["rows"]),
        ("processed", "Rows in each batch, without padding", batches, total_rows),
        ("padded", "Rows in each batch, with padding", padded, total_rows + counts["padding_rows"]),
    ):
        found.add_histogram(f"batchline_{name}_batch_size", text, labels, sizes, _ROW_BOUNDS, total)
    found.add_histogram(
        "batchline_batch_delay_seconds",
        "From each request's arrival to the start of its batch",
        labels,
        by_size(counts, "waits_us"),
        _WAIT_BOUNDS_US,
        counts["queue_ns"] / 1e9,
        unit=1e6,
    )


def _add_bytes(found: _Families, labels: dict[str, str], counts: Counter[str]) -> None:
    text = "Tensor bytes that steps passed on"
    for path in ("inline", "shared", "device"):
        count = counts[f"step_bytes:{path}"]
        found.add("batchline_step_bytes_total", "counter", text, labels | {"path": path}, count)
    text = "Tensor bytes copied to or from a GPU"
    for way in ("host_to_device", "device_to_host"):
        count = counts[f"{way}_bytes"]
        found.add("batchline_copied_bytes_total", "counter", text, labels | {"way": way}, count)


def _add_tenants(found: _Families, model: str, counts: Counter[str]) -> None:
    name, text = "batchline_tenant_compute_seconds_total", "A tenant's share of the model's batches"
    for counter, nanoseconds in sorted(counts.items()):
        kind, _, tenant = counter.partition(":")
        if kind == "tenant_compute_ns":
            found.add(name, "counter", text, {"model": model, "tenant": tenant}, nanoseconds / 1e9)


def _add_settings(found: _Families, config: ModelConfig) -> None:
    batching = config.batching
    labels = {"model": config.name}
    for name, value in (
        ("max_batch_size", batching.max_rows),
        ("max_queue_delay_seconds", batching.max_delay_s),
        ("max_enqueued_batches", config.queueing.max_rows // batching.max_rows),
    ):
        found.add(f"batchline_{name}", "gauge", "The model's setting", labels, value)
    for rows in batching.allowed_rows:
        size = labels | {"size": str(rows)}
        found.add("batchline_allowed_batch_size", "gauge", "1 for each allowed size", size, 1)
