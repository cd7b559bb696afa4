"""Runs a TorchScript model, a `torch.export` archive, an AOTInductor package or a class."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from ...core.config import TensorSpec
from ...core.datatypes import BF16, numpy_dtype
from ...core.errors import ConfigError
from ...core.messages import Result
from ...core.shapes import ANY
from ...core.tensor import Array
from ...repository.backends import has_torch_runtime
from ...repository.parameters import read_parameters
from ..scheduling.task import Task
from ..spec import InstanceSpec
from .arrays import ArrayBackend
from .ragged import targets
from .torch_names import Route, is_texts, leaves, match_names, names_at
from .torch_programs import open_program
from .torch_runtime import open_in_order


class TorchBackend(ArrayBackend[dict[str, Any], Any]):
    """Owns a loaded program, and converts between its tensors and a batch's arrays."""

    # Triton does not check these models' output shapes, and working repositories rely on that.
    strict_shapes = False

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        settings = read_parameters(self.config.document)
        if threads := settings.get("INTRA_OP_THREAD_COUNT", settings.get("NUM_THREADS")):
            torch.set_num_threads(threads)
        if threads := settings.get("INTER_OP_THREAD_COUNT", settings.get("NUM_INTEROP_THREADS")):
            torch.set_num_interop_threads(threads)
        self._mode = torch.inference_mode if settings.get("INFERENCE_MODE", True) else torch.no_grad
        self._optimizes = not settings.get("DISABLE_OPTIMIZED_EXECUTION", False)
        self._output_positions = functools.lru_cache(maxsize=64)(self._match_outputs)
        # As in Triton, a model that places itself gets its inputs on the CPU, and moves them.
        places_itself = spec.kind == "KIND_MODEL" and spec.gpu is not None
        self.takes_gpu_inputs = not places_itself
        try:
            if spec.gpu is not None:
                _share_stream(self.device)
            place = None if places_itself else self.device.name
            if has_torch_runtime(self.config.document):
                self._program = open_in_order(spec, place)
            else:
                self._program = open_program(spec.model_file, self.config, place)
            if self._program.results is not None:
                self._output_positions(self._program.results)  # A mismatch then fails the load.
        except (ValueError, RuntimeError) as error:
            raise ConfigError(str(error).strip()) from None

    def gather(self, tasks: list[Task]) -> dict[str, Any]:
        arrays = self.join_inputs(tasks)
        return {name: self._to_torch(name, array) for name, array in arrays.items()}

    def compute(self, inputs: dict[str, Any]) -> Any:
        with self._mode(), torch.jit.optimized_execution(self._optimizes):
            return self._program.call(inputs)

    def scatter(self, inputs: dict[str, Any], outputs: Any, tasks: list[Task]) -> list[Result]:
        found = dict(leaves(outputs))
        try:
            positions = self._output_positions(tuple(found))
        except ValueError as error:
            raise self.fault(str(error)) from None
        values = list(found.values())
        rows = sum([task.rows for task in tasks])
        arrays = {}
        for name in self.wanted_outputs(tasks):
            value, spec = values[positions[name]], self.config.model_outputs[name]
            if is_texts(value) and len(value) != rows and self._is_split_ambiguous(spec, tasks):
                problem = f"output {name!r} does not say whose each of its strings is"
                self.warn_once(name, f"{problem}, so batches run again in halves; fix its dims")
                raise self.fault(problem)
            arrays[name] = _from_torch(value, spec, rows)
        return self.split_outputs(arrays, tasks)

    def _is_split_ambiguous(self, spec: TensorSpec, tasks: list[Task]) -> bool:
        """Whether the requests may own unequal, unknown shares of a flat list of strings."""
        is_sized_by_an_input = spec.name in (
            *self.config.trim,
            *targets(self.config, "batch_output"),
        )
        return ANY in spec.model_dims and not is_sized_by_an_input and self.can_run_apart(tasks)

    def _match_outputs(self, routes: tuple[Route, ...]) -> dict[str, int]:
        """Each output's position among the values that the model returns, which lie at `routes`."""
        if has_torch_runtime(self.config.document):  # That runtime never looks at names.
            names = list(self.config.model_outputs)
            if len(routes) < len(names):
                raise ValueError(f"the model returned {len(routes)} of {len(names)} outputs")
            return {name: position for position, name in enumerate(names)}
        declared = list(self.config.outputs)
        internal = [name for name in self.config.model_outputs if name not in declared]
        slots = [names_at("RESULT", route) for route in routes]
        # Where the model names its results, a name that it lacks is a mistake and not a position.
        has_keys = any(isinstance(part, str) for route in routes for part in route)
        return match_names("output", declared, internal, slots, in_order=not has_keys)

    def _to_torch(self, name: str, array: Array) -> Any:
        if array.dtype.hasobject:
            return self.decoded(name, array).reshape(-1).tolist()
        if not isinstance(array, np.ndarray):
            return torch.from_dlpack(array)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


def _share_stream(gpu: Any) -> None:
    torch.cuda.set_device(gpu.index)
    torch.cuda.set_stream(torch.cuda.ExternalStream(gpu.cuda.compute.ptr, gpu.index))


def _from_torch(value: Any, spec: TensorSpec, rows: int) -> Any:
    if is_texts(value):
        texts = np.array(value, object)
        with contextlib.suppress(ValueError):  # The flat list stays flat if the dims do not fit.
            return texts.reshape((rows, *spec.model_dims) if spec.batched else spec.model_dims)
        return texts
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda:
        return value  # The device takes it through DLPack.
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy(force=True).view(numpy_dtype(BF16))
    return value.numpy(force=True)
