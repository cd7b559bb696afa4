"""What follows for a model from its files, and for an ensemble from its steps."""

import ast
import functools
import hashlib
import json
from pathlib import Path

from ..core.config import Document, ModelConfig
from ..core.errors import ConfigError


def defines_stream(model_file: Path) -> bool:
    """Whether a `batchline.Model` in this file has `stream`. The file is read, never run."""
    try:
        tree = ast.parse(model_file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return False  # The instance that loads it will say what is wrong.
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    methods = {
        node.name
        for owner in classes
        if owner.bases
        for node in owner.body
        if isinstance(node, ast.FunctionDef)
    }
    is_tritons = any(owner.name == "TritonPythonModel" for owner in classes)
    return "stream" in methods and "predict" not in methods and not is_tritons


def with_derived(root: Path, models: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
    """For models whose graphs have been checked."""

    @functools.cache
    def complete(name: str) -> ModelConfig:
        config = models[name]
        steps = [complete(step.model) for step in config.steps]
        document = dict(config.document)
        derived: Document = {}
        if config.is_ensemble:
            document["model_transaction_policy"] = {"decoupled": any(s.decoupled for s in steps)}
            if any(step.stateful for step in steps):
                derived["stateful"] = True
            elif (widest := max((s.queueing for s in steps), key=lambda q: q.levels)).levels:
                derived["priority_levels"] = widest.levels
                derived["default_priority_level"] = widest.default_level
        if document.get("response_cache", {}).get("enable"):
            if any(part.decoupled or part.stateful for part in (config, *steps)):
                raise ConfigError(
                    f"{config}: response_cache is not for decoupled or stateful models"
                )
            derived["fingerprint"] = fingerprint(name)
        return ModelConfig(
            document | {"derived": derived} if derived else document, config.versions
        )

    @functools.cache
    def fingerprint(name: str) -> str:
        config = models[name]
        parts = [json.dumps([config.document, config.versions])]
        parts += [fingerprint(step.model) for step in config.steps]
        for path in sorted((root / name).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                with path.open("rb") as file:
                    parts.append(hashlib.file_digest(file, "sha256").hexdigest())
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:32]

    return {name: complete(name) for name in models}
