"""Repositories of models that sleep for a set time, for measuring all that is around them."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np
import servers
import yaml

import batchline

_SOURCES = Path(__file__).parent / "models"
_TENSORS = {
    "input": [{"name": "X", "data_type": "FP32", "dims": [-1]}],
    "output": [{"name": "Y", "data_type": "FP32", "dims": [-1]}],
}
X = {"X": np.zeros((1, 16), np.float32)}


def sleeper(cost: str, **fields: object) -> dict:
    """A model whose batches take as long as this expression of `rows` says, in milliseconds."""
    return {"max_batch_size": 32, "parameters": {"cost_ms": cost}, **fields}


def chain(*models: str, max_batch_size: int = 0) -> dict:
    tensors = ["X", *(f"t{n}" for n in range(1, len(models))), "Y"]
    steps = [
        {"model_name": name, "input_map": {"X": source}, "output_map": {"Y": target}}
        for name, (source, target) in zip(models, itertools.pairwise(tensors), strict=True)
    ]
    return {"max_batch_size": max_batch_size, "ensemble_scheduling": {"step": steps}}


def write(root: Path, **models: dict) -> Path:
    for name, config in models.items():
        (version := root / name / "1").mkdir(parents=True)
        (version.parent / "config.yaml").write_text(yaml.safe_dump(_TENSORS | config))
        if "ensemble_scheduling" not in config:
            source = "sleeper.py" if "parameters" in config else "megabytes.py"
            shutil.copy(_SOURCES / source, version / "model.py")
    return root


@contextlib.asynccontextmanager
async def serving(**models: dict) -> AsyncIterator[batchline.AsyncClient]:
    with tempfile.TemporaryDirectory() as folder:
        repository = write(Path(folder, "models"), **models)
        with servers.batchline(repository, Path(folder), "--gateway=0") as server:
            async with batchline.AsyncClient(server.redis) as client:
                yield client
