"""Draws ensembles as a Mermaid flowchart."""

from collections.abc import Iterator, Sequence

from ..core.config import ModelConfig


def flowchart(ensembles: Sequence[ModelConfig]) -> Iterator[str]:
    """Each ensemble is a box. An arrow is a tensor, and a dotted one is a condition."""
    yield "flowchart LR"
    nested = {ensemble.name for ensemble in ensembles}
    for number, ensemble in enumerate(ensembles):
        yield f"  subgraph e{number}[{_text(ensemble.name)}]"
        yield from (f"    {line}" for line in _graph(f"e{number}", ensemble, nested))
        yield "  end"


def _graph(prefix: str, ensemble: ModelConfig, nested: set[str]) -> Iterator[str]:
    writers = {name: f"{prefix}_in{at}" for at, name in enumerate(ensemble.inputs)}
    for name, node in writers.items():
        yield f"{node}([{_text(name)}])"
    for step in ensemble.steps:
        node = f"{prefix}_step{step.number}"
        label = _text(step.model if step.version is None else f"{step.model} v{step.version}")
        yield f"{node}[[{label}]]" if step.model in nested else f"{node}[{label}]"
        writers |= dict.fromkeys(step.output_map.values(), node)

    for step in ensemble.steps:
        for tensor in (name for name in dict.fromkeys(step.tensors_read) if name in writers):
            arrow = "-->" if tensor in step.input_map.values() else "-.->"
            label = "" if tensor in ensemble.inputs else f"|{_text(tensor)}|"
            yield f"{writers[tensor]} {arrow}{label} {prefix}_step{step.number}"
    for at, name in enumerate(ensemble.outputs):
        source = f"{writers[name]} --> " if name in writers else ""
        yield f"{source}{prefix}_out{at}([{_text(name)}])"


def _text(name: str) -> str:
    plain = "".join(c if c.isalnum() or c in " _.-/:" else f"#{ord(c)};" for c in name)
    return f'"{plain}"'
