"""Fields that this release does not honour: an error if results would change, else a warning."""

from collections.abc import Iterator
from typing import Any

from ..core.config import Document
from .backends import has_torch_runtime, is_python_based, runs_python
from .defaults import OPTIMIZATION
from .findings import Findings

#: Setting any of these is a fault, since ignoring it would change a model's results.
REFUSED = (
    "ensemble_scheduling.step.model_namespace",
    "input.is_non_linear_format_io",
    "instance_group.passive",
    "model_operations.op_library_filename",
    "model_repository_agents.agents",
    "output.is_non_linear_format_io",
    "runtime",
)

#: Setting any of these is only a warning.
IGNORED = (
    "cc_model_filenames",
    "instance_group.host_policy",
    "instance_group.profile",
    "instance_group.rate_limiter",
    "instance_group.secondary_devices",
    "metric_tags",
    "model_metrics",
    "optimization",
    "sequence_batching.oldest.preserve_ordering",
    "sequence_batching.state.use_growable_memory",
    "sequence_batching.state.use_same_buffer_for_input_output",
)


def check_support(document: Document, findings: Findings) -> None:
    # Skip the values that Triton fills in by itself. Nobody asked for them, but they come back
    # when a client reads a configuration and passes it to a load call.
    asked = dict(document)
    if document.get("optimization") == OPTIMIZATION:
        del asked["optimization"]
    is_usual = document["runtime"] == f"libtriton_{document['backend']}.so"
    if is_usual or has_torch_runtime(document) or is_python_based(document):
        del asked["runtime"]

    for path in REFUSED:
        if field := next(_fields_set(asked, path), None):
            findings.fault(field, f"this release does not support {path}")
    if field := next(_fields_set(asked, "sequence_batching.iterative_sequence"), None):
        if not runs_python(document):
            findings.fault(field, "iterative_sequence is only for Python models")
        elif document["sequence_batching"]["state"]:
            findings.fault(field, "iterative_sequence rules out sequence_batching.state")
    for path in IGNORED:
        if field := next(_fields_set(asked, path), None):
            findings.warn(field, f"{path} is ignored in this release")


def _fields_set(value: Any, path: str, field: str = "") -> Iterator[str]:
    """The fields at this path that are set, each with its indices."""
    if not path:
        if value:
            yield field.removeprefix(".")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _fields_set(item, path, f"{field}[{index}]")
    else:
        name, _, rest = path.partition(".")
        if name in value:
            yield from _fields_set(value[name], rest, f"{field}.{name}")
