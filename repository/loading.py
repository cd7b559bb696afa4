"""Reads a whole model repository, and reports every model's first fault at once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..core.config import Document, ModelConfig
from ..core.errors import ConfigError
from ..core.graph import check_ensemble, needed_steps
from ..core.names import NAME_RULE, is_safe_name, suggest
from .derived import defines_stream, with_derived
from .files import PBTXT, YAML, read_document
from .rules import check_document
from .settings import check_combination, check_settings
from .support import check_support

_MODEL_FILES = {"python": "model.py", "onnxruntime": "model.onnx"}
_PLATFORMS = {"onnxruntime_onnx": "onnxruntime"}
_VERSION = re.compile(r"0|[1-9][0-9]*")
_NEARLY_A_VERSION = re.compile(r"[vV]?[0-9.]+")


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
                raise ConfigError(
                    f"{self.root} has no model {name!r}; {suggest(name, self.models)}"
                )
            if config.is_ensemble:
                selected |= {c.name: c for c in self.select(step.model for step in config.steps)}
            else:
                selected[name] = config
        return list(selected.values())

    def check_files(self, configs: Iterable[ModelConfig]) -> None:
        """Apart from loading, because a machine needs the files only of the models that it runs."""
        paths = (
            (
                config,
                self.root / config.name / str(version) / config.document["default_model_filename"],
            )
            for config in configs
            for version in config.versions
        )
        if faults := [
            f"{config}: {path} is missing" for config, path in paths if not path.exists()
        ]:
            raise ConfigError("\n".join(faults))


def load_repository(root: Path) -> Repository:
    root = root.resolve()
    models: dict[str, ModelConfig] = {}
    warnings: list[str] = []
    faults: list[str] = []
    broken = set()
    for directory in _model_directories(root):
        try:
            models[directory.name] = _load_model(directory, warnings)
        except (ConfigError, ValueError, OSError) as error:
            faults.append(f"model {directory.name!r}: {error}")
            broken.add(directory.name)

    for ensemble in models.values():
        if ensemble.is_ensemble and broken.isdisjoint(step.model for step in ensemble.steps):
            try:
                check_ensemble(ensemble, models)
            except ConfigError as error:
                faults.append(str(error))
                continue
            warnings += [
                f"{ensemble}: the response_cache of {step} serves only its direct requests"
                for step in ensemble.steps
                if models[step.model].is_ensemble
                and models[step.model].document.get("response_cache", {}).get("enable")
            ]
            needed = needed_steps(ensemble, ensemble.outputs)
            warnings += [
                f"{ensemble}: {step} leads to no output, so it never runs"
                for step in ensemble.steps
                if step not in needed
            ]
    if faults:
        raise ConfigError("\n".join(faults))
    return Repository(root, with_derived(root, models), warnings)


def _model_directories(root: Path) -> list[Path]:
    if not root.is_dir():
        raise ConfigError(f"the model repository {root} is not a folder")
    if (root / PBTXT).exists() or (root / YAML).exists():
        raise ConfigError(f"{root} is one model; give the folder that contains it")
    directories = sorted(
        path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))
    )
    if not directories:
        raise ConfigError(f"{root} has no models; `batchline init` writes some to start from")
    return directories


def _load_model(directory: Path, warnings: list[str]) -> ModelConfig:
    name = directory.name
    if not is_safe_name(name):
        raise ValueError(f"the name is not allowed; {NAME_RULE}")
    document = read_document(directory)
    if document["name"] not in ("", name):
        raise ValueError(f"the configuration's name is {document['name']!r}, unlike its folder's")
    document["name"] = name
    check_document(document)
    check_settings(document)
    warnings += [f"model {name!r}: {warning}" for warning in check_support(document)]

    present = sorted(
        int(path.name)
        for path in directory.iterdir()
        if path.is_dir() and _VERSION.fullmatch(path.name)
    )
    warnings += [
        f"model {name!r}: the folder {path.name!r} is ignored; a version is a plain number"
        for path in directory.iterdir()
        if path.is_dir()
        and _NEARLY_A_VERSION.fullmatch(path.name)
        and not _VERSION.fullmatch(path.name)
    ]
    if "ensemble_scheduling" in document or document["platform"] == "ensemble":
        _complete_ensemble(document, directory.parent)
        present = present or [1]  # Git does not keep the empty folder that Triton asks for.
    elif not present:
        raise ValueError(f"there is no version folder, such as {directory / '1'}")
    else:
        _complete_model(document, directory / str(present[-1]))
    policy = document.setdefault("version_policy", {"latest": {"num_versions": 1}})
    versions = _served_versions(policy, present)
    model_file = directory / str(versions[-1]) / document["default_model_filename"]
    if document["backend"] == "python" and defines_stream(model_file):
        document["model_transaction_policy"] = {"decoupled": True}
    config = ModelConfig(document, versions)
    check_combination(config)
    return config


def _complete_ensemble(document: Document, root: Path) -> None:
    if "ensemble_scheduling" not in document:
        raise ValueError("the platform is 'ensemble' but there is no ensemble_scheduling")
    if document["backend"] or document["platform"] not in ("", "ensemble"):
        raise ValueError("ensemble_scheduling needs the platform 'ensemble' and no backend")
    document["platform"] = "ensemble"
    for step in document["ensemble_scheduling"]["step"]:
        # Left out, it reads as 0, which therefore pins only a model that has such a version.
        if step["model_version"] == 0 and not (root / step["model_name"] / "0").is_dir():
            step["model_version"] = -1


def _complete_model(document: Document, newest: Path) -> None:
    """Fill in what Triton would: the backend, the model's file and one instance."""
    backend = document["backend"] or _PLATFORMS.get(document["platform"], document["platform"])
    if not backend:
        named = Path(document["default_model_filename"])
        backend = next(
            (
                backend
                for backend, file in _MODEL_FILES.items()
                if named.suffix == Path(file).suffix or (newest / file).exists()
            ),
            "",
        )
    if not backend:
        files = " or ".join(_MODEL_FILES.values())
        raise ValueError(f"the configuration names no backend, and {newest} has no {files}")
    if backend not in _MODEL_FILES:
        raise ValueError(f"backend {backend!r} is not supported; {suggest(backend, _MODEL_FILES)}")
    document["backend"] = backend
    document["default_model_filename"] = document["default_model_filename"] or _MODEL_FILES[backend]

    groups = document["instance_group"] or [{"name": "", "kind": "KIND_AUTO", "count": 1}]
    for index, group in enumerate(groups):
        group["name"] = group["name"] or f"{document['name']}_{index}"
        group["count"] = group["count"] or 1
        if group["kind"] == "KIND_AUTO":
            group["kind"] = "KIND_CPU"
    document["instance_group"] = groups


def _served_versions(policy: Document, present: list[int]) -> tuple[int, ...]:
    if "all" in policy:
        return tuple(present)
    if "specific" in policy:
        wanted = sorted(set(policy["specific"]["versions"]))
        if not wanted or not set(wanted) <= set(present):
            raise ValueError(f"version_policy asks for {wanted}, but the folders are {present}")
        return tuple(wanted)
    count = policy.get("latest", {}).get("num_versions") or 1
    return tuple(present[-count:])
