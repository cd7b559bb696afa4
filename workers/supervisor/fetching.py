"""Fetches a worker's repositories from their buckets, and reads the models that it starts with."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from ...core.errors import ConfigError
from ...repository.loading import Repository, index, stamp_models
from ...repository.mirror import still_changing
from .autoconfig import open_repository
from .settings import WorkerSettings

log = logging.getLogger(__name__)

#: How long to keep trying a bucket that is being written to.
_SETTLE_TIMEOUT_S = 60.0
_RETRY_PAUSE_S = 1.0


def open_initial(settings: WorkerSettings, give_up: Callable[[], bool]) -> Repository:
    """The models that a worker loads when it starts. Raises `ConfigError`."""
    names = None if settings.initial is None or "*" in settings.initial else settings.initial
    faults = fetch_settled(settings, names, give_up=give_up)
    if faults and settings.exit_on_error:
        raise ConfigError("\n".join(faults.values()))
    try:
        repository = _read_initial(settings, names, give_up)
    except ConfigError as error:
        raise ConfigError(settings.mirror.with_urls(str(error))) from None
    return with_faults_reworded(repository, settings, faults)


def fetch_settled(
    settings: WorkerSettings,
    names: Sequence[str] | None,
    *,
    overrides: Mapping[str, str] | None = None,
    in_use: Collection[Path] = (),
    give_up: Callable[[], bool],
) -> dict[str, str]:
    """As `RepositoryMirror.fetch`, but waits a while for a bucket that is being written to."""
    due_s = None
    while True:
        faults = settings.mirror.fetch(
            names, settings.names or None, overrides=overrides, in_use=in_use, give_up=give_up
        )
        changing = [fault for name, fault in faults.items() if fault == still_changing(name)]
        if due_s is None:  # The timeout starts after the first download, which may be long.
            due_s = time.monotonic() + _SETTLE_TIMEOUT_S
        if not changing or give_up() or time.monotonic() >= due_s:
            return faults
        log.info("%s; trying again", changing[0])
        time.sleep(_RETRY_PAUSE_S)


def with_faults_reworded(
    repository: Repository, settings: WorkerSettings, faults: Mapping[str, str]
) -> Repository:
    """The repository, with its faults in terms of the buckets that its models came from.

    A model that was never fetched reads as an empty folder, so its entry in `faults`, which says
    why the fetch failed, replaces what reading it found.
    """
    reworded = {
        name: faults.get(name) or settings.mirror.with_urls(fault)
        for name, fault in repository.faults.items()
    }
    return dataclasses.replace(repository, faults=reworded)


def _read_initial(
    settings: WorkerSettings, names: Sequence[str] | None, give_up: Callable[[], bool]
) -> Repository:
    """Read the models that `--load-model` names, or all of them if `names` is None."""
    roots = settings.roots
    tolerant = not settings.exit_on_error
    read = functools.partial(open_repository, roots, tolerant=tolerant, give_up=give_up)
    if names is not None:
        absent = set(names).difference(index(roots)) if tolerant else set()
        repository = read([name for name in names if name not in absent])
        repository.faults.update({name: f"there is no model {name!r} to load" for name in absent})
        return repository
    stamps = stamp_models(roots) if settings.poll_s else {}
    # A polled repository may start empty. Reading `None` would refuse that, unlike an empty list.
    repository = read(list(stamps) if settings.poll_s else None, needed=settings.names or None)
    if not tolerant:
        repository.check_files(repository.select(settings.names or repository.models))
    return dataclasses.replace(repository, stamps=stamps)
