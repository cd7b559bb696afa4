"""Opens PyTorch's three kinds of file, each as something that takes a dict of inputs."""

import logging
import os
import warnings
import zipfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from ...core.config import ModelConfig
from ...core.datatypes import BYTES
from .torch_names import Route, leaves, match_names, names_at

log = logging.getLogger(__name__)

# Types, as a TorchScript schema prints them.
_TENSOR = "Tensor"
_TEXTS = "List[str]"
_TENSORS_BY_NAME = "Dict[str, Tensor]"


class Program(NamedTuple):
    """A loaded model, as a function of its inputs by their configured names."""

    call: Callable[[dict[str, Any]], Any]
    #: Where the values are in what `call` returns, if that is known before it runs.
    results: tuple[Route, ...] | None


def open_program(path: Path, config: ModelConfig, device: str | None) -> Program:
    """Load a model in the format that the file's contents show. Raises `ValueError`.

    With no `device`, each part of the model goes where it was when it was saved.
    """
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [f"/{name}" for name in archive.namelist()]
    if any("/data/aotinductor/" in member for member in members):
        return _open_aotinductor(path, config, device)
    if any(m.endswith(("/archive_format", "/serialized_exported_program.json")) for m in members):
        return _open_exported(path, config, device)
    if any(member.endswith("/constants.pkl") for member in members):
        return _open_torchscript(path, config, device)
    raise ValueError(
        f"{path} was not written by torch.jit.save, torch.export.save or AOTInductor; "
        "what torch.save writes needs a model.py to load it"
    )


def load_script(path: Path, device: str | None) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(str(path), map_location=device)


def _open_torchscript(path: Path, config: ModelConfig, device: str | None) -> Program:
    module = load_script(path, device).eval()
    if not hasattr(module, "forward"):
        raise ValueError(f"{path} has no forward method")
    schema = module.forward.schema
    arguments = schema.arguments[1:]  # The first is `self`.
    results = _scripted_results(schema.returns[0].type)
    if [str(argument.type) for argument in arguments] == [_TENSORS_BY_NAME]:
        for name in config.model_inputs:
            _check_type(config, name, "a dict of tensors", _TENSOR)
        return Program(module, results)

    positions = _match_inputs(config, [[argument.name] for argument in arguments])
    keywords = {name: arguments[position].name for name, position in positions.items()}
    for name, position in positions.items():
        _check_type(config, name, f"argument {keywords[name]!r}", str(arguments[position].type))
    optional = {name for name, spec in config.inputs.items() if spec.optional}
    always_given = {keyword for name, keyword in keywords.items() if name not in optional}
    # An `Optional` argument with no default must be passed, so it gets None unless an input comes.
    nones: dict[str, None] = {}
    for argument in arguments:
        if argument.name not in always_given and not argument.has_default_value():
            if not isinstance(argument.type, torch.OptionalType):
                raise ValueError(f"forward needs {argument.name!r}, which no required input gives")
            nones[argument.name] = None
    return Program(
        lambda inputs: module.forward(**nones | {keywords[n]: v for n, v in inputs.items()}),
        results,
    )


def _scripted_results(returned: Any) -> tuple[Route, ...] | None:
    """`Program.results` for this return type of `forward`, or None if only a run can tell."""
    if str(returned) in (_TENSOR, _TEXTS):
        return ((),)
    if isinstance(returned, torch.TupleType):
        kinds = [str(element) for element in returned.elements()]
        if set(kinds) <= {_TENSOR, _TEXTS}:
            return tuple((index,) for index in range(len(kinds)))
    return None


def _check_type(config: ModelConfig, name: str, target: str, taken: str) -> None:
    spec = config.model_inputs.get(name)
    given = _TEXTS if spec and spec.datatype == BYTES else _TENSOR
    if taken not in (given, f"Optional[{given}]"):
        raise ValueError(f"input {name!r} is a {given}, but goes to {target}, which takes {taken}")


def _open_exported(path: Path, config: ModelConfig, device: str | None) -> Program:
    with path.open("rb") as file:  # Given a name, PyTorch would insist on the suffix.
        program = torch.export.load(file)
    # An archive's weights load onto the GPU that they were saved from, if they were.
    if device is not None and (device != "cpu" or torch.cuda.is_initialized()):
        from torch.export.passes import move_to_device_pass

        program = move_to_device_pass(program, device)
        torch.cuda.empty_cache()
    names = program.module_call_graph[0].signature.forward_arg_names or []
    # An argument that was not a tensor has been fixed in the graph, but must still be passed.
    given = [
        spec.arg for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"
    ]
    constants = {index: arg.value for index, arg in enumerate(given) if hasattr(arg, "value")}
    in_spec, out_spec = program.call_spec
    return _nested_program(program.module(), in_spec, out_spec, config, names, constants)


def _open_aotinductor(path: Path, config: ModelConfig, device: str | None) -> Program:
    # Compiled code otherwise trusts its inputs, and reads past the end of one that does not fit.
    os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
    from torch._inductor import aoti_load_package

    model = aoti_load_package(str(path))
    built_for = model.get_metadata().get("AOTI_DEVICE_KEY", "")
    if device and not device.startswith(built_for):
        raise ValueError(
            f"{path} was compiled for {built_for}, but instance_group puts it on {device}"
        )
    in_spec, out_spec = map(pytree.treespec_loads, model.loader.get_call_spec())
    return _nested_program(model, in_spec, out_spec, config, [], {})


def _nested_program(
    module: Callable[..., Any],
    in_spec: Any,
    out_spec: Any,
    config: ModelConfig,
    argument_names: Sequence[str],
    constants: dict[int, Any],
) -> Program:
    """A program that takes its inputs nested exactly as they were when it was exported.

    `in_spec` and `out_spec` are PyTorch's descriptions of that nesting. A leaf is a position among
    the flattened arguments, and `constants` has the values of those that are not tensors.
    """
    slots = {}
    # The arguments are nested as `(args, kwargs)`, so a route starts with 0 or 1.
    for (is_keyword, *route), leaf in leaves(_numbered(in_spec)):
        if leaf not in constants:
            slots[leaf] = names_at("KWARGS" if is_keyword else "ARGS", tuple(route))
            if len(route) == 1 and isinstance(route[0], int):
                slots[leaf] += argument_names[route[0] : route[0] + 1]
    order = list(slots)
    names = {order[at]: name for name, at in _match_inputs(config, list(slots.values())).items()}
    for leaf, known_as in slots.items():
        if leaf not in names or ((spec := config.inputs.get(names[leaf])) and spec.optional):
            raise ValueError(f"the model needs {known_as[-1]!r}, which no required input gives")
        _check_type(config, names[leaf], known_as[-1], _TENSOR)

    def call(inputs: dict[str, Any]) -> Any:
        values = constants | {leaf: inputs[name] for leaf, name in names.items()}
        args, kwargs = pytree.tree_unflatten([values[leaf] for leaf in sorted(values)], in_spec)
        return module(*args, **kwargs)

    return Program(call, tuple(route for route, _ in leaves(_numbered(out_spec))))


def _numbered(spec: Any) -> Any:
    """The nesting that a pytree `spec` describes, with its leaves numbered from 0."""
    return pytree.tree_unflatten(list(range(spec.num_leaves)), spec)


def _match_inputs(config: ModelConfig, slots: Sequence[Collection[str]]) -> dict[str, int]:
    internal = [name for name in config.model_inputs if name not in config.inputs]
    internal += [name for item in config.document["batch_input"] for name in item["target_name"]]
    positions = match_names("input", list(config.inputs), internal, slots)
    for name, position in positions.items():
        if name not in slots[position] and any(name in names for names in slots):
            log.warning(
                "%s: input %r goes to position %d and not to the argument of that name, "
                "because other inputs are not named after arguments",
                config,
                name,
                position,
            )
    return positions
