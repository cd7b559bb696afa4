"""Reads a model repository, or a part of one, and reports every model's faults at once."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..core.names import brief, is_safe_name, suggest
from .chat_templates import add_chat_templates
from .derived import stamp_files, with_derived
from .ensembles import check_ensembles, with_steps
from .files import PBTXT, YAML, has_configuration
from .findings import Finding
from .model_folder import ModelFolder, read_model_folder
from .versions import version_folders

#: One repository, or several that are served as one.
Roots: TypeAlias = Path | Sequence[Path]


@dataclass(frozen=True)
class Repository:
    """The models that were read, all of them sound."""

    roots: Sequence[Path]
    directories: dict[str, Path]
    models: dict[str, ModelConfig]
    warnings: list[str]
    #: Why each other model was left out, if faults were tolerated.
    faults: dict[str, str] = field(default_factory=dict)
    #: Only at a start in poll mode: each model's stamp from just before it was read.
    stamps: dict[str, int] = field(default_factory=dict)

    def select(self, names: Iterable[str]) -> list[ModelConfig]:
        """The models that need instances so that these can run: an ensemble means its steps."""
        selected: dict[str, ModelConfig] = {}
        for name in names:
            if (config := self.models.get(name)) is None:
                raise _unknown(self.roots, name, self.models)
            if config.is_ensemble:
                selected |= {c.name: c for c in self.select(step.model for step in config.steps)}
            else:
                selected[name] = config
        return list(selected.values())

    def check_files(self, configs: Iterable[ModelConfig]) -> None:
        """Raises `ConfigError` if a model's file is missing. `load_repository` does not check that,
        because a machine needs the files only of the models that it runs.
        """
        faults = []
        for config in configs:
            for version in config.versions:
                filename = config.document["default_model_filename"]
                if not (path := self.directories[config.name] / str(version) / filename).exists():
                    faults.append(f"{config}: {path} is missing")
        if faults:
            raise ConfigError("\n".join(faults))


def index(roots: Roots) -> dict[str, list[int]]:
    """Each model's folder with its version folders. No configuration is read."""
    found: dict[str, list[int]] = {}
    for name, directory in _model_directories(roots).items():
        found[name] = []
        with contextlib.suppress(OSError):
            found[name] = version_folders(directory)
    return found


def stamp_models(roots: Roots) -> dict[str, int]:
    """Each model's stamp: a number that changes with its files.

    A `chmod` leaves it alone, or poll mode would endlessly reload a model that sets a file's mode.
    """
    folders = _model_directories(roots)
    return {name: _stamp_model(folder) for name, folder in folders.items()}


def _stamp_model(folder: Path) -> int:
    """Stamps the versions as well as the files, since an ensemble's versions are empty folders."""
    versions: list[int] = []
    with contextlib.suppress(OSError):  # The folder may go at any moment.
        versions = version_folders(folder)
    return hash((stamp_files(folder, trusts_dates=True), *versions))


def stamp_sources(roots: Roots) -> dict[str, int]:
    """As `stamp_models`, but of only the configuration and the Python files in a version's folder.

    People edit those, whereas a model may write other files itself, such as a log or a download.
    """

    def stamp(folder: Path) -> int:
        sources = [folder / PBTXT, folder / YAML, *sorted(folder.glob("*/*.py"))]
        return hash(tuple(stamp_files(file, trusts_dates=True) for file in sources))

    return {name: stamp(folder) for name, folder in _model_directories(roots).items()}


def read_model_folders(
    roots: Roots,
    names: Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    uploads: Mapping[str, Path] | None = None,
) -> dict[str, ModelFolder]:
    """The named models and their steps at any depth, or else all models."""
    present = _model_directories(roots) | dict(uploads or {})
    if names is None and not present:
        raise ConfigError(
            f"{describe_roots(roots)} has no models; `batchline init` writes some to start from"
        )
    for name in names or ():
        if name not in present:
            raise _unknown(roots, name, present)
    folders: dict[str, ModelFolder] = {}
    waiting = list(present if names is None else names)
    while waiting:
        if (name := waiting.pop()) in present and name not in folders:
            folders[name] = read_model_folder(present[name], (overrides or {}).get(name), present)
            waiting += folders[name].steps
    return dict(sorted(folders.items()))


def load_repository(
    roots: Roots,
    names: Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    *,
    uploads: Mapping[str, Path] | None = None,
    needed: Sequence[str] | None = None,
    complete: Callable[[list[ModelFolder]], None] | None = None,
    tolerant: bool = False,
) -> Repository:
    """Read and check the named models with their steps, or else all models. Raises `ConfigError`.

    - `overrides` has configurations in Triton's JSON form, which replace those models' files.
    - `uploads` has folders that replace those models' folders.
    - `needed` names the models that this machine runs. Any other whose files or libraries are
      absent here is left out with a warning, as are the ensembles above it.
    - `complete` is given the models that complete their own configurations, and finishes each or
      gives it a fault. Without it, they are taken as their files have them.
    - With `tolerant`, a faulty model and the ensembles above it go into `Repository.faults`.
    """
    roots = [root.resolve() for root in _as_sequence(roots)]
    folders = read_model_folders(roots, names, overrides, uploads)
    incomplete = [folder for folder in folders.values() if folder.incomplete and not folder.faults]
    if complete is None:
        for folder in incomplete:
            folder.complete(folder.document)
    elif incomplete:
        complete(incomplete)

    warnings = [] if needed is None else _leave_out_what_is_not_here(folders, needed)
    check_ensembles(folders)
    add_chat_templates(folders)
    faults = {
        name: "\n".join(_describe(folder, fault) for fault in folder.faults)
        for name, folder in folders.items()
        if folder.faults
    }
    if faults and not tolerant:
        raise ConfigError("\n".join(faults.values()))
    for name in folders.keys() - faults.keys():
        if faulty := sorted(with_steps(folders, [name]) & faults.keys()):
            faults[name] = f"{folders[name]}: it needs {faulty[0]!r}, which did not load"
    folders = {name: folder for name, folder in folders.items() if name not in faults}
    warnings += [
        f"{folder}: {warning.message}"
        for folder in sorted(folders.values(), key=lambda folder: folder.is_ensemble)
        for warning in folder.warnings
    ]
    models = {name: folder.config for name, folder in folders.items() if folder.config}
    directories = {name: folder.directory for name, folder in folders.items()}
    return Repository(roots, directories, with_derived(directories, models), warnings, faults)


def describe_roots(roots: Roots) -> str:
    return " + ".join(map(str, _as_sequence(roots)))


def _leave_out_what_is_not_here(
    folders: dict[str, ModelFolder], needed: Sequence[str]
) -> list[str]:
    """Remove from `folders` the unneeded models that lack files or libraries, and the ensembles
    above them. Other machines will register those. Returns a warning for each.
    """
    kept = with_steps(folders, needed)
    reasons = {
        name: folder.faults[-1].message.strip().splitlines()[-1]
        for name, folder in folders.items()
        if folder.lacks_files and folder.faults and name not in kept
    }
    for name in folders.keys() - reasons.keys():
        if absent := sorted(with_steps(folders, [name]) & reasons.keys()):
            reasons[name] = f"it needs {absent[0]!r}"
    return [
        f"{folders.pop(name)} is left for another worker to register: {reasons[name]}"
        for name in sorted(reasons)
    ]


def _describe(folder: ModelFolder, fault: Finding) -> str:
    place = folder.place_of(fault)
    return f"{folder}: {fault.message}{f' ({place})' if place else ''}"


def _as_sequence(roots: Roots) -> Sequence[Path]:
    return [roots] if isinstance(roots, Path) else roots


def _model_directories(roots: Roots) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for root in _as_sequence(roots):
        for name in _model_names(root):
            if found.setdefault(name, root / name) != root / name:
                raise ConfigError(
                    f"model {brief(name)} is in both {found[name].parent} and {root}; "
                    "names must be unique across repositories"
                )
    return found


def _model_names(root: Path) -> list[str]:
    if not root.is_dir():
        raise ConfigError(f"the model repository {root} is not a folder")
    try:
        names = sorted(path.name for path in root.iterdir() if _is_model(path))
        if has_configuration(root) and (version_folders(root) or not names):
            raise ConfigError(f"{root} is one model; give the folder that contains it")
    except OSError as error:
        raise ConfigError(f"the model repository cannot be read: {error}") from None
    return names


def _is_model(path: Path) -> bool:
    if path.name.startswith((".", "__")) or not path.is_dir():
        return False
    if is_safe_name(path.name):
        return True
    # Volumes have folders such as lost+found and @eaDir, which often only root may read.
    try:
        return has_configuration(path) or bool(version_folders(path))
    except PermissionError:
        return False


def _unknown(roots: Roots, name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"{describe_roots(roots)} has no model {brief(name)}; {suggest(name, known)}"
    )
