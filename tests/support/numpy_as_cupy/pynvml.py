"""A stand-in for NVML, with one card that has no power meter."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetHandleByPciBusId(bus_id):
    return bus_id


def nvmlDeviceGetUUID(card):
    return f"GPU-{card}"


def nvmlDeviceGetUtilizationRates(card):
    return SimpleNamespace(gpu=75)


def nvmlDeviceGetMemoryInfo(card):
    return SimpleNamespace(total=8000, used=1000)


def nvmlDeviceGetPowerUsage(card):
    raise NVMLError


nvmlDeviceGetPowerManagementLimit = nvmlDeviceGetPowerUsage
