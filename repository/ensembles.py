"""Checks the models of a repository against each other."""

import re
from collections.abc import Iterable, Mapping

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..core.graph import check_ensemble, needed_steps, reachable, streams_cut_short
from ..core.names import suggest
from .model_folder import ModelFolder


def with_steps(folders: Mapping[str, ModelFolder], names: Iterable[str]) -> set[str]:
    """These models and their steps at any depth, as far as they exist."""
    found = reachable(names, lambda name: folders[name].steps if name in folders else ())
    return {name for name in found if name in folders}


def step_field(number: int) -> str:
    return f"ensemble_scheduling.step[{number - 1}]"


def check_ensembles(folders: Mapping[str, ModelFolder]) -> None:
    """Add the faults and warnings that depend on other models to each model's folder.

    An ensemble's graph goes unchecked while any of its steps lacks a sound, complete configuration.
    """
    models = {name: folder.config for name, folder in folders.items() if folder.config}
    for folder in folders.values():
        for number, name in enumerate(folder.steps, start=1):
            if name not in folders:
                folder.fault(
                    f"{step_field(number)}.model_name",
                    f"step {number} ({name!r}) names an unknown model; {suggest(name, folders)}",
                )
        if folder.is_ensemble and folder.config and models.keys() >= set(folder.steps):
            _check_graph(folder, folder.config, models)
        if folder.config and (_caches(folder.config) or folder.config.queueing.max_rows):
            parts = [models[name] for name in with_steps(folders, [folder.name]) & models.keys()]
            _check_against_parts(folder, folder.config, parts)


def _check_against_parts(
    folder: ModelFolder, config: ModelConfig, parts: list[ModelConfig]
) -> None:
    """`parts` are the model itself, and its steps at any depth."""
    is_stateful = any(part.stateful for part in parts)
    # An ensemble is decoupled only through its steps, whatever it declares.
    is_decoupled = any(part.decoupled and not part.is_ensemble for part in parts)
    if _caches(config) and (is_stateful or is_decoupled):
        folder.fault("response_cache", "response_cache is not for decoupled or stateful models")
    if config.is_ensemble and config.queueing.max_rows and is_stateful:
        field = "batchline.max_enqueued_batches"
        folder.warn(field, f"{field} can leave gaps in a sequence, since a step is stateful")


def _check_graph(
    folder: ModelFolder, ensemble: ModelConfig, models: Mapping[str, ModelConfig]
) -> None:
    try:
        check_ensemble(ensemble, models)
    except ConfigError as error:
        message = str(error).removeprefix(f"{ensemble}: ")
        blamed = re.search(r"\bstep (\d+) \(", message)
        folder.fault(step_field(int(blamed[1])) if blamed else "ensemble_scheduling", message)
        return
    needed = needed_steps(ensemble, ensemble.outputs)
    for step in ensemble.steps:
        field = step_field(step.number)
        if models[step.model].is_ensemble and _caches(models[step.model]):
            folder.warn(field, f"the response_cache of {step} serves only its direct requests")
        if step not in needed:
            folder.warn(field, f"{step} leads to no output, so it never runs")
    for joiner, stream, single in streams_cut_short(ensemble, models):
        folder.warn(
            step_field(joiner.number) if joiner else "output",
            f"{joiner or 'the response'} joins the stream {stream!r} with {single!r}, which has "
            f"one value, so the rest of the stream is dropped; stream {single!r} with it",
        )


def _caches(config: ModelConfig) -> bool:
    return bool(config.document.get("response_cache", {}).get("enable"))
