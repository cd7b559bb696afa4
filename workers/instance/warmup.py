"""`model_warmup`: the batches that an instance runs before it takes work."""

import logging
import threading
from pathlib import Path
from typing import Any

import numpy as np

from ...core.config import Document, ModelConfig
from ...core.datatypes import BYTES, ITEM_SIZES, from_config_name, numpy_dtype
from ...core.errors import BatchlineError, ConfigError
from ...core.messages import Request, Result
from ...core.normalize import Normalizer
from ...core.tensor import Tensor, from_array, zeros
from ..backends.base import Backend
from ..runners.executor import Executor
from ..runners.model_thread import ModelThread
from ..scheduling.sequences import add_sequence_inputs
from ..scheduling.task import Task
from ..streams import OpenStreams
from .initial_state import read_initial_state, read_tensor_file

log = logging.getLogger(__name__)


def warm_up(backend: Backend[Any, Any]) -> None:
    """Raises `ConfigError` if a sample fails. None of this counts in statistics."""
    for sample in backend.config.document["model_warmup"]:
        try:
            _run_sample(backend, sample)
        except (ValueError, OSError, BatchlineError) as error:
            problem = f"model_warmup {sample['name']!r}: {error}"
            if sample["batch_size"]:
                raise ConfigError(problem) from None
            # Triton skips such a sample, so its author may never have seen it fail.
            log.warning("%s; the sample has no batch_size, so the load goes on", problem)


def _run_sample(backend: Backend[Any, Any], sample: Document) -> None:
    """Run a sample's batch as often as its `count` says, with one request for each row."""
    config, directory = backend.config, backend.spec.model_directory
    tensors = {}
    for name, data in sample["inputs"].items():
        if name in config.model_inputs:
            tensors[name] = _tensor(config, directory, name, data)
        else:
            log.warning("model_warmup %r: there is no input %r to fill", sample["name"], name)
    if (rows := sample["batch_size"] or 1) > config.batching.max_rows:
        raise ValueError(f"batch_size is {rows} but a batch has {config.batching.max_rows} at most")
    for _ in range(sample["count"] or 1):
        tasks = [_task(config, directory, tensors, row) for row in range(rows)]
        if config.decoupled or backend.batches_streams:
            results = _stream(backend, tasks)
        else:
            results = Executor(backend).run(tasks, 0.0)
        if error := next((result.error for result in results if result.error), None):
            raise error


def _stream(backend: Backend[Any, Any], tasks: list[Task]) -> list[Result]:
    """Run tasks as streams, and return the final response of each.

    A second thread acknowledges the responses, as a reader would, so that the model never stalls.
    """
    sent = threading.Event()
    finals: list[Result] = []
    streams = OpenStreams(backend.spec.version, sent.set)
    model_thread = ModelThread(backend, streams, sent.set)

    def read() -> None:
        while len(finals) < len(tasks):
            sent.wait()
            sent.clear()
            for task, result in streams.collect():
                streams.acknowledge(task, result.index + 1)
                if result.final:
                    finals.append(result)
        model_thread.stop()

    model_thread.start([streams.add(name=task, task=task, now_s=0.0) for task in tasks])
    threading.Thread(target=read, daemon=True).start()
    model_thread.serve()
    return finals


def _task(config: ModelConfig, directory: Path, tensors: dict[str, Tensor], row: int) -> Task:
    # A sample may fill inputs that no caller sends, such as a sequence's controls and state.
    hidden = {n: t for n, t in tensors.items() if n not in config.inputs}
    request = Request("", "", {n: t for n, t in tensors.items() if n not in hidden})
    if config.sequencing:
        request.sequence_id = row + 1
        request.sequence_start = request.sequence_end = True
    fit = Normalizer(config)(request)
    task = Task(config, None, request, fit.inputs, fit.outputs, fit.rows)
    if config.sequencing:
        add_sequence_inputs(task, read_initial_state(config, directory))
        task.inputs |= hidden
    return task


def _tensor(config: ModelConfig, directory: Path, name: str, sample: Document) -> Tensor:
    datatype, dims = from_config_name(sample["data_type"]), tuple(sample["dims"])
    if datatype not in ITEM_SIZES or min(dims, default=0) < 0:
        raise ValueError(f"input {name!r} needs a data_type, and dims with no -1")
    shape = (1, *dims) if config.model_inputs[name].batched else dims
    if file := sample.get("input_data_file"):
        try:
            return read_tensor_file(directory / "warmup" / file, datatype, shape)
        except ValueError as error:
            raise ValueError(f"the file {file!r} of input {name!r} {error}") from None
    if not sample.get("random_data") or datatype == BYTES:
        return zeros(datatype, shape)
    # Values from 0 to 1: random bits would be NaNs, or indexes that are out of any range.
    values, dtype = np.random.default_rng(0).random(shape), numpy_dtype(datatype)
    return from_array((values.round() if dtype.kind in "biu" else values).astype(dtype))
