"""Decides which outputs of a step may stay on its GPU.

A coordinator cannot read GPU memory, so an output stays there only if every instance that might get
it can. If that changes before the tensor is read, the request runs again with nothing kept.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from .plan import PlannedStep


def kept_on_gpu(
    step: PlannedStep,
    gpu: str,
    instances_of: Callable[[str], Iterable[str]],
    reaches: Mapping[str, Sequence[str]],
) -> tuple[str, ...]:
    """The names of the step's outputs that may stay on `gpu`. `reaches` has, for each instance on
    this host, the GPUs whose memory it can read.
    """

    def can_read(model: str) -> bool:
        readers = [reaches.get(name, ()) for name in instances_of(model)]
        return bool(readers) and all(gpu in reader for reader in readers)

    return tuple(name for name, models in step.gpu_readers.items() if all(map(can_read, models)))
