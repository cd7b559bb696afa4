"""The instances that a model's `instance_group` calls for on this machine."""

import logging
from collections.abc import Iterator
from pathlib import Path

from ...core.config import Document, ModelConfig
from ...core.errors import ConfigError
from ...repository.gpus import shortage, usable_gpus
from ..spec import InstanceSpec

log = logging.getLogger(__name__)


def place_instances(
    directory: Path, config: ModelConfig, *, cpu_fallback: bool, cuda_ipc: bool = False
) -> Iterator[InstanceSpec]:
    """As in Triton, `count` is for each GPU of a group. Raises `ConfigError`."""
    for group in config.document["instance_group"]:
        kind, gpus = _devices(config, group, cpu_fallback)
        for version in config.versions:
            for index in range(group["count"]):
                name = f"{group['name']}_{index}"
                for gpu in gpus:
                    yield InstanceSpec(config, version, directory, name, kind, gpu, cuda_ipc)


def _devices(
    config: ModelConfig, group: Document, cpu_fallback: bool
) -> tuple[str, list[int | None]]:
    """The kind that a group really runs as, and its GPUs, or [None] if it uses none."""
    kind = group["kind"]
    if kind == "KIND_MODEL" and config.backend != "onnxruntime":
        # The model places itself. Its tensors come and go through the first GPU, if there is one.
        return kind, [0 if usable_gpus(config.backend).number else None]
    if kind != "KIND_GPU":
        return kind, [None]
    if (problem := shortage(group, config.backend)) is None:
        return kind, group["gpus"]
    if not cpu_fallback:
        raise ConfigError(
            f"{config}: instance_group is KIND_GPU, but {problem}. "
            "To run it on the CPU, pass --cpu-fallback"
        )
    log.warning("%s is KIND_GPU but runs on the CPU, because %s", config, problem)
    return "KIND_CPU", [None]
