"""Shapes, and the dims with wildcards that configurations describe them by."""

from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]

ANY = -1


def fits(dims: Shape, shape: Shape) -> bool:
    """Whether the two can be the same shape. Either may hold wildcards."""
    return len(dims) == len(shape) and all(
        a == b or ANY in (a, b) for a, b in zip(dims, shape, strict=True)
    )


def reshaped(shape: Shape, source: Shape, target: Shape) -> Shape:
    """Turn a shape that fits `source` into `target`, whose wildcards take its values in order."""
    free = (size for size, dim in zip(shape, source, strict=True) if dim == ANY)
    return tuple(next(free) if dim == ANY else dim for dim in target)


def across_batching(shape: Shape, dims: Shape, reader_batches: bool) -> Shape:
    """The shape that a tensor takes between two models of which only one batches.

    It passes whole where it can. Otherwise it gains or loses a batch dimension of one.
    """
    if reader_batches:
        return (1, *shape) if fits(dims, shape) else shape
    return shape[1:] if shape[:1] == (1,) and not fits(dims, shape) else shape
