"""Fields that this release does not honour: an error if results would change, else a warning."""

from typing import Any

from ..core.config import Document

_REFUSED = (
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "instance_group.passive",
    "model_operations.op_library_filename",
    "model_repository_agents.agents",
    "output.is_non_linear_format_io",
    "runtime",
    "sequence_batching.iterative_sequence",
)

_IGNORED = (
    "batchline.execution_timeout_seconds",
    "cc_model_filenames",
    "instance_group.gpus",
    "instance_group.host_policy",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "metric_tags",
    "model_metrics",
    "optimization",
    "output.label_filename",
    "parameters.EXECUTION_ENV_PATH",
    "sequence_batching.oldest.preserve_ordering",
)


def check_support(document: Document) -> list[str]:
    """Returns the warnings. Raises `ValueError`."""
    if refused := [path for path in _REFUSED if _is_set(document, path)]:
        raise ValueError(f"this release does not support {', '.join(refused)}")
    if any(group["kind"] == "KIND_GPU" for group in document["instance_group"]):
        raise ValueError("this release does not support KIND_GPU; use KIND_CPU in instance_group")
    warnings = [
        f"{path} is ignored in this release" for path in _IGNORED if _is_set(document, path)
    ]
    if "dynamic_batching" in document and not document["max_batch_size"]:
        warnings.append("dynamic_batching merges no requests while max_batch_size is 0")
    return warnings


def _is_set(value: Any, path: str) -> bool:
    if not path:
        return bool(value)
    if isinstance(value, list):
        return any(_is_set(item, path) for item in value)
    name, _, rest = path.partition(".")
    return name in value and _is_set(value[name], rest)
