"""What a model can reach outside itself: other models, and metrics."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from ...broker.telemetry.model_metrics import Meter
from ...core.errors import Unsupported
from ...core.messages import Result
from ...core.tensor import Tensor
from ..scheduling.task import Task


@dataclass(frozen=True)
class ModelCall:
    """A request from one model to another."""

    model: str
    inputs: dict[str, Tensor]
    #: Values for the optional fields of a `Request`, which have been checked already.
    fields: dict[str, Any]
    #: The requests that the call may be for. It is cancelled once all of them are.
    tasks: tuple[Task, ...]
    #: Whether the model is waiting in a way that keeps its instance from starting other work.
    blocks: Callable[[], bool] = lambda: False

    @property
    def version(self) -> int | None:
        return self.fields.get("version")

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.fields.get("outputs") or ()


class Replies(Protocol):
    """The responses to a call. One thread reads them, and any may cancel."""

    def take(self) -> list[Result]:
        """Wait for at least one response. The last of all is final. Raises `BatchlineError`."""

    def cancel(self) -> None: ...


class ModelCaller:
    """Makes a model's calls and holds its metrics. This base class reaches no other model.

    A failed call raises `BatchlineError`, at once or in its future.
    """

    @functools.cached_property
    def meter(self) -> Meter:
        return Meter()

    def infer(self, call: ModelCall) -> Future[Result]:
        raise Unsupported(f"model {call.model!r} cannot be called from here")

    def stream(self, call: ModelCall) -> Replies:
        raise Unsupported(f"model {call.model!r} cannot be called from here")

    def is_ready(self, model: str, version: int | None) -> bool:
        return False

    def load(self, model: str, config: str | None, files: dict[str, bytes]) -> None:
        raise Unsupported(f"model {model!r} cannot be loaded from here")

    def unload(self, model: str, *, dependents: bool) -> None:
        raise Unsupported(f"model {model!r} cannot be unloaded from here")


def needs_stream(model: str) -> Unsupported:
    return Unsupported(f"model {model!r} is decoupled; call it with decoupled=True")
