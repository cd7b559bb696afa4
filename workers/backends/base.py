"""What every backend does."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ...core.config import ModelConfig
from ...core.errors import BatchlineError, InvalidRequest, ModelError
from ...core.messages import Result
from ..spec import InstanceSpec
from ..task import Task

Gathered = TypeVar("Gathered")
Computed = TypeVar("Computed")


class OutputError(ModelError):
    """The model returned something that it must not. The message names the model already."""


class Backend(ABC, Generic[Gathered, Computed]):
    """Loads its model when it is made. A batch runs in three parts, which are timed apart."""

    def __init__(self, spec: InstanceSpec) -> None:
        self.spec = spec
        self.config = spec.config

    @abstractmethod
    def gather(self, tasks: list[Task]) -> Gathered:
        """Put the requests in the form that the model takes."""

    @abstractmethod
    def compute(self, inputs: Gathered) -> Computed:
        """Run the model."""

    @abstractmethod
    def scatter(self, inputs: Gathered, outputs: Computed, tasks: list[Task]) -> list[Result]:
        """One result for each task, with the outputs that it asked for."""

    def unload(self) -> None:
        """Called at a clean shutdown."""

    def fault(self, problem: str) -> OutputError:
        return OutputError(f"{self.config}: {problem}")


def as_model_error(config: ModelConfig, raised: Exception) -> BatchlineError:
    """What the caller sees of an exception from a model."""
    if isinstance(raised, InvalidRequest):
        return InvalidRequest(str(raised))
    if isinstance(raised, OutputError):
        return ModelError(str(raised))
    return ModelError(f"{config}: {type(raised).__name__}: {raised}")
