"""Prometheus's text format. prometheus-client would add `_total` to Triton's counters' names."""

from collections.abc import Iterable

from ..broker.telemetry.model_metrics import Family

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(families: Iterable[Family]) -> str:
    lines: list[str] = []
    for family in families:
        lines += (
            f"# HELP {family.name} {_escaped(family.description)}",
            f"# TYPE {family.name} {family.kind}",
        )
        for name, labels, value in family.samples:
            pairs = ",".join(f"{key}={_quoted(text)}" for key, text in sorted(labels.items()))
            number = str(int(value)) if float(value).is_integer() else repr(value)
            lines.append(f"{name}{{{pairs}}} {number}" if pairs else f"{name} {number}")
    return "\n".join([*lines, ""])


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _quoted(text: str) -> str:
    return '"' + _escaped(text).replace('"', r"\"") + '"'
