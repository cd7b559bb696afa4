"""What `batchline check` says of each model. Nothing is loaded or run."""

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from . import sources
from .backends import LIBRARIES
from .ensembles import check_ensembles, step_field, with_steps
from .findings import Finding, Place
from .gpus import shortage
from .loading import read_drafts
from .model_folder import ModelFolder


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
    #: What could not be checked without loading a model.
    notes: list[Remark]

    @property
    def status(self) -> Status:
        if self.faults:
            return Status.UNSUPPORTED
        return Status.WARNINGS if self.warnings else Status.READY


def check_repository(root: Path) -> list[Report]:
    """Raises `ConfigError` only if it is no repository at all."""
    drafts = read_drafts(root)
    for draft in drafts.values():
        if draft.incomplete:
            draft.check_what_is_declared()
        if draft.document and not draft.is_ensemble:
            with draft.about(""):
                _check_files(draft)
    check_ensembles(drafts)
    faulty = {name for name, draft in drafts.items() if draft.faults}
    for draft in drafts.values():
        for number, name in enumerate(draft.steps, start=1):
            if name != draft.name and faulty & with_steps(drafts, [name]):
                draft.fault(step_field(number), f"step {number} ({name!r}) is not supported")
    return [_report(draft, drafts) for draft in drafts.values()]


def _check_files(draft: ModelFolder) -> None:
    """What an instance would find out as it loads."""
    backend = draft.document["backend"]
    if backend in LIBRARIES:
        module, extra = LIBRARIES[backend]
        if importlib.util.find_spec(module) is None:
            draft.warn("", f"{module} is not installed here; it comes with the `{extra}` extra")
    for index, group in enumerate(draft.document["instance_group"]):
        if group["kind"] == "KIND_GPU" and (problem := shortage(group, backend)):
            draft.warn(
                f"instance_group[{index}].kind",
                f"it is KIND_GPU, so on this machine it needs --cpu-fallback: {problem}",
            )
    for field, path in _data_files(draft):
        if not path.is_file():
            draft.fault(field, f"{path} is missing")
    if not (filename := draft.document["default_model_filename"]):
        return
    folders = (draft.directory / str(version) for version in draft.versions)
    for path in (folder / filename for folder in folders if folder.is_dir()):
        if not path.exists():
            if (missing := Finding(f"{path} is missing")) not in draft.faults:
                draft.faults.append(missing)
        elif backend == "python":
            with draft.about(Place(path)):
                sources.check_syntax(path)


def _data_files(draft: ModelFolder) -> Iterator[tuple[str, Path]]:
    for index, sample in enumerate(draft.document["model_warmup"]):
        for data in sample["inputs"].values():
            if name := data.get("input_data_file"):
                yield f"model_warmup[{index}]", draft.directory / "warmup" / name
    for index, state in enumerate(draft.document.get("sequence_batching", {}).get("state", ())):
        for initial in state["initial_state"]:
            if name := initial.get("data_file"):
                yield f"sequence_batching.state[{index}]", draft.directory / "initial_state" / name


def _report(draft: ModelFolder, drafts: Mapping[str, ModelFolder]) -> Report:
    def remarks(findings: list[Finding]) -> list[Remark]:
        return [Remark(finding.message, draft.place_of(finding)) for finding in findings]

    backend = "ensemble" if draft.is_ensemble else draft.document.get("backend", "")
    notes = []
    if draft.incomplete and draft.model_file.exists():
        source = "auto_complete_config" if backend == "python" else "the graph"
        notes.append(f"its configuration is completed from {source} at load, and checked then")
    elif waiting := [name for name in draft.steps if name in drafts and drafts[name].incomplete]:
        names = ", ".join(map(repr, dict.fromkeys(waiting)))
        notes.append(f"its tensors are checked at load, after the configuration of {names}")
    return Report(
        draft.name,
        backend,
        remarks(draft.faults),
        remarks(draft.warnings),
        [Remark(note) for note in notes],
    )
