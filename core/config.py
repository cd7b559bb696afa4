"""A model's configuration, as the roles use it.

It is built from a *document*: Triton's JSON form of the configuration with every default spelled
out, plus the `batchline` section. The document is what travels and what models see, so only the
process that reads the repository needs protobuf.
"""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from .datatypes import from_config_name
from .errors import NotFound
from .shapes import ANY, Shape

Document: TypeAlias = dict[str, Any]

DEFAULT_MAX_ATTEMPTS = 3
DEFAULT_RESULT_TTL_S = 3600.0


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    #: What callers send or get, without the batch dimension.
    dims: Shape
    #: What the model gets or returns: `reshape` if there is one, else `dims`.
    model_dims: Shape
    #: Whether the tensor has a batch dimension in front. Shape tensors never do.
    batched: bool
    is_shape_tensor: bool
    optional: bool
    ragged: bool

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
class Batching:
    """The settings of the dynamic batcher."""

    max_rows: int
    preferred_rows: frozenset[int] = frozenset()
    max_delay_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Step:
    """One step of an ensemble. Both maps lead from the model's names to the ensemble's."""

    number: int
    model: str
    version: int | None
    input_map: dict[str, str]
    output_map: dict[str, str]

    def __str__(self) -> str:
        return f"step {self.number} ({self.model!r})"


class ModelConfig:
    """One model's configuration, and the versions that are served with it."""

    def __init__(self, document: Document, versions: tuple[int, ...]) -> None:
        self.document = document
        self.versions = versions
        self.name: str = document["name"]
        self.backend: str = document["backend"]
        self.max_batch_size: int = document["max_batch_size"]
        self.inputs = self._specs(document["input"])
        self.outputs = self._specs(document["output"])
        self.is_ensemble = "ensemble_scheduling" in document
        self.steps = tuple(
            Step(
                number,
                step["model_name"],
                step["model_version"] if step["model_version"] >= 0 else None,
                step["input_map"],
                step["output_map"],
            )
            for number, step in enumerate(
                document.get("ensemble_scheduling", {}).get("step", ()), start=1
            )
        )

        dynamic = document.get("dynamic_batching", {})
        #: None if the model gets one request at a time.
        self.batching: Batching | None = None
        if dynamic and self.max_batch_size:
            self.batching = Batching(
                self.max_batch_size,
                frozenset(dynamic["preferred_batch_size"]),
                dynamic["max_queue_delay_microseconds"] / 1e6,
            )
        self.priority_levels: int = dynamic.get("priority_levels", 0)
        self.default_priority: int = dynamic.get("default_priority_level", 0)

        ours = document.get("batchline", {})
        self.max_attempts: int = ours.get("max_attempts", DEFAULT_MAX_ATTEMPTS)
        self.result_ttl_s: float = ours.get("result_ttl_seconds", DEFAULT_RESULT_TTL_S)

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
            return max(self.versions)
        if version not in self.versions:
            served = ", ".join(map(str, self.versions))
            raise NotFound(f"{self}: version {version} is not served; it has {served}")
        return version

    def _specs(self, documents: list[Document]) -> dict[str, TensorSpec]:
        batches = self.max_batch_size > 0
        return {d["name"]: TensorSpec.from_document(d, batches) for d in documents}
