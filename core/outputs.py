"""Checks what a model returned against its configuration, and reshapes it for the caller."""

from .config import ModelConfig, TensorSpec
from .errors import ModelError
from .messages import Result, failure
from .names import brief, suggest
from .shapes import ANY, Shape, fits, reshaped
from .tensor import Resident, Tensor, TensorLost, with_data


class OutputError(ModelError):
    """The model returned something that it must not. The message names the model already."""


def output_problem(config: ModelConfig, name: str, datatype: str, shape: Shape) -> str | None:
    """How an output, as the model returned it, disagrees with the configuration."""
    spec = config.model_outputs.get(name)
    if spec is None:
        return undeclared_output(config, name)
    if datatype != spec.datatype:
        return f"output {name!r} is {datatype} but is configured as {spec.datatype}"
    if not fits(spec.full_model_dims, shape):
        return _wrong_shape(spec, shape)
    return None


def undeclared_output(config: ModelConfig, name: str) -> str:
    return f"output {brief(name)} is not configured; {suggest(str(name), config.outputs)}"


def reshape_output(config: ModelConfig, spec: TensorSpec, tensor: Tensor) -> Tensor:
    """From the shape that the model returns (`reshape`) to the one that callers get (`dims`)."""
    if spec.dims == spec.model_dims:
        return tensor
    if fits(spec.full_model_dims, tensor.shape):
        return tensor.with_shape(reshaped(tensor.shape, spec.full_model_dims, spec.full_dims))
    if fits(spec.full_dims, tensor.shape):
        return tensor  # Triton lets a model skip the reshape and return the final shape.
    raise OutputError(f"{config}: {_wrong_shape(spec, tensor.shape)}")


def with_bytes(config: ModelConfig, result: Result) -> Result:
    """Replace each `Resident` output by a copy of its bytes, in place.

    Returns the same result, or a failure if an output is no longer there to be read.
    """
    try:
        for name, tensor in result.outputs.items():
            if type(data := tensor[2]) is not bytes and isinstance(data, Resident):
                result.outputs[name] = with_data(tensor, data.read())
    except TensorLost as error:
        return failure(error.within(str(config)))
    return result


def empty_outputs(config: ModelConfig, names: tuple[str, ...]) -> dict[str, Tensor]:
    """The answer to a request of zero rows."""
    return {
        name: Tensor(spec.datatype, tuple(0 if dim == ANY else dim for dim in spec.full_dims), b"")
        for name in names
        if (spec := config.outputs[name]).batched
    }


def _wrong_shape(spec: TensorSpec, shape: Shape) -> str:
    return (
        f"output {spec.name!r} has shape {list(shape)} "
        f"but is configured as {list(spec.full_model_dims)}"
    )
