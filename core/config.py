"""A model's configuration, as the roles use it.

It is built from a *document*: Triton's JSON form of the configuration with every default spelled
out, plus the `batchline` section and `derived`, which holds what follows from other models and
files. The document is what travels and what models see, so only the process that reads the
repository needs protobuf.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

from .datatypes import from_config_name
from .errors import Lethal, NotFound, Unavailable
from .scheduling import Batching, Queueing, Sequencing
from .shapes import ANY, Shape
from .tenants import Tenants

Document: TypeAlias = dict[str, Any]

DEFAULT_MAX_ATTEMPTS = 3
DEFAULT_RESULT_TTL_S = 3600.0
DEFAULT_FAILED_TTL_S = 7 * 24 * 3600.0
DEFAULT_FAILED_MAX_BYTES = 256 * 2**20


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One input or output, as callers see it and as the model does."""

    name: str
    datatype: str
    #: What callers send or get, without the batch dimension.
    dims: Shape
    #: What the model gets or returns: `reshape` if there is one, else `dims`.
    model_dims: Shape
    #: Whether the tensor has a batch dimension in front. Shape tensors never do.
    batched: bool
    is_shape_tensor: bool = False
    optional: bool = False
    ragged: bool = False

    @classmethod
    def from_document(cls, document: Document, model_batches: bool) -> Self:
        dims = tuple(document["dims"])
        return cls(
            name=document["name"],
            datatype=from_config_name(document["data_type"]),
            dims=dims,
            model_dims=tuple(document["reshape"]["shape"]) if "reshape" in document else dims,
            batched=model_batches and not document["is_shape_tensor"],
            is_shape_tensor=document["is_shape_tensor"],
            optional=document.get("optional", False),
            ragged=document.get("allow_ragged_batch", False),
        )

    @property
    def full_dims(self) -> Shape:
        return (ANY, *self.dims) if self.batched else self.dims

    @property
    def full_model_dims(self) -> Shape:
        return (ANY, *self.model_dims) if self.batched else self.model_dims


@dataclass(frozen=True, slots=True)
class Step:
    """One step of an ensemble. Both maps lead from the model's names to the ensemble's."""

    number: int
    model: str
    version: int | None
    input_map: dict[str, str]
    output_map: dict[str, str]
    #: The tensor that says whether the step runs.
    condition: str | None

    @property
    def tensors_read(self) -> list[str]:
        return [*self.input_map.values(), *([self.condition] if self.condition else [])]

    def __str__(self) -> str:
        return f"step {self.number} ({self.model!r})"


class ModelConfig:
    """One model's configuration, and the versions that are served with it."""

    def __init__(self, document: Document, versions: tuple[int, ...]) -> None:
        self.document = document
        #: The versions that are served, in rising order.
        self.versions = versions
        self.name: str = document["name"]
        self.backend: str = document["backend"]
        self.max_batch_size: int = document["max_batch_size"]
        batches = self.max_batch_size > 0
        self.inputs = {d["name"]: TensorSpec.from_document(d, batches) for d in document["input"]}
        self.outputs = {d["name"]: TensorSpec.from_document(d, batches) for d in document["output"]}
        ours = document.get("batchline", {})
        self.is_ensemble = "ensemble_scheduling" in document
        ensemble = document.get("ensemble_scheduling", {})
        self.steps = tuple(
            Step(
                number,
                step["model_name"],
                step["model_version"] if step["model_version"] >= 0 else None,
                step["input_map"],
                step["output_map"],
                ours.get("when", {}).get(step["model_name"]),
            )
            for number, step in enumerate(ensemble.get("step", ()), start=1)
        )

        self.batching = Batching.from_document(document)
        self.queueing = Queueing.from_document(document)
        sequencing = Sequencing.from_document(document)
        is_iterative = document.get("sequence_batching", {}).get("iterative_sequence", False)
        self.sequencing = None if is_iterative else sequencing
        #: The sequence settings of a model with `iterative_sequence`. They are kept out of
        #: `sequencing`, since each request is then a whole sequence, and is queued as any other.
        self.iteration = sequencing if is_iterative else None
        self.tenants = Tenants.from_document(document)
        derived = document.get("derived", {})
        #: The model keeps state for each sequence, or one of its steps does.
        self.stateful: bool = self.sequencing is not None or derived.get("stateful", False)
        self.decoupled: bool = document.get("model_transaction_policy", {}).get("decoupled", False)
        #: The configuration says `max_batch_size: 0` outright, so completing it must keep that.
        self.never_batches: bool = derived.get("never_batches", False)
        #: None unless responses are cached. A digest that changes whenever the responses might.
        self.fingerprint: str | None = derived.get("fingerprint")
        self.caches_responses = bool(self.fingerprint)
        #: For each output that has a label file, its lines. An ensemble has its steps'.
        self.labels: dict[str, list[str]] = derived.get("labels", {})
        #: An ensemble's `max_inflight_requests`; 0 if it sets none.
        self.max_inflight: int = ensemble.get("max_inflight_requests", 0)
        #: For each input that is padded to share a batch, the value that it is filled with.
        self.pad: dict[str, Any] = ours.get("pad", {})
        #: For each output whose padding is cut off again, the input that gives its true length.
        self.trim: dict[str, str] = ours.get("trim", {})

        #: The tensors on the model's side, which include a sequence's controls and state.
        self.model_inputs = dict(self.inputs)
        self.model_outputs = dict(self.outputs)
        if sequencing:
            for control in sequencing.controls:
                spec = TensorSpec(control.name, control.datatype, (1,), (1,), batches)
                self.model_inputs[control.name] = spec
            for state in sequencing.states:
                spec = TensorSpec(state.input, state.datatype, state.dims, state.dims, batches)
                self.model_inputs[state.input] = spec
                self.model_outputs.setdefault(state.output, replace(spec, name=state.output))

        self.max_attempts: int = ours.get("max_attempts", DEFAULT_MAX_ATTEMPTS)
        #: How many streams an instance works on at once. None leaves that to the kind of model.
        self.max_streams: int | None = ours.get("max_streams")
        self.execution_timeout_s: float | None = ours.get("execution_timeout_seconds")
        self.result_ttl_s: float = ours.get("result_ttl_seconds", DEFAULT_RESULT_TTL_S)
        #: How long failed jobs are kept with their inputs, and how many bytes all of them may take.
        self.failed_ttl_s: float = ours.get("failed_ttl_seconds", DEFAULT_FAILED_TTL_S)
        self.failed_max_bytes: int = ours.get("failed_max_bytes", DEFAULT_FAILED_MAX_BYTES)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ModelConfig)
            and self.versions == other.versions
            and self.document == other.document
        )

    def __str__(self) -> str:
        return f"{'ensemble' if self.is_ensemble else 'model'} {self.name!r}"

    def resolve_version(self, version: int | None) -> int:
        if version is None:
            return self.versions[-1]
        if version not in self.versions:
            served = ", ".join(map(str, self.versions))
            raise NotFound(f"{self}: version {version} is not served; it has {served}")
        return version

    @cached_property
    def takes_cohorts(self) -> bool:
        """Whether alike requests may travel as one cohort.

        They may not if each needs handling of its own: state, a stream, a cache look-up, a queue
        policy, padding, splitting, ragged or shape tensors, or a place in the order of responses.
        """
        streams = self.decoupled or self.iteration
        if self.stateful or streams or self.caches_responses or self.queueing.has_policies:
            return False
        if self.is_ensemble:
            return True
        batching, document = self.batching, self.document
        specs = [*self.inputs.values(), *self.outputs.values()]
        return (
            # With no batching, a cohort's members run in turn. One that crashes the process takes
            # the others with it, so they need a second attempt.
            (batching.merges or self.max_attempts > 1)
            and not (batching.pads or batching.splits)
            and not any(spec.ragged or spec.is_shape_tensor for spec in specs)
            and not (document["batch_input"] or document["batch_output"])
            and not self.queueing.preserves_order
        )

    @property
    def max_runs(self) -> int:
        """How often a request may be started before it is blamed for its process's deaths.

        This is `max_attempts`, but at least 2 where requests run together: the first crash may have
        been another request's fault.
        """
        return max(self.max_attempts, 2 if self.batching.merges or self.decoupled else 1)

    def died_too_often(self) -> Lethal:
        limit_s = self.execution_timeout_s
        hung = f", or ran past its execution_timeout_seconds of {limit_s:g}," if limit_s else ""
        return Lethal(
            f"{self}: its process died{hung} on every attempt at this request "
            f"(max_attempts is {self.max_attempts})"
        )

    def sequence_lost(self, sequence_id: object) -> Unavailable:
        return Unavailable(
            f"{self}: the state of sequence {sequence_id!r} was lost, or one of its requests was "
            "not run; start it again"
        )
