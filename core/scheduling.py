"""The parts of a configuration that say how requests wait, batch and form sequences."""

from dataclasses import dataclass, field
from typing import Any, Self

from .datatypes import from_config_name
from .shapes import Shape

_DEFAULT_IDLE_S = 1.0
_CONTROL_VALUES = {
    "int32_false_true": "INT32",
    "fp32_false_true": "FP32",
    "bool_false_true": "BOOL",
}


@dataclass(frozen=True, slots=True)
class Batching:
    """How a model's requests are put together into batches."""

    #: The most rows in one run.
    max_rows: int
    preferred_rows: frozenset[int] = frozenset()
    max_delay_s: float = 0.0
    #: Whether requests may share a batch at all.
    merges: bool = True
    #: Whether a request may be spread over batches.
    splits: bool = False
    #: Batch sizes. If there are any, a batch is padded up to one of them.
    allowed_rows: tuple[int, ...] = ()
    adaptive: bool = False
    #: Whether requests of unequal lengths are padded to share a batch.
    pads: bool = False

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        ours = document.get("batchline", {})
        sequence = document.get("sequence_batching", {})
        strategy = sequence.get("oldest") or sequence.get("direct") or {}
        section = document.get("dynamic_batching") or strategy
        allowed = tuple(ours.get("allowed_batch_sizes", ()))
        adaptive = ours.get("adaptive_batching", False)
        preferred = frozenset(section.get("preferred_batch_size", ()))
        max_size = document["max_batch_size"]
        return cls(
            max_rows=allowed[-1] if allowed else max(1, max_size),
            # Triton's default is to prefer only max_batch_size. That is the same as no preference,
            # since a full batch never waits.
            preferred_rows=frozenset() if max_size and preferred == {max_size} else preferred,
            max_delay_s=section.get("max_queue_delay_microseconds", 0) / 1e6,
            merges=max_size > 0 and bool(section or sequence or adaptive),
            splits=ours.get("split_large_requests", False),
            allowed_rows=allowed,
            adaptive=adaptive,
            pads=bool(ours.get("pad")),
        )


@dataclass(frozen=True, slots=True)
class QueuePolicy:
    """How many requests of one priority level may wait, and for how long."""

    #: The most requests that may wait; 0 for no limit.
    max_size: int = 0
    default_timeout_s: float | None = None
    allows_override: bool = False
    #: Whether a request that has waited out its timeout goes behind the others, and does not fail.
    delays: bool = False

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        return cls(
            max_size=document["max_queue_size"],
            default_timeout_s=document["default_timeout_microseconds"] / 1e6 or None,
            allows_override=document["allow_timeout_override"],
            delays=document["timeout_action"] == "DELAY",
        )

    def timeout_s(self, asked_s: float | None) -> float | None:
        """As in Triton, a request can shorten the timeout but not lengthen it."""
        if asked_s is None or not self.allows_override:
            return self.default_timeout_s
        return min(asked_s, self.default_timeout_s or asked_s)


@dataclass(frozen=True, slots=True)
class Queueing:
    """A model's priority levels, and the limits on what waits in them."""

    levels: int = 0
    default_level: int = 0
    default_policy: QueuePolicy = QueuePolicy()
    policies: dict[int, QueuePolicy] = field(default_factory=dict)
    #: The most rows that may wait, over all levels; 0 for no limit.
    max_rows: int = 0
    preserves_order: bool = False
    #: Whether there is any limit or timeout, so that Redis must know which requests are waiting.
    has_policies: bool = False

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        # An ensemble has the levels of its steps, so that priority counts in its own queue too.
        section = document.get("dynamic_batching") or document.get("derived", {})
        default = section.get("default_queue_policy")
        default_policy = QueuePolicy.from_document(default) if default else QueuePolicy()
        policies = {
            int(level): QueuePolicy.from_document(policy)
            for level, policy in section.get("priority_queue_policy", {}).items()
        }
        batches = document.get("batchline", {}).get("max_enqueued_batches", 0)
        levels = section.get("priority_levels", 0)
        return cls(
            levels=levels,
            default_level=section["default_priority_level"] if levels else 0,
            default_policy=default_policy,
            policies=policies,
            max_rows=batches * Batching.from_document(document).max_rows,
            preserves_order=section.get("preserve_ordering", False),
            has_policies=bool(batches or policies or default_policy != QueuePolicy()),
        )

    def level(self, priority: int) -> int:
        return priority if 0 < priority <= self.levels else self.default_level

    def policy(self, level: int) -> QueuePolicy:
        return self.policies.get(level, self.default_policy)


def rank(level: int, *, late: bool = False) -> int:
    """A request's place in the order of service, lowest first.

    Each priority level has two ranks. The second is for `late` requests: those that have outlasted
    a queue timeout whose action is DELAY. Rank 0 comes before every priority level.
    """
    return 2 * level + late


def level_of(rank: int) -> int:
    return rank // 2


def is_late(rank: int) -> bool:
    """Whether this is the rank of a level's delayed requests."""
    return rank % 2 == 1


@dataclass(frozen=True, slots=True)
class Control:
    """An input that tells a model where a request stands in its sequence."""

    name: str
    #: START, END, READY or CORRID.
    kind: str
    datatype: str
    #: The values that stand for false and for true. Empty for CORRID, which is the sequence's id.
    false_true: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class State:
    """An output that is kept, and given back as an input with the sequence's next request."""

    input: str
    output: str
    datatype: str
    dims: Shape
    initial_dims: Shape
    #: A file in the model's `initial_state` folder. Without one, the state starts as zeros.
    initial_file: str


@dataclass(frozen=True, slots=True)
class Sequencing:
    """How a stateful model's sequences hold slots, and what is kept between their requests."""

    #: Whether each sequence keeps its own row of the batch.
    direct: bool
    #: How many sequences an instance holds at once.
    slots: int
    #: Triton's `max_sequence_idle_microseconds` and `minimum_slot_utilization`.
    idle_s: float
    min_utilization: float
    controls: tuple[Control, ...]
    states: tuple[State, ...]

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self | None:
        if (section := document.get("sequence_batching")) is None:
            return None
        oldest = section.get("oldest")
        return cls(
            direct=oldest is None,
            slots=(oldest or {}).get("max_candidate_sequences")
            or max(1, document["max_batch_size"]),
            idle_s=section["max_sequence_idle_microseconds"] / 1e6 or _DEFAULT_IDLE_S,
            min_utilization=section.get("direct", {}).get("minimum_slot_utilization", 0.0),
            controls=tuple(map(_control, section["control_input"])),
            states=tuple(map(_state, section["state"])),
        )


def _control(document: dict[str, Any]) -> Control:
    name = document["name"]
    if not name or len(document["control"]) != 1:
        raise ValueError(f"control_input {name!r} needs a name and exactly one control")
    [control] = document["control"]
    kind = control["kind"].removeprefix("CONTROL_SEQUENCE_")
    if kind == "CORRID":
        datatype = from_config_name(control["data_type"])
        if datatype not in ("UINT64", "INT64", "UINT32", "INT32", "BYTES"):
            raise ValueError(f"control_input {name!r} needs a 32 or 64-bit integer or string type")
        return Control(name, kind, datatype, ())
    given = [key for key in _CONTROL_VALUES if control[key]]
    if len(given) != 1 or len(control[given[0]]) != 2:
        raise ValueError(
            f"control_input {name!r} needs two values in one of {', '.join(_CONTROL_VALUES)}"
        )
    return Control(name, kind, _CONTROL_VALUES[given[0]], tuple(control[given[0]]))


def _state(document: dict[str, Any]) -> State:
    dims = tuple(document["dims"])
    initial: dict[str, Any] = next(iter(document["initial_state"]), {})
    return State(
        document["input_name"],
        document["output_name"],
        from_config_name(document["data_type"]),
        dims,
        tuple(initial.get("dims", map(abs, dims))),  # As in Triton, a wildcard starts at 1.
        initial.get("data_file", ""),
    )
