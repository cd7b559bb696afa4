"""A GPU's memory, utilisation and power as gauges, under Triton's names."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from ...broker.telemetry.model_metrics import GPU_PREFIX, Meter, Series

log = logging.getLogger(__name__)

_INTERVAL_S = 2.0
_GAUGES: dict[str, tuple[str, Callable[[Any, Any], float]]] = {
    "utilization": (
        "The share of the time in which the GPU ran a kernel, from 0 to 1",
        lambda nvml, card: nvml.nvmlDeviceGetUtilizationRates(card).gpu / 100,
    ),
    "memory_total_bytes": (
        "The GPU's memory",
        lambda nvml, card: nvml.nvmlDeviceGetMemoryInfo(card).total,
    ),
    "memory_used_bytes": (
        "The GPU's memory that any process uses",
        lambda nvml, card: nvml.nvmlDeviceGetMemoryInfo(card).used,
    ),
    "power_usage": (
        "The GPU's power in watts",
        lambda nvml, card: nvml.nvmlDeviceGetPowerUsage(card) / 1000,
    ),
    "power_limit": (
        "The GPU's power limit in watts",
        lambda nvml, card: nvml.nvmlDeviceGetPowerManagementLimit(card) / 1000,
    ),
}


def watch_gpu(bus_id: str, meter: Meter) -> None:
    """Keeps the card's gauges up to date, from a thread that lasts as long as the process."""
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByPciBusId(bus_id)
        labels = (("gpu_uuid", nvml.nvmlDeviceGetUUID(card)),)
    except Exception as error:  # NVML's error class is out of reach if the import failed.
        log.warning("there will be no GPU metrics, since NVML cannot be used: %s", error)
        return

    def watch() -> None:
        while True:
            for name, (description, read) in _GAUGES.items():
                with contextlib.suppress(nvml.NVMLError):  # Not every card has every figure.
                    value = read(nvml, card)
                    meter.declare(GPU_PREFIX + name, description, "gauge")
                    meter.set(Series(GPU_PREFIX + name, labels), value)
            time.sleep(_INTERVAL_S)

    threading.Thread(target=watch, name="gpu", daemon=True).start()
