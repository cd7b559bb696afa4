"""What a caller gets back."""

from collections.abc import Iterator, Mapping

from ..core.messages import Cost, Parameters, Result
from ..core.names import suggest
from ..core.tensor import Array, to_array


class Response(Mapping[str, Array]):
    """A model's outputs, by name. BYTES outputs are object arrays of `bytes`."""

    __slots__ = ("_arrays", "_result", "id")

    def __init__(self, request_id: str, result: Result) -> None:
        """Raises the result's error, if it has one."""
        if result.error is not None:
            raise result.error
        #: The `request_id` that the caller gave.
        self.id = request_id
        self._result = result
        self._arrays: dict[str, Array] = {}

    @property
    def index(self) -> int:
        """The position among the request's responses, from 0."""
        return self._result.index

    @property
    def parameters(self) -> Parameters:
        return self._result.parameters or {}

    @property
    def cost(self) -> Cost:
        return self._result.cost

    def __getitem__(self, name: str) -> Array:
        if (array := self._arrays.get(name)) is None:
            if name not in self._result.outputs:
                raise KeyError(f"there is no output {name!r}; {suggest(str(name), self)}")
            array = self._arrays[name] = to_array(self._result.outputs[name])
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._result.outputs

    def __iter__(self) -> Iterator[str]:
        return iter(self._result.outputs)

    def __len__(self) -> int:
        return len(self._result.outputs)

    def __repr__(self) -> str:
        outputs = (f"{n}: {t.datatype} {list(t.shape)}" for n, t in self._result.outputs.items())
        return f"<Response id={self.id!r} {', '.join(outputs)}>"


def carries_response(result: Result) -> bool:
    """False for an error, and for the empty marker that ends a stream."""
    return result.error is None and bool(not result.final or result.outputs or result.parameters)
