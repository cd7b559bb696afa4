"""Reads a model's folder, or an ensemble's with those of its steps, and loads what they hold."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..coordinator.scheduling.plan import Ensemble
from ..core.config import ModelConfig, Step
from ..core.errors import ConfigError
from ..repository.loading import load_repository
from ..repository.model_folder import ModelFolder, read_model_folder
from ..workers.backends import complete_config
from ..workers.spec import InstanceSpec
from ..workers.supervisor.placement import place_instances
from .ensemble import LocalEnsemble
from .imports import Imports
from .instance import LocalInstance
from .local import LocalFunction, LocalModel, LocalStandIn
from .peers import Peers


def load_local(path: Path, version: int | None, peers: Peers) -> LocalInstance | LocalEnsemble:
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder; give the one that holds the version folders")
    # A single model's folder may lie anywhere, so only an ensemble's parent is a repository.
    roots = [path.parent] if read_model_folder(path).is_ensemble else []
    name = path.name
    configs = load_repository(roots, [name], uploads={name: path}, complete=_complete).models
    if configs[name].is_ensemble:
        return _load_ensemble(path, configs, version, peers)
    return _load_instance(path, configs[name], version, peers)


def _load_instance(
    path: Path, config: ModelConfig, version: int | None, peers: Peers
) -> LocalInstance:
    spec = _spec(path, config, config.resolve_version(version))
    if not spec.model_file.exists():
        raise ConfigError(f"{config}: {spec.model_file} is missing")
    return LocalInstance(spec, peers)


def _load_ensemble(
    path: Path, configs: dict[str, ModelConfig], version: int | None, peers: Peers
) -> LocalEnsemble:
    ensemble = Ensemble(configs[path.name], configs)
    version = ensemble.config.resolve_version(version)
    steps: dict[tuple[str, int | None], LocalModel] = {}
    loaded: dict[tuple[str, int], LocalModel] = {}
    with contextlib.ExitStack() as undo:
        for step in _leaf_steps(ensemble.config, configs, peers.names):
            name, config = step.model, configs[step.model]
            if name in peers.names:
                model = peers.get(name)
                if isinstance(model, LocalFunction):
                    model = LocalStandIn(config, model.function)
                steps[name, step.version] = model
                continue
            if (key := (name, config.resolve_version(step.version))) not in loaded:
                loaded[key] = _load_instance(path.parent / name, config, step.version, peers)
                undo.callback(loaded[key].close)
            steps[name, step.version] = loaded[key]
        undo.pop_all()
    return LocalEnsemble(ensemble, version, steps, list(loaded.values()))


def _leaf_steps(
    ensemble: ModelConfig, configs: Mapping[str, ModelConfig], stand_ins: Collection[str] = ()
) -> Iterator[Step]:
    """The steps that run models, at any depth of nesting.

    Raises `ConfigError` if one of `stand_ins` names a nested ensemble.
    """
    for step in ensemble.steps:
        model = configs[step.model]
        if model.is_ensemble and step.model in stand_ins:
            leaves = ", ".join(sorted({leaf.model for leaf in _leaf_steps(model, configs)}))
            raise ConfigError(
                f"{ensemble}: `models` cannot stand in for {step.model!r}, which is an ensemble; "
                f"stand in for the models of its steps: {leaves}"
            )
        yield from _leaf_steps(model, configs, stand_ins) if model.is_ensemble else [step]


def _complete(folders: list[ModelFolder]) -> None:
    """Lets each model complete its own configuration, as a worker's probe process would."""
    for folder in folders:
        try:
            config = ModelConfig(folder.document, folder.versions)
        except ValueError as error:
            folder.fault("sequence_batching.control_input", str(error))
            continue
        spec = _spec(folder.directory, config, folder.versions[-1])
        imports = Imports(spec)
        imports.activate()
        try:
            folder.complete(complete_config(spec))
        finally:
            imports.deactivate()


def _spec(path: Path, config: ModelConfig, version: int) -> InstanceSpec:
    specs = place_instances(path, config, cpu_fallback=True)
    return next(spec for spec in specs if spec.version == version)
