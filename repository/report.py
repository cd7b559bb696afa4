"""What `batchline check` says of each model. Nothing is loaded or run."""

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from . import sources
from .backends import LIBRARIES, built_in_name, is_python_based, runs_python
from .chat_templates import add_chat_templates
from .ensembles import check_ensembles, step_field, with_steps
from .environments import PARAMETER, environment_path, environment_problem
from .findings import Finding, Place
from .gpus import shortage
from .loading import Roots, read_model_folders
from .model_folder import ModelFolder
from .paths import path_problem


class Status(StrEnum):
    READY = "ready"
    WARNINGS = "ready with warnings"
    UNSUPPORTED = "not supported"


class Remark(NamedTuple):
    message: str
    place: Place | None = None


@dataclass(frozen=True)
class Report:
    name: str
    #: "ensemble" for an ensemble, and empty if it cannot be told.
    backend: str
    faults: list[Remark]
    warnings: list[Remark]
    #: What a file was taken for, and what could not be checked without loading the model.
    notes: list[Remark]

    @property
    def status(self) -> Status:
        if self.faults:
            return Status.UNSUPPORTED
        return Status.WARNINGS if self.warnings else Status.READY


def check_repository(roots: Roots) -> list[Report]:
    """Raises `ConfigError` only if the repositories cannot be listed."""
    folders = read_model_folders(roots)
    for folder in folders.values():
        if folder.incomplete:
            folder.check_what_is_declared()
        if folder.document and not folder.is_ensemble:
            with folder.about(""):
                _check_loadable(folder)
    check_ensembles(folders)
    add_chat_templates(folders)
    faulty = {name for name, folder in folders.items() if folder.faults}
    for folder in folders.values():
        for number, name in enumerate(folder.steps, start=1):
            if name != folder.name and faulty & with_steps(folders, [name]):
                folder.fault(step_field(number), f"step {number} ({name!r}) is not supported")
    return [_report(folder, folders) for folder in folders.values()]


def _check_loadable(folder: ModelFolder) -> None:
    """Look for the libraries, GPUs and files that an instance would miss as it loads."""
    _check_this_machine(folder)
    for field, path in _data_files(folder):
        if not path.is_file():
            folder.fault(field, f"{path} is missing")
    _check_model_files(folder)


def _check_this_machine(folder: ModelFolder) -> None:
    """Check the model's path, library, GPUs and Python environment, which differ by machine."""
    backend = folder.document["backend"]
    if problem := path_problem(folder.directory.parent.resolve() / folder.name):
        folder.warn("", problem)
    if built_in_name(backend) in LIBRARIES:
        module, extra = LIBRARIES[backend]
        if importlib.util.find_spec(module) is None:
            folder.warn("", f"{module} is not installed here; it comes with the `{extra}` extra")
    for index, group in enumerate(folder.document["instance_group"]):
        if group["kind"] == "KIND_GPU" and (problem := shortage(group, backend)):
            folder.warn(
                f"instance_group[{index}].kind",
                f"it is KIND_GPU, so on this machine it needs --cpu-fallback: {problem}",
            )
    if environment := environment_path(folder.document, folder.directory):
        if problem := environment_problem(environment):
            folder.fault(f"parameters.{PARAMETER}", f"{PARAMETER}: {problem}")
        else:
            folder.note("", f"it runs in {environment}, whose packages are checked at load")


def _check_model_files(folder: ModelFolder) -> None:
    """Check that each served version has its model's file, and that Python files parse."""
    backend = folder.document["backend"]
    if is_python_based(folder.document) and folder.model_file.exists():
        folder.note("", f"it is run by {folder.model_file}")
        with folder.about(Place(folder.model_file)):
            sources.check_syntax(folder.model_file)
    if not (filename := folder.document["default_model_filename"]):
        return
    versions = (folder.directory / str(version) for version in folder.versions)
    for path in (version / filename for version in versions if version.is_dir()):
        if not path.exists():
            if (missing := Finding(f"{path} is missing")) not in folder.faults:
                folder.faults.append(missing)
        elif backend == "python" or (backend == "pytorch" and path.suffix == ".py"):
            with folder.about(Place(path)):
                sources.check_syntax(path)


def _data_files(folder: ModelFolder) -> Iterator[tuple[str, Path]]:
    """The files of warm-up data and initial state, each with the field that names it."""
    for index, sample in enumerate(folder.document["model_warmup"]):
        for data in sample["inputs"].values():
            if name := data.get("input_data_file"):
                yield f"model_warmup[{index}]", folder.directory / "warmup" / name
    for index, state in enumerate(folder.document.get("sequence_batching", {}).get("state", ())):
        for initial in state["initial_state"]:
            if name := initial.get("data_file"):
                yield f"sequence_batching.state[{index}]", folder.directory / "initial_state" / name


def _report(folder: ModelFolder, folders: Mapping[str, ModelFolder]) -> Report:
    def remarks(findings: list[Finding]) -> list[Remark]:
        return [Remark(finding.message, folder.place_of(finding)) for finding in findings]

    backend = "ensemble" if folder.is_ensemble else folder.document.get("backend", "")
    if folder.incomplete and folder.model_file.exists():
        source = "auto_complete_config" if runs_python(folder.document) else "the graph"
        folder.note("", f"its configuration is completed from {source} at load, and checked then")
    elif waiting := [name for name in folder.steps if name in folders and folders[name].incomplete]:
        names = ", ".join(map(repr, dict.fromkeys(waiting)))
        folder.note("", f"its tensors are checked at load, after the configuration of {names}")
    return Report(
        folder.name,
        backend,
        faults=remarks(folder.faults),
        warnings=remarks(folder.warnings),
        notes=remarks(folder.notes),
    )
