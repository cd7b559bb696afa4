"""`batchline check`."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..repository.loading import describe_roots, read_model_folders
from ..repository.mirror import RepositoryMirror
from ..repository.report import Remark, Report, Status, check_repository
from ..repository.settings import sound_settings
from .mermaid import flowchart

_COLOURS = {Status.READY: "green", Status.WARNINGS: "yellow", Status.UNSUPPORTED: "red"}


def run_check(places: Sequence[Path | str], *, as_json: bool) -> bool:
    """Returns whether every model can be served."""
    with _mirror_without_weights(places) as mirror:
        reports = check_repository(mirror.roots)
    if as_json:
        lines = [json.dumps({"models": [_as_json(report) for report in reports]}, indent=2)]
    else:
        lines = list(_as_lines(reports))
    for line in map(mirror.with_urls, lines):
        click.echo(line.encode(errors="backslashreplace").decode())  # A name may not be UTF-8.
    return not any(report.faults for report in reports)


def run_graph(places: Sequence[Path | str]) -> None:
    """An ensemble is drawn whatever its faults, so long as its configuration can be read."""
    with _mirror_without_weights(places) as mirror:
        folders = [f for f in read_model_folders(mirror.roots).values() if f.is_ensemble]
    for folder in folders:
        folder.document["batchline"] = sound_settings(folder.document)
    try:
        ensembles = [ModelConfig(folder.document, folder.versions) for folder in folders]
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if not ensembles:
        raise ConfigError(
            f"{mirror.with_urls(describe_roots(mirror.roots))} has no ensemble that can be read; "
            "leave out --graph to see"
        )
    click.echo("\n".join(flowchart(ensembles)))


@contextlib.contextmanager
def _mirror_without_weights(places: Sequence[Path | str]) -> Iterator[RepositoryMirror]:
    """A bucket's weights get placeholders, since a check asks only whether they are there."""
    with contextlib.ExitStack() as stack:
        # A check of folders alone writes nothing, and so needs no temporary folder.
        is_local = all(isinstance(place, Path) for place in places)
        cache = Path("" if is_local else stack.enter_context(tempfile.TemporaryDirectory()))
        mirror = stack.enter_context(contextlib.closing(RepositoryMirror(places, cache)))
        if faults := mirror.fetch(names=None, to_run=()):
            raise ConfigError("\n".join(faults.values()))
        mirror.add_placeholders()
        try:
            yield mirror
        except ConfigError as error:
            raise ConfigError(mirror.with_urls(str(error))) from None


def _as_lines(reports: list[Report]) -> Iterator[str]:
    for report in reports:
        backend = f" ({report.backend})" if report.backend else ""
        yield f"{report.name}{backend}: {click.style(report.status, fg=_COLOURS[report.status])}"
        for kind, remarks in _by_kind(report).items():
            for message, place in remarks:
                yield f"  {f'{place}: ' if place else ''}{kind}: {message}"
    counts = Counter(report.status for report in reports)
    yield ""
    yield ", ".join(f"{counts[status]} {status}" for status in Status)


def _as_json(report: Report) -> dict[str, Any]:
    summary = {"name": report.name, "backend": report.backend, "status": report.status}
    return summary | {
        f"{kind}s": [
            {
                "message": message,
                "file": place and str(place.file),
                "line": place and place.line,
                "column": place and place.column,
            }
            for message, place in remarks
        ]
        for kind, remarks in _by_kind(report).items()
    }


def _by_kind(report: Report) -> dict[str, list[Remark]]:
    return {"fault": report.faults, "warning": report.warnings, "note": report.notes}
