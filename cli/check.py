"""`batchline check`."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from ..core.config import ModelConfig
from ..core.errors import ConfigError
from ..repository.loading import Roots, describe_roots, read_model_folders
from ..repository.report import Remark, Report, Status, check_repository
from .mermaid import flowchart

_COLOURS = {Status.READY: "green", Status.WARNINGS: "yellow", Status.UNSUPPORTED: "red"}


def run_check(roots: Roots, *, as_json: bool) -> bool:
    """Returns whether every model can be served."""
    reports = check_repository(roots)
    if as_json:
        click.echo(json.dumps({"models": [_as_json(report) for report in reports]}, indent=2))
    else:
        for line in _as_lines(reports):
            click.echo(line.encode(errors="backslashreplace").decode())  # A name may not be UTF-8.
    return not any(report.faults for report in reports)


def run_graph(roots: Roots) -> None:
    """An ensemble is drawn whatever its faults, so long as its configuration can be read."""
    folders = [folder for folder in read_model_folders(roots).values() if folder.is_ensemble]
    try:
        ensembles = [ModelConfig(folder.document, folder.versions) for folder in folders]
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if not ensembles:
        raise ConfigError(
            f"{describe_roots(roots)} has no ensemble that can be read; leave out --graph to see"
        )
    click.echo("\n".join(flowchart(ensembles)))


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
