"""Fields that this release does not honour: an error if results would change, else a warning."""

from typing import Any

from ..core.config import Document
from ..core.names import suggest

_HONOURED = ("batchline.max_attempts", "batchline.result_ttl_seconds")

_REFUSED = (
    "batch_input",
    "batch_output",
    "batchline.allowed_batch_sizes",
    "batchline.pad",
    "batchline.split_large_requests",
    "batchline.trim",
    "batchline.when",
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "instance_group.passive",
    "model_operations.op_library_filename",
    "model_repository_agents.agents",
    "model_transaction_policy.decoupled",
    "output.is_non_linear_format_io",
    "runtime",
    "sequence_batching",
)

_IGNORED = (
    "batchline.adaptive_batching",
    "batchline.execution_timeout_seconds",
    "cc_model_filenames",
    "dynamic_batching.default_queue_policy",
    "dynamic_batching.preserve_ordering",
    "dynamic_batching.priority_levels",
    "dynamic_batching.priority_queue_policy",
    "ensemble_scheduling.max_inflight_requests",
    "instance_group.gpus",
    "instance_group.host_policy",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "metric_tags",
    "model_metrics",
    "model_warmup",
    "optimization",
    "parameters.EXECUTION_ENV_PATH",
    "response_cache.enable",
)


def check_support(document: Document) -> list[str]:
    """Returns the warnings. Raises `ValueError`."""
    ours = [path for path in (*_HONOURED, *_REFUSED, *_IGNORED) if path.startswith("batchline.")]
    for name in document.get("batchline", {}):
        if f"batchline.{name}" not in ours:
            hint = suggest(str(name), [path.removeprefix("batchline.") for path in ours])
            raise ValueError(f"unknown field 'batchline.{name}'; {hint}")
    if refused := [path for path in _REFUSED if _is_set(document, path)]:
        raise ValueError(f"this release does not support {', '.join(refused)}")
    if any(group["kind"] == "KIND_GPU" for group in document["instance_group"]):
        raise ValueError("this release does not support KIND_GPU; use KIND_CPU in instance_group")
    return [f"{path} is ignored in this release" for path in _IGNORED if _is_set(document, path)]


def _is_set(value: Any, path: str) -> bool:
    if not path:
        return bool(value)
    if isinstance(value, list):
        return any(_is_set(item, path) for item in value)
    name, _, rest = path.partition(".")
    return name in value and _is_set(value[name], rest)
