"""Reads a model repository, or a part of one, and reports every model's faults at once."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..core.names import brief, suggest
from .derived import with_derived
from .ensembles import check_ensembles, with_steps
from .files import has_configuration
from .findings import Finding
from .model_folder import ModelFolder, read_model_folder
from .versions import version_folders


@dataclass(frozen=True)
class Repository:
    root: Path
    models: dict[str, ModelConfig]
    warnings: list[str]

    def select(self, names: Iterable[str]) -> list[ModelConfig]:
        """The models that need instances so that these can run: an ensemble means its steps."""
        selected: dict[str, ModelConfig] = {}
        for name in names:
            if (config := self.models.get(name)) is None:
                raise _unknown(self.root, name, self.models)
            if config.is_ensemble:
                selected |= {c.name: c for c in self.select(step.model for step in config.steps)}
            else:
                selected[name] = config
        return list(selected.values())

    def check_files(self, configs: Iterable[ModelConfig]) -> None:
        """Apart from loading, because a machine needs the files only of the models that it runs."""
        if faults := [
            f"{config}: {path} is missing"
            for config in configs
            for path in _missing_files(self.root / config.name, config)
        ]:
            raise ConfigError("\n".join(faults))


def _missing_files(directory: Path, config: ModelConfig) -> list[Path]:
    filename = config.document["default_model_filename"]
    paths = (directory / str(version) / filename for version in config.versions)
    return [path for path in paths if not path.exists()]


def index(root: Path) -> dict[str, list[int]]:
    """Each model's folder with its version folders. No configuration is read."""
    found: dict[str, list[int]] = {}
    for name in _model_names(root):
        found[name] = []
        with contextlib.suppress(OSError):
            found[name] = version_folders(root / name)
    return found


def read_drafts(
    root: Path, names: Sequence[str] | None = None, overrides: Mapping[str, str] | None = None
) -> dict[str, ModelFolder]:
    """The named models and their steps at any depth, or else all models."""
    present = _model_names(root)
    if names is None and not present:
        raise ConfigError(f"{root} has no models; `batchline init` writes some to start from")
    for name in names or ():
        if name not in present:
            raise _unknown(root, name, present)
    drafts: dict[str, ModelFolder] = {}
    waiting = list(present if names is None else names)
    while waiting:
        if (name := waiting.pop()) in present and name not in drafts:
            drafts[name] = read_model_folder(root / name, (overrides or {}).get(name))
            waiting += drafts[name].steps
    return dict(sorted(drafts.items()))


def load_repository(
    root: Path,
    names: Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    *,
    needed: Sequence[str] | None = None,
    complete: Callable[[list[ModelFolder]], None] | None = None,
) -> Repository:
    """`complete` asks the models whose configurations depend on it. Without it, none is asked.

    It completes each draft, or gives it a fault. See `open_repository` for the other arguments.
    """
    root = root.resolve()
    drafts = read_drafts(root, names, overrides)
    asked = [draft for draft in drafts.values() if draft.incomplete and not draft.faults]
    if complete is None:
        for draft in asked:
            draft.complete(draft.document)
    elif asked:
        complete(asked)

    warnings = [] if needed is None else _leave_out_what_is_not_here(drafts, needed)
    check_ensembles(drafts)
    if faults := [_describe(draft, fault) for draft in drafts.values() for fault in draft.faults]:
        raise ConfigError("\n".join(faults))
    warnings += [
        f"{draft}: {warning.message}"
        for draft in sorted(drafts.values(), key=lambda draft: draft.is_ensemble)
        for warning in draft.warnings
    ]
    models = {name: draft.config for name, draft in drafts.items() if draft.config}
    return Repository(root, with_derived(root, models), warnings)


def _leave_out_what_is_not_here(drafts: dict[str, ModelFolder], needed: Sequence[str]) -> list[str]:
    """Other machines have those models' files and libraries, and will register them."""
    kept = with_steps(drafts, needed)
    reasons = {
        name: draft.faults[-1].message.strip().splitlines()[-1]
        for name, draft in drafts.items()
        if draft.lacks_files and draft.faults and name not in kept
    }
    for name in drafts.keys() - reasons.keys():
        if absent := sorted(with_steps(drafts, [name]) & reasons.keys()):
            reasons[name] = f"it needs {absent[0]!r}"
    return [
        f"{drafts.pop(name)} is left for another worker to register: {reasons[name]}"
        for name in sorted(reasons)
    ]


def _describe(draft: ModelFolder, fault: Finding) -> str:
    place = draft.place_of(fault)
    return f"{draft}: {fault.message}{f' ({place})' if place else ''}"


def _model_names(root: Path) -> list[str]:
    if not root.is_dir():
        raise ConfigError(f"the model repository {root} is not a folder")
    if has_configuration(root):
        raise ConfigError(f"{root} is one model; give the folder that contains it")
    try:
        return sorted(
            path.name
            for path in root.iterdir()
            if path.is_dir() and not path.name.startswith((".", "__"))
        )
    except OSError as error:
        raise ConfigError(f"the model repository cannot be read: {error}") from None


def _unknown(root: Path, name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"{root} has no model {brief(name)}; {suggest(name, known)}")
