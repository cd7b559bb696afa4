"""What follows for a model from its files, and for an ensemble from its steps."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ..core.config import Document, ModelConfig


def with_derived(
    directories: Mapping[str, Path], models: dict[str, ModelConfig]
) -> dict[str, ModelConfig]:
    """The models, with what follows from their steps and files added to their configurations.

    An ensemble takes its steps' decoupling, statefulness, labels and priority levels. A model with
    a response cache gets a fingerprint. The ensembles must have been checked, since this recurses.
    """

    @functools.cache
    def complete(name: str) -> ModelConfig:
        config = models[name]
        steps = [complete(step.model) for step in config.steps]
        document = dict(config.document)
        derived: Document = dict(document.get("derived", {}))
        if config.is_ensemble:
            document["model_transaction_policy"] = {"decoupled": any(s.decoupled for s in steps)}
            if labels := _labels_of_steps(config, steps) | config.labels:
                derived["labels"] = labels
            if any(step.stateful for step in steps):
                derived["stateful"] = True
            elif (widest := max((s.queueing for s in steps), key=lambda q: q.levels)).levels:
                derived["priority_levels"] = widest.levels
                derived["default_priority_level"] = widest.default_level
        if document.get("response_cache", {}).get("enable"):
            derived["fingerprint"] = fingerprint(name)
        return ModelConfig(
            document | {"derived": derived} if derived else document, config.versions
        )

    @functools.cache
    def fingerprint(name: str) -> str:
        config = models[name]
        parts = [json.dumps([config.document, config.versions])]
        parts += [fingerprint(step.model) for step in config.steps]
        parts += describe_files(directories[name], functools.partial(_digest, directories[name]))
        return hashlib.sha256("".join(parts).encode()).hexdigest()[:32]

    return {name: complete(name) for name in models}


def _digest(directory: Path, path: Path) -> str:
    """A file's relative path and content hash, which do not depend on where `directory` is."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return json.dumps([str(path.relative_to(directory)), content])


def stamp_files(directory: Path, *, trusts_dates: bool) -> int:
    """A number that changes when a file in the folder does, or a link to one is repointed.

    Without `trusts_dates` it covers ctime as well as mtime. It then notices an edit whose mtime
    was set back, but also any `chmod`.
    """

    def describe(file: Path) -> str:
        status = file.stat()
        # A new hard link changes ctime too, and a bucket's snapshots share files by hard links.
        ctime_ns = 0 if trusts_dates or status.st_nlink > 1 else status.st_ctime_ns
        times_ns = status.st_mtime_ns, ctime_ns
        return str((file, file.resolve(), status.st_ino, times_ns, status.st_size))

    return hash(tuple(describe_files(directory.resolve(), describe)))


def describe_files(directory: Path, describe: Callable[[Path], str]) -> Iterator[str]:
    """Describes each file below a folder, in order of name, through any links.

    A folder that is met again gives the number of its first visit. So loops end, and a link that
    is moved between two folders that are both here still changes the result.
    """
    # The folders above count as visited, so that a link to one of them is not followed.
    visits = dict.fromkeys([*directory.parents, *directory.resolve().parents], 0)
    numbers = itertools.count(1)
    waiting = [directory]
    while waiting:
        path = waiting.pop()
        # What cannot be read here, such as lost+found, the model cannot read either.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            if path.is_file():
                yield describe(path)
            elif path.is_dir() and path.name != "__pycache__":
                if (real := path.resolve()) in visits:
                    yield f"<{visits[real]}>"
                else:
                    visits[real] = next(numbers)
                    waiting += sorted(path.iterdir(), reverse=True)


def _labels_of_steps(ensemble: ModelConfig, models: list[ModelConfig]) -> dict[str, list[str]]:
    return {
        tensor: model.labels[output]
        for step, model in zip(ensemble.steps, models, strict=True)
        for output, tensor in step.output_map.items()
        if output in model.labels and tensor in ensemble.outputs
    }
