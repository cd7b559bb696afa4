"""Reads one model's folder, and collects all that is wrong with it."""

import ast
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..core.config import Document, ModelConfig
from ..core.names import NAME_RULE, is_safe_name
from ..core.openai_task import openai_task
from . import defaults, files, schema, sources
from .backends import (
    LIBRARIES,
    SELF_DESCRIBING,
    built_in_name,
    choose_backend,
    file_to_load,
    runs_python,
)
from .findings import Finding, Findings, Place
from .gpus import assign_gpus
from .parameters import check_parameters
from .rules import check_document, check_tensors, is_partial
from .settings import check_combination, check_settings, drop_what_cannot_apply
from .support import check_support
from .versions import misnamed_folders, served_versions, version_folders

_SCHEDULERS = ("dynamic_batching", "sequence_batching")


@dataclass
class ModelFolder(Findings):
    """A model's configuration and versions, as far as its own folder tells, with its findings."""

    directory: Path = field(kw_only=True)
    #: The files that the configuration is read from. There are none if it is overridden.
    texts: dict[Path, str] = field(default_factory=dict)
    #: Empty if the configuration cannot be read.
    document: Document = field(default_factory=dict)
    versions: tuple[int, ...] = (1,)
    #: Set once its tensors and scheduling are known and sound. There may still be other faults.
    config: ModelConfig | None = None
    #: The configuration awaits `complete`, with what the model itself says of it.
    incomplete: bool = False
    #: The configuration needs files or libraries that are absent. Other machines may have them.
    lacks_files: bool = False
    #: The configuration that was given in place of the files', in Triton's JSON form.
    override: str | None = None

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def is_ensemble(self) -> bool:
        return "ensemble_scheduling" in self.document

    @property
    def steps(self) -> list[str]:
        return step_names(self.document)

    @property
    def model_file(self) -> Path:
        """The file of the newest version that is served."""
        return file_to_load(self.document, self.directory / str(self.versions[-1]))

    def __str__(self) -> str:
        return f"{'ensemble' if self.is_ensemble else 'model'} {self.name!r}"

    def place_of(self, finding: Finding) -> Place | None:
        if isinstance(finding.where, Place):
            return finding.where
        return files.locate(self.texts, finding.where) if finding.where else None

    def sets(self, name: str) -> bool:
        """Whether a top-level field is written out. The document cannot tell 0 from absent."""
        if self.override:
            return not {name, schema.json_name(name)}.isdisjoint(json.loads(self.override))
        place = files.locate(self.texts, name)
        return bool(place and place.line)

    def check_what_is_declared(self) -> None:
        """Check the labels and tensors that an incomplete configuration does have."""
        _read_labels(self)
        check_tensors(self.document, self, complete=False)

    def complete(self, said: Document) -> None:
        """Merge in `said`, the configuration that the model reported, and finish the checks.

        Only the fields that Triton's auto-complete may set are taken from it.
        """
        document = self.document
        taken = ["max_batch_size", "input", "output", "model_transaction_policy"]
        if document.keys().isdisjoint(_SCHEDULERS):
            taken += _SCHEDULERS
        try:
            said = schema.with_defaults({name: said[name] for name in taken if name in said})
        except ValueError as error:
            self.fault("", f"the completed configuration is not valid: {error}")
            return
        document |= {name: said[name] for name in taken if name in said}
        _finish(self)


def step_names(document: Document) -> list[str]:
    return [step["model_name"] for step in document.get("ensemble_scheduling", {}).get("step", ())]


def read_model_folder(
    directory: Path, override: str | None = None, others: Mapping[str, Path] | None = None
) -> ModelFolder:
    """`others` has the folders of the models that an ensemble's steps may name."""
    folder = ModelFolder(directory=directory, override=override)
    if not is_safe_name(folder.name):
        folder.fault("", f"the name is not allowed; {NAME_RULE}")
    with folder.about(""):
        if override is None:
            folder.texts = files.read_texts(directory, folder)
            folder.document = files.parse_texts(folder.texts)
        else:
            folder.document = files.parse_override(override)
        _check_and_fill(folder, others or {})
    return folder


def _check_and_fill(folder: ModelFolder, others: Mapping[str, Path]) -> None:
    """Check the parsed configuration, and fill in its name, versions, backend and defaults."""
    document = folder.document
    if document["name"] not in ("", folder.name):
        folder.fault(
            "name", f"the configuration's name is {document['name']!r}, unlike its folder's"
        )
    document["name"] = folder.name
    check_document(document, folder)
    check_settings(document, folder)
    _choose_versions(folder)
    if folder.is_ensemble or document["platform"] == "ensemble":
        with folder.about("platform"):
            _fill_ensemble(document, others)
    else:
        with folder.about("backend" if document["backend"] else "platform"):
            _fill_model(folder)
    check_support(document, folder)
    check_parameters(document, folder)
    if not folder.incomplete:
        _finish(folder)


def _choose_versions(folder: ModelFolder) -> None:
    for name in misnamed_folders(folder.directory):
        folder.warn("", f"the folder {name!r} is ignored; a version is a plain number")
    policy = folder.document.setdefault("version_policy", {"latest": {"num_versions": 1}})
    present = version_folders(folder.directory)
    wanted = policy.get("specific", {}).get("versions", ())
    if not present and folder.is_ensemble:
        # Git does not keep the empty folders that Triton asks for.
        present = wanted or [1]
    if not present:
        folder.fault("", f"there is no version folder, such as {folder.directory / '1'}")
        folder.lacks_files = True
        return
    with folder.about("version_policy"):
        folder.versions = served_versions(policy, present)
        if absent := sorted(set(wanted) - set(present)):
            folder.warn("version_policy", f"version_policy asks for {absent}, which is not there")


def _fill_ensemble(document: Document, others: Mapping[str, Path]) -> None:
    if "ensemble_scheduling" not in document:
        raise ValueError("the platform is 'ensemble' but there is no ensemble_scheduling")
    if backend := document["backend"]:
        raise ValueError(f"ensemble_scheduling needs no backend, but it is {backend!r}")
    if (platform := document["platform"]) not in ("", "ensemble"):
        raise ValueError(f"ensemble_scheduling needs the platform 'ensemble', not {platform!r}")
    document["platform"] = "ensemble"
    for step in document["ensemble_scheduling"]["step"]:
        # A version that is left out reads as 0, so 0 pins only a model that has such a version.
        directory = others.get(step["model_name"])
        if step["model_version"] == 0 and not (directory and (directory / "0").is_dir()):
            step["model_version"] = -1


def _fill_model(folder: ModelFolder) -> None:
    """Choose a model's backend and devices, and set `incomplete`. Raises `ValueError`."""
    document = folder.document
    has_instance_group = bool(document["instance_group"])
    defaults.fill_instances(document)
    try:
        choose_backend(document, folder.directory / str(folder.versions[-1]))
    except ValueError as error:
        folder.lacks_files = True  # The model's file is absent, or its backend's package is.
        if folder.override or folder.texts:
            raise
        cause = f"there is neither {files.PBTXT} nor {files.YAML}"
        if files.has_configuration(folder.directory):
            cause = f"{files.YAML} has too few of Batchline's fields"
        raise ValueError(f"{cause}, so {error}") from None

    may_default_to_gpu = False
    if runs_python(document):
        source = sources.parse(folder.model_file)
        is_triton_python_model = source is not None and sources.has_tritons_class(source)
        _fill_from_source(folder, source, is_triton_python_model=is_triton_python_model)
        may_default_to_gpu = is_triton_python_model
    elif built_in_name(document["backend"]) in LIBRARIES:
        _fill_for_library(folder)
        may_default_to_gpu = True
    if not (may_default_to_gpu or has_instance_group):
        # On a GPU, a `batchline.Model` would get CuPy arrays that it never asked for.
        document["instance_group"][0]["kind"] = "KIND_CPU"
    assign_gpus(document, folder)
    if folder.incomplete and not folder.model_file.exists() and not folder.lacks_files:
        folder.fault("", f"{folder.model_file} is missing")
        folder.lacks_files = True


def _fill_for_library(folder: ModelFolder) -> None:
    """Sets whether the model's file completes its configuration. Such a model cannot stream."""
    document, backend = folder.document, folder.document["backend"]
    folder.incomplete = backend in SELF_DESCRIBING and is_partial(document)
    if folder.incomplete and not document["max_batch_size"] and folder.sets("max_batch_size"):
        # An explicit 0 must survive the completion, which would otherwise take it for unset.
        document["derived"] = {"never_batches": True}
    if document.get("model_transaction_policy", {}).get("decoupled"):
        folder.fault("model_transaction_policy", f"backend {backend!r} cannot be decoupled")


def _fill_from_source(
    folder: ModelFolder, source: ast.Module | None, *, is_triton_python_model: bool
) -> None:
    """Sets whether a Python model streams and completes its configuration, and checks that it can
    have an output.
    """
    document = folder.document
    if source is None:
        # With no readable source, only a gap in the configuration suggests that the model fills it.
        folder.incomplete = is_partial(document)
        return
    if sources.serves_stream(folder.model_file, folder.directory):
        document["model_transaction_policy"] = {"decoupled": True}
    folder.incomplete = sources.may_complete_config(source)
    if not (folder.incomplete or document["output"] or is_triton_python_model):
        folder.fault("output", "the configuration declares no output, and model.py adds none")


def _finish(folder: ModelFolder) -> None:
    """Run the checks that need the whole configuration, and set `folder.config` if it is sound."""
    document = folder.document
    folder.incomplete = False
    defaults.fill_scheduling(document)
    drop_what_cannot_apply(document, folder)
    _read_labels(folder)
    faults_before = len(folder.faults)
    check_tensors(document, folder)
    has_faulty_tensors = len(folder.faults) > faults_before
    has_faulty_settings = any(str(fault.where).startswith("batchline") for fault in folder.faults)
    if has_faulty_settings or has_faulty_tensors:
        return
    with folder.about("sequence_batching.control_input"):  # All that `ModelConfig` can refuse.
        folder.config = ModelConfig(document, folder.versions)
    if folder.config:
        check_combination(folder.config, folder)
        with folder.about("batchline.openai"):
            openai_task(folder.config)


def _read_labels(folder: ModelFolder) -> None:
    for index, output in enumerate(folder.document["output"]):
        if filename := output["label_filename"]:
            with contextlib.suppress(OSError):
                folder.lacks_files |= not (folder.directory / filename).exists()
            with folder.about(f"output[{index}].label_filename"):
                labels = files.read_labels(folder.directory, filename, folder)
                if not labels:
                    folder.warn(f"output[{index}].label_filename", f"{filename} has no labels")
                derived = folder.document.setdefault("derived", {})
                derived.setdefault("labels", {})[output["name"]] = labels
