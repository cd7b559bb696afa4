"""Metadata and the index, as the JSON that both protocols send."""

import importlib.metadata

from ..broker.fleet.view import FleetView
from ..core.config import ModelConfig, TensorSpec
from ..monitoring.reports import Report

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
#: Read at once: a look-up that fails for lack of open files is remembered as "not installed".
_VERSION = next((d.version for d in importlib.metadata.distributions(name="batchline")), "unknown")


def server_metadata() -> Report:
    return {"name": "batchline", "version": _VERSION, "extensions": list(EXTENSIONS)}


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


def repository_index(view: FleetView, only_ready: bool) -> list[Report]:
    reports = []
    for entry in view.index():
        report = {"name": entry.name, "version": str(entry.version)}
        if entry.version is None:
            reports.append({"name": entry.name})
        elif entry.obstacle is None:
            reports.append(report | {"state": "READY"})
        else:
            reports.append(report | {"state": "UNAVAILABLE", "reason": entry.obstacle})
    return [report for report in reports if not only_ready or report.get("state") == "READY"]
