"""A request inside an instance, wherever it came from."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.messages import Request
from ..core.tensor import Tensor

if TYPE_CHECKING:
    from ..broker.consumer import Delivery


@dataclass(slots=True, eq=False)
class StepOrigin:
    coordinator: str
    step_id: int


@dataclass(slots=True, eq=False)
class Task:
    origin: "Delivery | StepOrigin"
    request: Request
    #: In the shapes that the model takes.
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    rows: int
    batch_key: Hashable
    arrived_s: float
    deadline_s: float | None
    #: A process died while it held this request, so it must not put others at risk.
    alone: bool
    #: It came from Redis, and is not an ensemble's step.
    pulled: bool
