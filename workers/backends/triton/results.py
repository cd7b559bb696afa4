"""Makes results of the responses that a `TritonPythonModel` has given."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ....core import errors
from ....core.messages import Result, failure
from ....core.outputs import OutputError, output_problem, reshape_output, undeclared_output
from ....core.shapes import ANY, Shape
from ....core.tensor import LARGE_BYTES, Tensor
from ...scheduling.task import Task
from ..base import Backend, as_model_error
from .errors import from_triton
from .responses import InferenceResponse
from .tensors import TritonTensor


class ResponseConverter:
    """Checks one model's responses, and joins those of a cohort's members that are alike."""

    def __init__(self, backend: Backend[Any, Any]) -> None:
        self._backend = backend
        self._shape_to_send = functools.lru_cache(maxsize=1024)(self._check_output)
        #: Cached, because wording the warning involves a search for a similar name.
        self._warn_undeclared = functools.lru_cache(maxsize=1024)(self._warn_of_name)

    def for_task(self, responses: Sequence[object], task: Task) -> list[Result]:
        """The results for a task, given a response for each member. Alike neighbours share one."""
        if task.count == 1:
            return self._join_or_separate(responses, task)
        runs = itertools.groupby(responses, _layout)
        return [result for _, alike in runs for result in self._join_or_separate(list(alike), task)]

    def _join_or_separate(self, alike: Sequence[object], task: Task) -> list[Result]:
        """One result for all of these responses, or if any has a fault, one for each."""
        try:
            return [self.result(alike, task)]
        except errors.ModelError as error:
            if len(alike) == 1:
                return [failure(error)]
        return [result for response in alike for result in self._join_or_separate([response], task)]

    def result(self, alike: Sequence[Any], task: Task) -> Result:
        """The one result of responses that have the same layout. Raises `ModelError`."""
        response = alike[0]
        if isinstance(response, errors.Retry):
            return failure(as_model_error(self._backend.config, response))
        if not isinstance(response, InferenceResponse):
            raise self._backend.fault(
                f"execute returned {type(response).__name__}, not an InferenceResponse"
            )
        if (error := response._error) is not None:
            return failure(from_triton(error).within(str(self._backend.config)))
        outputs = {}
        count = len(alike)
        for at, returned in enumerate(response._tensors):
            if not isinstance(returned, TritonTensor):
                raise self._backend.fault(
                    f"output_tensors holds {type(returned).__name__}, not a Tensor"
                )
            if (name := returned._name) not in task.outputs:
                if name not in self._backend.config.model_outputs:
                    self._warn_undeclared(name)
                continue
            try:
                if count == 1:
                    tensor = returned._to_output(self._backend.device)
                else:
                    rows = np.concatenate([each._tensors[at]._array for each in alike])
                    tensor = TritonTensor._around(name, rows)._to_output(self._backend.device)
                    # A cohort's tensor has one member's shape, and the data of all its members.
                    tensor = tensor.with_shape(returned._array.shape)
            except ValueError as problem:
                raise self._backend.fault(f"output {name!r} {problem}") from None
            shape = self._shape_to_send(name, tensor.datatype, tensor.shape)
            outputs[name] = tensor if shape is None else tensor.with_shape(shape)
        result = Result(outputs, count=count)
        if response._parameters:
            result.parameters = self._backend.response_parameters(response._parameters)
        return result

    def _warn_of_name(self, name: str) -> None:
        self._backend.warn_once(name, undeclared_output(self._backend.config, name))

    def _check_output(self, name: str, datatype: str, shape: Shape) -> Shape | None:
        """Check an output. Returns the shape that its `reshape` gives it, or None for no change.

        One that is unlike its configuration gets only a warning: Triton does not check outputs, and
        working repositories rely on that.
        """
        if problem := output_problem(self._backend.config, name, datatype, shape):
            self._backend.warn_once(name, problem)
        if (spec := self._backend.config.model_outputs.get(name)) is None:
            return None
        try:
            final = reshape_output(self._backend.config, spec, Tensor(datatype, shape, b"")).shape
        except OutputError:  # Triton reshapes it anyway, which is sound if it has the right size.
            final = (*shape[: spec.batched], *spec.dims)
            if ANY in spec.dims or math.prod(final) != math.prod(shape):
                raise
        return None if final == shape else final


def _layout(response: Any) -> Hashable:
    """A key that is equal for responses that can be joined into one result.

    A response that must stay apart gets a new `object()`, which equals no other key.
    """
    if type(response) is not InferenceResponse or response._error or response._parameters:
        return object()
    layout: tuple[Hashable, ...] = ()
    for tensor in response._tensors:
        array: Any = type(tensor) is TritonTensor and tensor._array
        if type(array) is not np.ndarray or not array.ndim or array.nbytes >= LARGE_BYTES:
            return object()
        layout += (tensor._name, array.dtype, array.shape)
    return layout
