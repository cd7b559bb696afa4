"""The one request type and the one result type that every role passes around."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import add
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from .errors import BatchlineError
from .names import NAME_RULE, brief, is_safe_name
from .stored import PayloadStore
from .tensor import Tensor

Parameters: TypeAlias = Mapping[str, str | bool | int | float]

#: The `reply` of a request whose responses are kept under its own key.
REPLY_JOB = "job"
#: Followed by a name: the `reply` of a request whose client is waiting for it.
REPLY_INBOX = "inbox:"
#: Followed by a name: the `reply` of a job whose responses go to consumer groups.
REPLY_STREAM = "stream:"


class CohortMember(Struct, array_like=True, omit_defaults=True):
    """The fields in which the requests of one cohort may differ."""

    key: str
    id: str = ""
    parameters: Parameters = field(default_factory=dict)
    timeout: float | None = None
    #: On Redis's clock.
    deadline_s: float | None = None


class Request(Struct, array_like=True):
    """One request to a model or an ensemble, or a cohort of them: see cohorts.py.

    docs/wire-format.md has the fields.
    """

    #: Unique to this request. Responses and cancellations name it by this.
    key: str
    #: Where its responses go: `REPLY_JOB`, or `REPLY_INBOX` or `REPLY_STREAM` with a name.
    reply: str
    inputs: dict[str, Tensor]
    #: The caller's own label, which is echoed, and shown to the model.
    id: str = ""
    outputs: tuple[str, ...] = ()
    version: int | None = None
    priority: int = 0
    parameters: Parameters = field(default_factory=dict)
    timeout: float | None = None
    sequence_id: int | str | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    #: The inputs that were plain lists, sent before the model's datatypes were known.
    untyped: tuple[str, ...] = ()
    queue_timeout: float | None = None
    #: How many of a stream's responses may be unacknowledged; 0 for no limit.
    window: int = 0
    #: The instances that wait for this request, outermost first, if one model has called another.
    callers: tuple[str, ...] = ()
    traceparent: str = ""
    #: Whether the request's spans record its tensors' data too.
    trace_tensors: bool = False
    #: Empty unless this is a cohort of several.
    members: tuple[CohortMember, ...] = ()
    #: The stream's reader can take an error that is not final. Otherwise any error ends it.
    survives_errors: bool = False
    #: Whose request it is. Tenants that have work waiting take turns.
    tenant: str = ""
    #: For a job: its large outputs may go to this store, which its submitter can read.
    result_store: PayloadStore | None = None
    #: For an ensemble's steps: one more `Retry` would end the request, so they share no batch.
    is_last_attempt: bool = False
    #: Set by a caller that can read large outputs from its consumer's shared memory. It refers to a
    #: block that the caller frees once it has read them. See transport/loans.py.
    receipt: bytes | None = None

    @property
    def count(self) -> int:
        return len(self.members) or 1

    def member(self, position: int) -> "CohortMember | Request":
        return self.members[position] if self.members else self

    @property
    def is_job(self) -> bool:
        return self.reply == REPLY_JOB or self.reply.startswith(REPLY_STREAM)

    def for_step(self, inputs: dict[str, Tensor], outputs: tuple[str, ...]) -> "Request":
        """The request of an ensemble step, which inherits all that describes the caller."""
        return replace(
            self, inputs=inputs, outputs=outputs, version=None, untyped=(), window=0, receipt=None
        )


class Cost(NamedTuple):
    """What a request cost. A batch's times are shared out by rows; an ensemble sums its steps."""

    compute_seconds: float = 0.0
    compute_seconds_with_padding: float = 0.0
    queue_seconds: float = 0.0
    input_seconds: float = 0.0
    output_seconds: float = 0.0


#: Does what `Cost(*seconds)` does in a third of the time, by skipping NamedTuple's `__new__`.
as_cost: Callable[[Iterable[float]], Cost] = partial(tuple.__new__, Cost)
NO_COST = Cost()


class Result(Struct, array_like=True):
    """One response to a request: outputs, or an error."""

    outputs: dict[str, Tensor]
    error: BatchlineError | None = None
    parameters: Parameters | None = None
    cost: Cost = NO_COST
    version: int | None = None
    #: The response's position in its stream, and whether it is the request's last.
    index: int = 0
    final: bool = True
    #: The outputs that an ensemble left out because of a `when`. Never leaves its coordinator.
    skipped: tuple[str, ...] = ()
    #: The model ended its stream with a response that has no outputs, and not with a bare final
    #: flag. A gateway then passes that response on. Never set on a response that has outputs.
    explicit: bool = False
    #: How many members of a cohort this answers. The cost is that of each.
    count: int = 1
    #: On the end of an ensemble's stream: the last that its steps sent was an `explicit` response.
    step_explicit: bool = False
    #: This response of a stream lacks outputs, and no later one will make up for them.
    left_out: bool = False

    @property
    def size(self) -> int:
        """The bytes in all of its outputs."""
        size = 0
        for tensor in self.outputs.values():
            size += len(tensor[2])
        return size


def add_costs(first: Cost, second: Cost) -> Cost:
    return as_cost(map(add, first, second))


def failure(error: BatchlineError) -> Result:
    return Result({}, error)


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The optional fields of a request, checked. Raises `ValueError`; None stands for absent."""
    checked = {}
    for name, value in options.items():
        if value is not None and (rule := _OPTIONS.get(name)):
            is_valid, expected = rule
            if not is_valid(value):
                raise ValueError(f"{name} must be {expected}, not {brief(value)}")
            checked[name] = value
    if parameters := checked.get("parameters"):
        check_parameters(parameters)
        refuse_reserved(parameters)
    return checked


def refuse_reserved(parameters: Iterable[str]) -> None:
    for name in parameters:
        if name.startswith("triton_"):
            raise ValueError(f"parameter {brief(name)}: the prefix 'triton_' is reserved")


def check_parameters(parameters: Mapping[Any, Any]) -> None:
    for name, value in parameters.items():
        if not is_text(name):
            raise ValueError(f"parameter names must be strings, not {brief(name)}")
        if not (
            is_text(value)
            or isinstance(value, float)
            or (isinstance(value, int) and -(2**63) <= value < 2**64)
        ):
            raise ValueError(
                f"parameter {brief(name)} must be a string, a boolean or a 64-bit number, "
                f"not {brief(value)}"
            )


def is_text(value: object) -> bool:
    """A string that UTF-8 can encode, which one with lone surrogates is not."""
    return isinstance(value, str) and (
        value.isascii() or value.encode(errors="replace").decode() == value
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


def _is_names(value: object) -> bool:
    return type(value) is tuple and all(map(is_text, value))


def is_duration(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e9


_OPTIONS = {
    "id": (is_text, "a string"),
    "outputs": (_is_names, "a list of names"),
    "version": (_is_count, "a version number"),
    "priority": (_is_count, "an integer of 0 or more"),
    "parameters": (lambda value: isinstance(value, dict), "a mapping"),
    "timeout": (is_duration, "a number of seconds above 0 and below 1e9"),
    "sequence_id": (
        lambda value: is_text(value) or _is_count(value),
        "a string or an integer of 0 or more",
    ),
    "sequence_start": (lambda value: type(value) is bool, "a boolean"),
    "sequence_end": (lambda value: type(value) is bool, "a boolean"),
    "queue_timeout": (is_duration, "a number of seconds above 0 and below 1e9"),
    "window": (_is_count, "a number of responses"),
    "untyped": (_is_names, "a list of names"),
    "traceparent": (is_text, "a string"),
    "trace_tensors": (lambda value: type(value) is bool, "a boolean"),
    "survives_errors": (lambda value: type(value) is bool, "a boolean"),
    "callers": (_is_names, "a list of names"),
    "tenant": (is_safe_name, f"a name ({NAME_RULE})"),
}
