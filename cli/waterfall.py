"""Draws a request's spans as lines of text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..core.tracing import Span

_WIDTH = 32
_MARKS = {"queue": "·", "input": "<", "compute": "█", "output": ">"}
#: A stream can run a step thousands of times.
_MOST_SHOWN = 40


def draw(spans: Sequence[Span]) -> Iterator[str]:
    """Ensembles come first, and then the models in the order in which they were reached."""
    start_s = min(span.queued_s for span in spans)
    total_s = max(max(span.ended_s for span in spans) - start_s, 1e-6)
    steps = [span for span in spans if span.batch]
    names = [f"{n} {span.model}" for n, span in enumerate(steps, start=1)]
    rows = [(s.model, s) for s in spans if not s.batch] + list(zip(names, steps, strict=True))
    margin = max(len(name) for name, _ in rows[:_MOST_SHOWN])

    headings = "".join(f"{f'{mark} {name}':>11}" for name, mark in _MARKS.items())
    yield f"{'':{margin}}  0{f'{total_s * 1000:,.2f} ms':>{_WIDTH + 1}}{headings}"
    for name, span in rows[:_MOST_SHOWN]:
        times_s = (span.started_s - span.queued_s, *span.phases_s)
        figures = "".join(f"{seconds * 1000:>8,.2f} ms" for seconds in times_s)
        yield f"{name:{margin}}  |{_bar(span, start_s, total_s)}|{figures}"
        yield from (f"{'':{margin}}    {line}" for line in _details(span))
    if len(rows) > _MOST_SHOWN:
        yield f"and {len(rows) - _MOST_SHOWN} more, which --json lists"


def _bar(span: Span, start_s: float, total_s: float) -> str:
    """One span's phases as `_WIDTH` characters, on a time line of `total_s` from `start_s`."""
    parts = [(_MARKS["queue"], span.started_s - span.queued_s)]
    parts += list(zip(list(_MARKS.values())[1:], span.phases_s, strict=False))
    if not span.phases_s:
        parts.append(("─", span.ended_s - span.started_s))
    at_s = span.queued_s - start_s
    bar = " " * min(round(at_s / total_s * _WIDTH), _WIDTH - 1)
    for mark, seconds in parts:
        at_s += seconds
        min_marks = 0
        if mark == _MARKS["compute"]:  # However short it was, show where the model ran.
            bar = bar[: _WIDTH - 1]
            min_marks = 1
        bar += mark * max(min_marks, round(at_s / total_s * _WIDTH) - len(bar))
    return bar[:_WIDTH].ljust(_WIDTH)


def _details(span: Span) -> Iterator[str]:
    where = f"{span.process} on {span.host}"
    if not span.batch:
        yield where
    else:
        number, requests, rows = span.batch
        yield f"{where}, batch {number} (requests: {requests}, rows: {rows})"
        count = "" if span.responses is None else f" (responses: {span.responses})"
        yield f"{_shapes(span.inputs)} -> {_shapes(span.outputs)}{count}"
    if span.error:
        yield f"failed: {span.error!r}"


def _shapes(tensors: Mapping[str, Any] | None) -> str:
    found = (
        f"{name} {datatype}{list(shape)}" for name, (datatype, shape) in (tensors or {}).items()
    )
    return ", ".join(found) or "nothing"
