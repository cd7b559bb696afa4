"""What makes a model's scheduling settings valid."""

from collections.abc import Callable, Mapping
from typing import Any

from ..core.config import Document, ModelConfig, TensorSpec
from ..core.convert import to_tensor
from ..core.messages import is_duration
from ..core.names import brief, suggest
from ..core.shapes import ANY, fits
from ..core.window import MAX_OPEN_STREAMS
from .findings import Findings
from .tenants import check_tenants

#: Each level is a queue of its own, which every read looks at.
MAX_PRIORITY_LEVELS = 64


def _is_positive(value: object) -> bool:
    return type(value) is int and 0 < value < 2**31


def _is_sizes(value: Any) -> bool:
    return type(value) is list and all(map(_is_positive, value)) and value == sorted(set(value))


def _is_map_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: (
        type(value) is dict
        and all(type(name) is str and type(item) in kinds for name, item in value.items())
    )


#: The fields of the `batchline` section, each with a test of its value and what that expects.
OUR_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "adaptive_batching": (lambda value: type(value) is bool, "true or false"),
    "allowed_batch_sizes": (_is_sizes, "a list of rising sizes"),
    "execution_timeout_seconds": (is_duration, "a number of seconds above 0"),
    "failed_max_bytes": (
        lambda value: type(value) is int and 0 <= value < 2**63,
        "a number of bytes",
    ),
    "failed_ttl_seconds": (is_duration, "a number of seconds above 0"),
    "max_attempts": (_is_positive, "an integer of 1 or more"),
    "max_enqueued_batches": (_is_positive, "an integer of 1 or more"),
    "max_streams": (
        lambda value: _is_positive(value) and value <= MAX_OPEN_STREAMS,
        f"an integer from 1 to {MAX_OPEN_STREAMS}",
    ),
    "openai": (lambda value: type(value) is dict, "a mapping"),
    "pad": (_is_map_of(int, float, bool, str), "a map from inputs to fill values"),
    "result_ttl_seconds": (is_duration, "a number of seconds above 0"),
    "split_large_requests": (lambda value: type(value) is bool, "true or false"),
    "tenants": (lambda value: type(value) is dict, "a map from tenants to their settings"),
    "trim": (_is_map_of(str), "a map from outputs to inputs"),
    "when": (_is_map_of(str), "a map from steps' models to tensors"),
}
#: The fields that change how batches are formed, and so need a plain model that batches.
_BATCHING_FIELDS = (
    "adaptive_batching",
    "allowed_batch_sizes",
    "pad",
    "split_large_requests",
    "trim",
)


def check_settings(document: Document, findings: Findings) -> None:
    """Check each field of the `batchline` section by itself."""
    section = document.get("batchline", {})
    if not isinstance(section, dict):
        findings.fault("batchline", f"batchline must be a mapping, not {brief(section)}")
        return
    for name, value in section.items():
        field = f"batchline.{name}"
        with findings.about(field):
            if name not in OUR_FIELDS:
                raise ValueError(f"unknown field {field!r}; {suggest(str(name), OUR_FIELDS)}")
            is_valid, expected = OUR_FIELDS[name]
            if not is_valid(value):
                raise ValueError(f"{field} must be {expected}, not {brief(value)}")
            if name == "tenants":
                check_tenants(value)


def sound_settings(document: Document) -> Document:
    """The fields of the `batchline` section that have no fault of their own."""
    section = document.get("batchline")
    if not isinstance(section, dict):
        return {}
    sound = {}
    for name, value in section.items():
        findings = Findings()
        check_settings({"batchline": {name: value}}, findings)
        if not findings.faults:
            sound[name] = value
    return sound


def drop_what_cannot_apply(document: Document, findings: Findings) -> None:
    """Clear, with a warning, the queue settings that Triton accepts but that cannot apply.

    They are cleared in the document itself, so that every process that reads it agrees.
    """
    if (section := document.get("dynamic_batching")) is None:
        return
    if section["priority_queue_policy"] and not section["priority_levels"]:
        section["priority_queue_policy"] = {}
        findings.warn(
            "dynamic_batching.priority_queue_policy",
            "priority_queue_policy is ignored without priority_levels",
        )
    is_decoupled = document.get("model_transaction_policy", {}).get("decoupled")
    if section["preserve_ordering"] and is_decoupled:
        section["preserve_ordering"] = False
        findings.warn(
            "dynamic_batching.preserve_ordering",
            "preserve_ordering is ignored; each stream keeps only its own order",
        )


def check_combination(config: ModelConfig, findings: Findings) -> None:
    """Check the scheduling fields against each other, and against the model's tensors."""
    ours = config.document.get("batchline", {})
    for field in (f"batchline.{name}" for name in _BATCHING_FIELDS if ours.get(name)):
        if config.is_ensemble or config.decoupled or config.stateful or config.iteration:
            findings.fault(field, f"{field} is not for ensembles, decoupled or stateful models")
        elif not config.max_batch_size:
            findings.fault(field, f"{field} needs a max_batch_size above 0")
    if ours.get("when") and not config.is_ensemble:
        findings.fault("batchline.when", "batchline.when is only for ensembles")
    if ours.get("max_streams") and config.is_ensemble:
        findings.fault("batchline.max_streams", "set batchline.max_streams on the step's model")
    elif ours.get("max_streams") and config.iteration:
        findings.fault("batchline.max_streams", "batchline.max_streams is not for iterative models")
    if "dynamic_batching" in config.document and not config.max_batch_size:
        findings.warn(
            "dynamic_batching", "dynamic_batching merges no requests while max_batch_size is 0"
        )
    batcher = "sequence_batching.oldest" if config.stateful else "dynamic_batching"
    for field, check in (
        ("batchline.allowed_batch_sizes", _check_allowed_sizes),
        (f"{batcher}.preferred_batch_size", _check_preferred_sizes),
        (batcher, _check_queueing),
        ("batchline.pad", _check_padding),
        ("batch_input" if config.document["batch_input"] else "batch_output", _check_ragged),
        ("sequence_batching", _check_state),
    ):
        with findings.about(field):
            check(config)
    if config.pad:
        _warn_of_untrimmed(config, findings)


def _warn_of_untrimmed(config: ModelConfig, findings: Findings) -> None:
    """Warn of outputs that may keep padding. It is no fault, since an output's variable size may
    have nothing to do with a padded input's.
    """
    for name, spec in config.outputs.items():
        if ANY in spec.dims and name not in config.trim:
            findings.warn(
                "batchline.pad",
                f"output {name!r} is not in batchline.trim, so a response keeps any padding in it",
            )


def _check_allowed_sizes(config: ModelConfig) -> None:
    batching, most = config.batching, config.max_batch_size
    if not (most and batching.allowed_rows):
        return
    if batching.max_rows > most or (batching.max_rows < most and not batching.splits):
        raise ValueError(
            f"the last of batchline.allowed_batch_sizes is {batching.max_rows} but must be "
            f"max_batch_size, {most}, or less with split_large_requests"
        )


def _check_preferred_sizes(config: ModelConfig) -> None:
    most = min(config.batching.max_rows, config.max_batch_size)
    for size in config.batching.preferred_rows:
        if not 0 < size <= most:
            raise ValueError(f"preferred_batch_size {size} must be from 1 to {most}")


def _check_queueing(config: ModelConfig) -> None:
    queueing = config.queueing
    if (levels := queueing.levels) > MAX_PRIORITY_LEVELS:
        raise ValueError(f"priority_levels is {levels} but the most is {MAX_PRIORITY_LEVELS}")
    if levels and not 0 < queueing.default_level <= levels:
        raise ValueError(
            f"default_priority_level {queueing.default_level} must be from 1 to "
            f"priority_levels, {levels}"
        )
    for level in queueing.policies:
        if not 0 < level <= levels:
            raise ValueError(
                f"priority_queue_policy has level {level}, but priority_levels is {levels}"
            )
    policies = (queueing.default_policy, *queueing.policies.values())
    delays = any(p.delays and (p.default_timeout_s or p.allows_override) for p in policies)
    if queueing.preserves_order and (levels > 1 or delays):
        raise ValueError("preserve_ordering rules out priority_levels, and DELAY with a timeout")
    if queueing.max_rows and config.stateful:
        raise ValueError("batchline.max_enqueued_batches would leave gaps in a sequence")


def _find(name: str, specs: Mapping[str, TensorSpec], if_absent: str) -> TensorSpec:
    if name not in specs:
        raise ValueError(f"{if_absent}; {suggest(name, specs)}")
    return specs[name]


def _check_padding(config: ModelConfig) -> None:
    for name, fill in config.pad.items():
        spec = _find(name, config.inputs, f"batchline.pad names no input {name!r}")
        if ANY not in spec.dims or spec.ragged or spec.is_shape_tensor:
            raise ValueError(f"batchline.pad: {name!r} needs a -1 in dims, and cannot be ragged")
        try:
            to_tensor(fill, spec.datatype)
        except ValueError as error:
            raise ValueError(f"batchline.pad: the value for {name!r} {error}") from None
    for name, source in config.trim.items():
        spec = _find(name, config.outputs, f"batchline.trim names no output {name!r}")
        if source not in config.pad:
            raise ValueError(f"batchline.trim: {source!r} is not in batchline.pad")
        if spec.dims.count(ANY) != config.inputs[source].dims.count(ANY) or spec.is_shape_tensor:
            raise ValueError(f"batchline.trim: {name!r} needs as many -1 in dims as {source!r} has")


def _check_ragged(config: ModelConfig) -> None:
    for kind in ("batch_input", "batch_output"):
        for item in config.document[kind]:
            sources = [config.inputs.get(name) for name in item["source_input"]]
            if len(sources) != 1 or not sources[0] or not sources[0].batched or sources[0].optional:
                raise ValueError(f"a {kind}'s source_input must be one required input that batches")
            if kind == "batch_input" and item["data_type"] not in ("TYPE_INT32", "TYPE_FP32"):
                raise ValueError("a batch_input's data_type must be INT32 or FP32")
            for name in item["target_name"]:
                if kind == "batch_input" and name in config.inputs:
                    raise ValueError(f"batch_input {name!r} has the name of an input")
                if kind == "batch_output":
                    _find(name, config.outputs, f"batch_output {name!r} is no output")


def _check_state(config: ModelConfig) -> None:
    if (sequencing := config.sequencing or config.iteration) is None:
        return
    if sequencing.slots < 1 or not 0 <= sequencing.min_utilization <= 1:
        raise ValueError("max_candidate_sequences or minimum_slot_utilization is out of range")
    for control in sequencing.controls:
        if control.name in config.inputs:
            raise ValueError(f"control_input {control.name!r} has the name of an input")
    for state in sequencing.states:
        if not (state.input and state.output and state.dims) or state.datatype == "INVALID":
            raise ValueError("a state needs input_name, output_name, data_type and dims")
        if state.input in config.inputs:
            raise ValueError(f"state {state.input!r} has the name of an input")
        if min(state.initial_dims, default=-1) < 0 or not fits(state.dims, state.initial_dims):
            raise ValueError(
                f"state {state.input!r} has an initial_state that does not fit its dims"
            )
