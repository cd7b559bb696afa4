"""Checks that an ensemble's steps form a graph that can run, and finds the steps it needs."""

import graphlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from .config import ModelConfig, Step, TensorSpec
from .errors import ConfigError, NotFound
from .names import suggest
from .shapes import Shape, fits


class _End(NamedTuple):
    """One end of an edge, and the tensor that it declares."""

    #: How a message names this end, such as "input 'x' of step 2 ('resize')".
    place: str
    datatype: str
    dims: Shape
    full_dims: Shape

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.full_dims)} as {self.place}"


def check_ensemble(ensemble: ModelConfig, models: Mapping[str, ModelConfig]) -> None:
    """Raises `ConfigError` for the first fault. Nested ensembles need a check of their own."""
    try:
        if not ensemble.steps:
            raise ValueError("ensemble_scheduling has no steps")
        for step in ensemble.steps:
            _check_step(ensemble, step, models)
        _check_conditions(ensemble)
        _check_nesting((ensemble.name,), models)
        _check_edges(ensemble, models)
        _check_no_cycle(ensemble)
    except ValueError as error:
        raise ConfigError(f"{ensemble}: {error}") from None


def reachable(names: Iterable[str], steps_of: Callable[[str], Iterable[str]]) -> set[str]:
    """These models and their steps at any depth, even if the ensembles form a loop."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += steps_of(name)
    return found


def with_steps(names: Iterable[str], configs: Mapping[str, ModelConfig]) -> set[str]:
    """`reachable`, by these configurations. A model that has none is taken to have no steps."""
    return reachable(names, lambda n: [s.model for s in configs[n].steps] if n in configs else ())


def needed_steps(ensemble: ModelConfig, outputs: Iterable[str]) -> list[Step]:
    """The steps from which one of these outputs can be reached, each after those that feed it."""
    writers = _writers(ensemble)
    needed: dict[int, Step] = {}
    tensors = list(outputs)
    while tensors:
        step = writers.get(tensors.pop())
        if step and step.number not in needed:
            needed[step.number] = step
            tensors += step.tensors_read
    feeders = {
        number: [writers[t].number for t in needed[number].tensors_read if t in writers]
        for number in sorted(needed)
    }
    return [needed[number] for number in graphlib.TopologicalSorter(feeders).static_order()]


def streams_cut_short(
    ensemble: ModelConfig, models: Mapping[str, ModelConfig]
) -> Iterator[tuple[Step | None, str, str]]:
    """Each place where a stream is joined with a tensor that has one value, and so loses the rest.

    Yields the step that joins them (None if the ensemble's response does), the streamed tensor's
    name, and the single tensor's name.
    """
    streamed: set[str] = set()
    for step in [*needed_steps(ensemble, ensemble.outputs), None]:
        joined = set(step.input_map.values() if step else ensemble.outputs)
        streams, singles = joined & streamed, joined - streamed
        if streams and singles:
            yield step, min(streams), min(singles)
        if step and (not singles or _streams(models[step.model], models)):
            streamed.update(step.output_map.values())


def _writers(ensemble: ModelConfig) -> dict[str, Step]:
    return {tensor: step for step in ensemble.steps for tensor in step.output_map.values()}


def _check_step(ensemble: ModelConfig, step: Step, models: Mapping[str, ModelConfig]) -> None:
    model = models.get(step.model)
    if model is None:
        raise ValueError(f"{step} names an unknown model; {suggest(step.model, models)}")
    try:
        model.resolve_version(step.version)
    except NotFound as error:
        raise ValueError(f"{step}: {error}") from None
    for kind, mapped, declared in (
        ("input", step.input_map, model.inputs),
        ("output", step.output_map, model.outputs),
    ):
        if not mapped:
            raise ValueError(f"{step} has no {kind}_map")
        for name in mapped:
            if name not in declared:
                raise ValueError(f"{step} has no {kind} {name!r}; {suggest(name, declared)}")
    for name, spec in model.inputs.items():
        if not spec.optional and name not in step.input_map:
            raise ValueError(f"{step} needs its input {name!r} in input_map")
    if 0 < model.max_batch_size < ensemble.max_batch_size and not model.batching.splits:
        raise ValueError(
            f"max_batch_size is {ensemble.max_batch_size} but {step} takes only "
            f"{model.max_batch_size} rows; lower the one, raise the other, "
            "or set batchline.split_large_requests on the step's model"
        )


def _check_conditions(ensemble: ModelConfig) -> None:
    names = [step.model for step in ensemble.steps]
    for name in ensemble.document.get("batchline", {}).get("when", {}):
        if name not in names:
            raise ValueError(
                f"batchline.when names {name!r}, which is no step; {suggest(name, names)}"
            )
        if names.count(name) > 1:
            raise ValueError(f"batchline.when names {name!r}, which is more than one step")


def _check_nesting(path: tuple[str, ...], models: Mapping[str, ModelConfig]) -> None:
    """No ensemble may contain itself. `path` leads from the outermost to the one to look into."""
    for name in {step.model for step in models[path[-1]].steps} & models.keys():
        if name in path:
            raise ValueError(
                f"ensembles contain each other in a cycle: {' -> '.join((*path, name))}"
            )
        _check_nesting((*path, name), models)


def _check_edges(ensemble: ModelConfig, models: Mapping[str, ModelConfig]) -> None:
    """Each tensor that is read must have one producer, whose datatype and shape fit the reader."""
    sources = {name: _ensemble_end("input", spec) for name, spec in ensemble.inputs.items()}
    readers = [(name, _ensemble_end("output", spec)) for name, spec in ensemble.outputs.items()]
    for step in ensemble.steps:
        model = models[step.model]
        for name, tensor in step.output_map.items():
            end = _step_end(f"output {name!r} of {step}", model.outputs[name])
            if tensor in sources:
                raise ValueError(
                    f"tensor {tensor!r} has two producers: {sources[tensor].place} and {end.place}"
                )
            sources[tensor] = end
        for name, tensor in step.input_map.items():
            readers.append((tensor, _step_end(f"input {name!r} of {step}", model.inputs[name])))
        if step.condition:
            readers.append((step.condition, _End(f"the condition of {step}", "BOOL", (1,), (1,))))

    echoes = ensemble.outputs.keys() & ensemble.inputs.keys()
    if echoes and _streams(ensemble, models):
        raise ValueError(
            f"output {min(echoes)!r} has the name of an input, and its one value would end the "
            "stream after one response"
        )
    for tensor, reader in readers:
        source = sources.get(tensor)
        if source is None:
            raise ValueError(
                f"tensor {tensor!r}, read as {reader.place}, has no producer; "
                f"{suggest(tensor, sources)}"
            )
        if source.datatype != reader.datatype:
            raise ValueError(f"tensor {tensor!r} differs in datatype: {source}, but {reader}")
        # If only one of the two models batches, the shapes may match with or without the batch
        # dimension, so accept either.
        if not (fits(source.dims, reader.dims) or fits(source.full_dims, reader.full_dims)):
            raise ValueError(f"tensor {tensor!r} differs in shape: {source}, but {reader}")


def _streams(config: ModelConfig, models: Mapping[str, ModelConfig]) -> bool:
    """An ensemble is decoupled only through its steps, whatever it declares."""
    if not config.is_ensemble:
        return config.decoupled
    return any(_streams(models[s.model], models) for s in config.steps if s.model in models)


def _ensemble_end(kind: str, spec: TensorSpec) -> _End:
    """The ensemble's own inputs and outputs meet the graph on the model's side of a reshape."""
    return _End(f"the ensemble's {kind}", spec.datatype, spec.model_dims, spec.full_model_dims)


def _step_end(place: str, spec: TensorSpec) -> _End:
    return _End(place, spec.datatype, spec.dims, spec.full_dims)


def _check_no_cycle(ensemble: ModelConfig) -> None:
    writers = _writers(ensemble)
    graph = {
        str(step): [str(writers[t]) for t in step.tensors_read if t in writers]
        for step in ensemble.steps
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the steps form a cycle: {' -> '.join(error.args[1])}") from None
