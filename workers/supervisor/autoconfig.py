"""Reads a repository, and asks the models that complete their own configurations.

That runs a model's code or loads its graph, so each is asked in a process of its own.
"""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core.config import Document, ModelConfig
from ...core.errors import ConfigError
from ...processes.children import describe_exit, end_group, spawn_module
from ...repository.loading import Repository, load_repository
from ...repository.model_folder import ModelFolder
from ...transport.sockets import wait_readable
from ..spec import ControlChannel, InstanceSpec

#: Each may hold a whole model in memory.
_MOST_AT_ONCE = max(2, min(os.cpu_count() or 1, 8))
_POLL_S = 0.1


def open_repository(
    root: Path,
    names: Sequence[str] | None = None,
    overrides: Mapping[str, str] | None = None,
    *,
    needed: Sequence[str] | None = None,
    give_up: Callable[[], bool] = lambda: False,
) -> Repository:
    """The named models with their steps, or else all models. Raises `ConfigError`.

    `overrides` has configurations in Triton's JSON form, which replace those models' files.
    With `needed`, any other model that cannot be completed on this machine is left out with a
    warning, as are the ensembles above it. Once `give_up` is true, models that have not answered
    yet count as faulty. Any thread may call this.
    """

    def complete(drafts: list[ModelFolder]) -> None:
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            list(pool.map(functools.partial(_complete, give_up=give_up), drafts))

    return load_repository(root, names, overrides, needed=needed, complete=complete)


def _complete(draft: ModelFolder, give_up: Callable[[], bool]) -> None:
    try:
        config = ModelConfig(draft.document, draft.versions)
    except ValueError as error:
        draft.fault("sequence_batching.control_input", str(error))
        return
    spec = InstanceSpec(config, draft.versions[-1], draft.directory, draft.name, "KIND_CPU")
    try:
        draft.complete(_ask(spec, give_up))
    except (ConfigError, OSError) as error:
        draft.fault("", f"its configuration could not be completed: {error}")
        draft.lacks_files = True  # Most likely the libraries that it imports.


def _ask(spec: InstanceSpec, give_up: Callable[[], bool]) -> Document:
    """The child dies with the thread that starts it, so that thread also waits for it."""
    ours, theirs = socket.socketpair()
    with contextlib.closing(ControlChannel(ours.detach())) as control:
        with theirs:
            child = spawn_module(
                "batchline.workers.instance.probe",
                str(theirs.fileno()),
                spec.config.name,  # Only to tell the processes apart in `ps`.
                env={"PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                own_group=True,
            )
        try:
            control.send("start", spec.to_fields())
            while not give_up():
                status = child.poll()
                match control.receive():
                    case ("completed", text):
                        document: Document = json.loads(text)
                        return document
                    case ("failed", report):
                        raise ConfigError(report)
                if status is not None:
                    raise ConfigError(f"its process {describe_exit(status)}")
                wait_readable([] if control.ended else [control.fileno()], _POLL_S)
            raise ConfigError("it was stopped")
        finally:
            end_group(child)
