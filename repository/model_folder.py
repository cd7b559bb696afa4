"""Reads one model's folder, and collects all that is wrong with it."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from ..core.config import Document, ModelConfig
from ..core.names import NAME_RULE, is_safe_name
from . import defaults, files, schema, sources
from .backends import LIBRARIES, choose_backend
from .findings import Finding, Findings, Place
from .gpus import assign_gpus
from .parameters import check_parameters
from .rules import check_document, check_tensors, is_partial
from .settings import check_combination, check_settings
from .support import check_support
from .versions import misnamed_folders, served_versions, version_folders

_SCHEDULERS = ("dynamic_batching", "sequence_batching")


@dataclass
class ModelFolder(Findings):
    """A model as far as its own folder goes."""

    directory: Path = field(kw_only=True)
    #: Empty if the configuration cannot be read.
    document: Document = field(default_factory=dict)
    versions: tuple[int, ...] = (1,)
    #: Set once its tensors and scheduling are known and sound. There may still be other faults.
    config: ModelConfig | None = None
    #: It awaits `complete`, with what the model itself says of its configuration.
    incomplete: bool = False
    #: Files or libraries that its configuration depends on are absent. Others may have them.
    lacks_files: bool = False
    #: Whether the configuration was given in place of the files'.
    overridden: bool = False

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def is_ensemble(self) -> bool:
        return "ensemble_scheduling" in self.document

    @property
    def steps(self) -> list[str]:
        steps = self.document.get("ensemble_scheduling", {}).get("step", ())
        return [step["model_name"] for step in steps]

    @property
    def model_file(self) -> Path:
        """That of the newest version that is served."""
        filename: str = self.document["default_model_filename"]
        return self.directory / str(self.versions[-1]) / filename

    def __str__(self) -> str:
        return f"{'ensemble' if self.is_ensemble else 'model'} {self.name!r}"

    def place_of(self, finding: Finding) -> Place | None:
        if isinstance(finding.where, Place):
            return finding.where
        if self.overridden or not finding.where:
            return None
        return files.locate(self.directory, finding.where)

    def check_what_is_declared(self) -> None:
        """As much as can be checked while it is incomplete."""
        _read_labels(self)
        check_tensors(self.document, self, complete=False)

    def complete(self, said: Document) -> None:
        """Take from the model's own idea of its configuration the parts that Triton would."""
        document = self.document
        try:
            said = schema.spelled_out(said)
        except ValueError as error:
            self.fault("", f"the completed configuration is not valid: {error}")
            return
        taken = ["max_batch_size", "input", "output", "model_transaction_policy"]
        if document.keys().isdisjoint(_SCHEDULERS):
            taken += _SCHEDULERS
        document |= {name: said[name] for name in taken if name in said}
        _finish(self)


def read_model_folder(directory: Path, override: str | None = None) -> ModelFolder:
    draft = ModelFolder(directory=directory, overridden=override is not None)
    if not is_safe_name(draft.name):
        draft.fault("", f"the name is not allowed; {NAME_RULE}")
    with draft.about(""):
        if override is None:
            draft.document = files.read_document(directory)
        else:
            draft.document = files.parse_override(override)
        _examine(draft)
    return draft


def _examine(draft: ModelFolder) -> None:
    document = draft.document
    if document["name"] not in ("", draft.name):
        draft.fault(
            "name", f"the configuration's name is {document['name']!r}, unlike its folder's"
        )
    document["name"] = draft.name
    check_document(document, draft)
    check_settings(document, draft)
    _choose_versions(draft)
    if draft.is_ensemble or document["platform"] == "ensemble":
        with draft.about("platform"):
            _fill_ensemble(document, draft.directory.parent)
    else:
        with draft.about("backend" if document["backend"] else "platform"):
            _fill_model(draft)
    check_support(document, draft)
    check_parameters(document, draft)
    if not draft.incomplete:
        _finish(draft)


def _choose_versions(draft: ModelFolder) -> None:
    for name in misnamed_folders(draft.directory):
        draft.warn("", f"the folder {name!r} is ignored; a version is a plain number")
    policy = draft.document.setdefault("version_policy", {"latest": {"num_versions": 1}})
    present = version_folders(draft.directory)
    if not present and draft.is_ensemble:
        # Git does not keep the empty folders that Triton asks for.
        present = policy.get("specific", {}).get("versions") or [1]
    if not present:
        draft.fault("", f"there is no version folder, such as {draft.directory / '1'}")
        draft.lacks_files = True
        return
    with draft.about("version_policy"):
        draft.versions = served_versions(policy, present)


def _fill_ensemble(document: Document, root: Path) -> None:
    if "ensemble_scheduling" not in document:
        raise ValueError("the platform is 'ensemble' but there is no ensemble_scheduling")
    if backend := document["backend"]:
        raise ValueError(f"ensemble_scheduling needs no backend, but it is {backend!r}")
    if (platform := document["platform"]) not in ("", "ensemble"):
        raise ValueError(f"ensemble_scheduling needs the platform 'ensemble', not {platform!r}")
    document["platform"] = "ensemble"
    for step in document["ensemble_scheduling"]["step"]:
        # Left out, it reads as 0, which therefore pins only a model that has such a version.
        if step["model_version"] == 0 and not (root / step["model_name"] / "0").is_dir():
            step["model_version"] = -1


def _fill_model(draft: ModelFolder) -> None:
    document = draft.document
    names_devices = bool(document["instance_group"])
    defaults.fill_instances(document)
    try:
        choose_backend(document, draft.directory / str(draft.versions[-1]))
    except ValueError as error:
        draft.lacks_files = True  # The model's, or those of the package that has its backend.
        if draft.overridden or files.has_configuration(draft.directory):
            raise
        raise ValueError(f"there is neither {files.PBTXT} nor {files.YAML}, so {error}") from None

    is_tritons = document["backend"] in LIBRARIES
    if document["backend"] == "python":
        is_tritons = _read_source(draft)
    elif is_tritons:
        draft.incomplete = document["backend"] == "onnxruntime" and is_partial(document)
        if document.get("model_transaction_policy", {}).get("decoupled"):
            draft.fault(
                "model_transaction_policy", f"backend {document['backend']!r} cannot be decoupled"
            )
    if not (
        is_tritons or names_devices
    ):  # A GPU would give it CuPy arrays that it never asked for.
        document["instance_group"][0]["kind"] = "KIND_CPU"
    assign_gpus(document, draft)
    if draft.incomplete and not draft.model_file.exists() and not draft.lacks_files:
        draft.fault("", f"{draft.model_file} is missing")
        draft.lacks_files = True


def _read_source(draft: ModelFolder) -> bool:
    """Returns whether it is a `TritonPythonModel`."""
    document = draft.document
    if (tree := sources.parse(draft.model_file)) is None:
        # Then only a gap in the configuration suggests that the model fills it.
        draft.incomplete = is_partial(document)
        return False
    if sources.defines_stream(tree):
        document["model_transaction_policy"] = {"decoupled": True}
    draft.incomplete = sources.may_complete_config(tree)
    is_tritons = sources.defines_tritons_class(tree)
    if not (draft.incomplete or document["output"] or is_tritons):
        draft.fault("output", "the configuration declares no output, and model.py adds none")
    return is_tritons


def _finish(draft: ModelFolder) -> None:
    """The checks that need the whole configuration."""
    document, draft.incomplete = draft.document, False
    defaults.fill_scheduling(document)
    _read_labels(draft)
    known = len(draft.faults)
    check_tensors(document, draft)
    unsound = any(str(fault.where).startswith("batchline") for fault in draft.faults)
    if unsound or len(draft.faults) > known:
        return
    with draft.about("sequence_batching.control_input"):
        draft.config = ModelConfig(document, draft.versions)
        check_combination(draft.config, draft)


def _read_labels(draft: ModelFolder) -> None:
    for index, output in enumerate(draft.document["output"]):
        if filename := output["label_filename"]:
            with contextlib.suppress(OSError):
                draft.lacks_files |= not (draft.directory / filename).exists()
            with draft.about(f"output[{index}].label_filename"):
                labels = files.read_labels(draft.directory, filename)
                if not labels:
                    draft.warn(f"output[{index}].label_filename", f"{filename} has no labels")
                derived = draft.document.setdefault("derived", {})
                derived.setdefault("labels", {})[output["name"]] = labels
