"""Opens a model that was written for PyTorch's `runtime: "model.py"`: a class, or TorchScript."""

import inspect
import pickle
from typing import Any

import torch

from ..spec import InstanceSpec
from .model_imports import import_model
from .ragged import targets
from .torch_programs import Program, load_script


def open_in_order(spec: InstanceSpec, device: str | None) -> Program:
    """The program takes its inputs in the configuration's order. Raises `ValueError`.

    With no `device`, the model stays where it puts itself.
    """
    names = [*spec.config.model_inputs, *sorted(targets(spec.config, "batch_input"))]
    if spec.model_file.suffix == ".py":
        module = _instantiate(spec, len(names))
    else:
        module = load_script(spec.model_file, device)
    module.eval()
    if device is not None:
        module.to(device)
    return Program(lambda inputs: module(*[inputs.get(name) for name in names]), None)


def _instantiate(spec: InstanceSpec, arguments: int) -> Any:
    """Make the `torch.nn.Module` that `model.py` defines, with the weights beside it if any."""
    path = spec.model_file
    # Triton takes the first class by name. One that came from PyTorch itself cannot be meant.
    classes: list[Any] = [
        value
        for _, value in inspect.getmembers(import_model(spec), inspect.isclass)
        if issubclass(value, torch.nn.Module) and not value.__module__.startswith("torch.")
    ]
    if not classes:
        raise ValueError(f"{path} has no subclass of torch.nn.Module")
    name = classes[0].__name__
    if not _takes(classes[0], 0):
        raise ValueError(f"{name} is the first class by name in {path}, but it needs arguments")
    module = classes[0]()
    if not _takes(module.forward, arguments):
        raise ValueError(f"{name}.forward cannot take the {arguments} configured inputs")
    if (weights := path.with_suffix(".pt")).exists():
        try:
            module.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        except (RuntimeError, TypeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{weights} is not a state_dict of {name}: {error}") from None
    return module


def _takes(function: Any, arguments: int) -> bool:
    """Whether the function can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True
