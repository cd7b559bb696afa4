"""The base class of models that see whole batches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from .messages import Parameters, Request
from .tensor import Array, Tensor, to_array


class ModelRequest:
    """One of the requests in a batch."""

    __slots__ = ("_inputs", "_request", "response_parameters", "rows")

    def __init__(self, request: Request, inputs: dict[str, Tensor], rows: slice) -> None:
        self._request = request
        self._inputs = inputs
        #: This request's part of each input. It is everything if the model does not batch.
        self.rows = rows
        #: Strings, booleans and numbers put here reach the caller as `response.parameters`.
        self.response_parameters: dict[str, str | bool | int | float] = {}

    @property
    def id(self) -> str:
        return self._request.id

    @property
    def parameters(self) -> Parameters:
        return self._request.parameters

    @property
    def inputs(self) -> dict[str, Array]:
        """A copy of this request's own inputs. Ragged ones have their true shape here."""
        return {name: to_array(tensor) for name, tensor in self._inputs.items()}

    @property
    def sequence_id(self) -> int | str | None:
        return self._request.sequence_id

    @property
    def sequence_start(self) -> bool:
        return self._request.sequence_start

    @property
    def sequence_end(self) -> bool:
        return self._request.sequence_end


class Model:
    """Subclass this once in `model.py`. The attributes are set before `load` is called."""

    #: The configuration, in Triton's JSON form.
    config: Mapping[str, Any]
    #: The version folder, which holds `model.py`.
    directory: Path
    #: Where this instance computes: "cpu".
    device: str
    #: The array module for that device.
    xp: ModuleType

    def load(self) -> None:
        """Called once, before the first request."""

    def predict(
        self, inputs: dict[str, Array], requests: Sequence[ModelRequest]
    ) -> Mapping[str, Any] | Sequence[Mapping[str, Any] | Exception]:
        """Compute a batch, whose requests' rows are concatenated in `inputs`.

        Return one dict that has the batch's rows, or a list that has a dict or an exception for
        each request. If this raises, the batch is run again in halves, so only the requests at
        fault fail: with their `InvalidRequest` as it is, or else with a `ModelError`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define predict")

    def unload(self) -> None:
        """Called once, at a clean shutdown."""
