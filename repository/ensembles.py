"""Checks the models of a repository against each other."""

import re
from collections.abc import Iterable, Mapping

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..core.graph import check_ensemble, needed_steps
from ..core.names import suggest
from .model_folder import ModelFolder


def with_steps(drafts: Mapping[str, ModelFolder], names: Iterable[str]) -> set[str]:
    """These models and their steps at any depth, as far as they exist."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) in drafts and name not in found:
            found.add(name)
            waiting += drafts[name].steps
    return found


def step_field(number: int) -> str:
    return f"ensemble_scheduling.step[{number - 1}]"


def check_ensembles(drafts: Mapping[str, ModelFolder]) -> None:
    """An ensemble is not blamed for a step that is faulty or not yet complete."""
    models = {name: draft.config for name, draft in drafts.items() if draft.config}
    for draft in drafts.values():
        for number, name in enumerate(draft.steps, start=1):
            if name not in drafts:
                draft.fault(
                    f"{step_field(number)}.model_name",
                    f"step {number} ({name!r}) names an unknown model; {suggest(name, drafts)}",
                )
        if draft.is_ensemble and draft.config and models.keys() >= set(draft.steps):
            _check_graph(draft, draft.config, models)
        if draft.config and _caches(draft.config):
            parts = (models[name] for name in with_steps(drafts, [draft.name]) & models.keys())
            # An ensemble is decoupled only through its steps, whatever it declares.
            if any(part.stateful or (part.decoupled and not part.is_ensemble) for part in parts):
                draft.fault(
                    "response_cache", "response_cache is not for decoupled or stateful models"
                )


def _check_graph(
    draft: ModelFolder, ensemble: ModelConfig, models: Mapping[str, ModelConfig]
) -> None:
    try:
        check_ensemble(ensemble, models)
    except ConfigError as error:
        message = str(error).removeprefix(f"{ensemble}: ")
        blamed = re.search(r"\bstep (\d+) \(", message)
        draft.fault(step_field(int(blamed[1])) if blamed else "ensemble_scheduling", message)
        return
    needed = needed_steps(ensemble, ensemble.outputs)
    for step in ensemble.steps:
        field = step_field(step.number)
        if models[step.model].is_ensemble and _caches(models[step.model]):
            draft.warn(field, f"the response_cache of {step} serves only its direct requests")
        if step not in needed:
            draft.warn(field, f"{step} leads to no output, so it never runs")


def _caches(config: ModelConfig) -> bool:
    return bool(config.document.get("response_cache", {}).get("enable"))
