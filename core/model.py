"""The base class of models that see whole batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from .messages import Parameters, Request
from .tensor import Array, Tensor, to_array


class Work(Protocol):
    """What an instance knows of a cohort of requests."""

    request: Request
    inputs: dict[str, Tensor]
    state: dict[str, Any] | None

    @property
    def cancelled(self) -> bool: ...
    def members(self) -> "Sequence[Work]": ...


class ModelRequest:
    """One of the requests in a batch."""

    __slots__ = (
        "_array",
        "_cohort",
        "_parameters",
        "_position",
        "_request",
        "response_parameters",
        "rows",
    )

    def __init__(
        self,
        work: Work,
        rows: slice,
        array: Callable[[Tensor], Array] = to_array,
        position: int = 0,
    ) -> None:
        self._cohort = work
        #: Which member of the cohort this request is.
        self._position = position
        self._request = work.request
        self._array = array
        self._parameters: Parameters | None = None
        #: This request's part of each input. The whole input if the model does not batch.
        self.rows = rows
        #: Strings, booleans and numbers put here reach the caller as `response.parameters`.
        self.response_parameters: dict[str, str | bool | int | float] = {}

    @property
    def _work(self) -> Work:
        """This request alone. Looked up only on demand, since that divides the cohort."""
        return self._cohort.members()[self._position]

    @property
    def id(self) -> str:
        return self._request.member(self._position).id

    @property
    def parameters(self) -> Parameters:
        """A copy for this call of the model, since the request may run again or in parts."""
        if self._parameters is None:
            self._parameters = dict(self._request.member(self._position).parameters)
        return self._parameters

    @property
    def inputs(self) -> dict[str, Array]:
        """A copy of this request's own inputs. Ragged ones have their true shape here."""
        return {name: self._array(tensor) for name, tensor in self._work.inputs.items()}

    @property
    def cancelled(self) -> bool:
        """Whether nobody wants the answer any more: it was cancelled, or its deadline passed."""
        return self._work.cancelled

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill. With `sequence_batching`, it lives as long as the request's sequence."""
        if self._work.state is None:
            self._work.state = {}
        return self._work.state

    @property
    def sequence_id(self) -> int | str | None:
        return self._request.sequence_id

    @property
    def sequence_start(self) -> bool:
        return self._request.sequence_start

    @property
    def sequence_end(self) -> bool:
        return self._request.sequence_end


class ModelStream(ModelRequest):
    """One of the streams in a step. It is the same object from its first step to its release."""

    __slots__ = ("_inputs", "_send")

    def __init__(
        self,
        work: Work,
        array: Callable[[Tensor], Array],
        send: "Callable[[Mapping[str, Any] | Exception | None, ModelStream], None]",
    ) -> None:
        super().__init__(work, slice(None), array)
        self._send = send
        self._inputs: dict[str, Array] | None = None

    @property
    def inputs(self) -> dict[str, Array]:
        """This stream's own inputs, which are the same arrays at every step."""
        if self._inputs is None:
            self._inputs = super().inputs
        return self._inputs

    def send(self, outputs: Mapping[str, Any]) -> None:
        """Give the stream a response, which takes `response_parameters` along. It never waits."""
        if not isinstance(outputs, Mapping):
            raise TypeError(f"send takes a dict of outputs, not {type(outputs).__name__}")
        self._send(outputs, self)

    def finish(self) -> None:
        """End the stream. Any `response_parameters` that are left go in a last response."""
        self._send(None, self)

    def fail(self, error: Exception) -> None:
        """End the stream: with an `InvalidRequest` as it is, or else with a `ModelError`."""
        if not isinstance(error, Exception):
            raise TypeError(f"fail takes an exception, not {type(error).__name__}")
        self._send(error, self)

    def _restart(self) -> None:
        """Forget what a failed step left behind, before the backend tries the stream again."""
        self._inputs = None
        self._work.state = None
        self.response_parameters = {}


class Model:
    """Subclass this once in `model.py`. The attributes are set before `load` is called."""

    #: The configuration, in Triton's JSON form.
    config: Mapping[str, Any]
    #: The version folder, which holds `model.py`.
    directory: Path
    #: Where this instance computes: "cpu", or "cuda:" and a GPU's number.
    device: str
    #: The array module for that device, numpy or cupy. Inputs are its arrays, unless of BYTES.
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

    def stream(
        self, inputs: dict[str, Array], request: ModelRequest
    ) -> Iterator[Mapping[str, Any]]:
        """Define this generator in place of `predict` to give a request any number of responses.

        The generators of different requests take turns between their yields.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define stream")

    def step(self, streams: Sequence[ModelStream]) -> None:
        """Define this in place of `predict` and `stream` to advance many streams at once.

        It is called again and again with those under way, up to `max_batch_size`. New ones join
        between calls, and one whose reader is behind sits some out. If this raises, the streams
        that have sent nothing are tried apart, with an empty `state`, and the others fail.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define step")

    def release(self, stream: ModelStream) -> None:
        """Called between steps, once for each stream that `step` has seen, however it ended."""

    def unload(self) -> None:
        """Called once, at a clean shutdown."""
