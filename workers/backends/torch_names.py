"""Matches configured tensors to a PyTorch model's arguments and results, as Triton does."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ...core.names import suggest

#: The keys and indices that lead to a value in nested tuples, lists and dicts.
Route: TypeAlias = tuple[str | int, ...]


def match_names(
    kind: str,
    declared: Sequence[str],
    internal: Sequence[str],
    slots: Sequence[Collection[str]],
    *,
    in_order: bool = True,
) -> dict[str, int]:
    """Map each configured tensor to a position among the model's arguments or results.

    `slots` has, for each position, the names by which the model knows it. The `declared` tensors
    are matched by those names if all of them can be, else by suffixes such as `__0` if all have
    one, and else by their order, if `in_order` allows. The `internal` ones, such as a sequence's
    controls and states, are matched one at a time by the same three rules. Raises `ValueError`.
    """
    named = {name: position for position, names in enumerate(slots) for name in names}
    if all(name in named for name in declared):
        positions = {name: _outermost(kind, name, slots) for name in declared}
    elif all(_suffix(name).isdecimal() for name in declared):
        positions = {name: int(_suffix(name)) for name in declared}
    elif in_order:
        positions = {name: position for position, name in enumerate(declared)}
    else:
        name = next(name for name in declared if name not in named)
        raise ValueError(f"the model has no {kind} {name!r}; {suggest(name, named)}")
    for name in internal:
        fallback = int(_suffix(name)) if _suffix(name).isdecimal() else len(positions)
        positions[name] = named.get(name, fallback)

    taken: dict[int, str] = {}
    for name, position in positions.items():
        if position >= len(slots):
            raise ValueError(
                f"{kind} {name!r} would be at position {position}, counting from 0, "
                f"but the model has {len(slots)}"
            )
        if (other := taken.setdefault(position, name)) != name:
            raise ValueError(f"{kind}s {other!r} and {name!r} are both at position {position}")
    return positions


def _outermost(kind: str, name: str, slots: Sequence[Collection[str]]) -> int:
    """The position of the least nested value with this name. Raises `ValueError` at a tie."""
    # A slot's longest name is its full one, such as `RESULT[a][b]`, with a "[" for each level.
    spelled = {at: max(names, key=len) for at, names in enumerate(slots) if name in names}
    least = min(path.count("[") for path in spelled.values())
    first, *others = [at for at, path in spelled.items() if path.count("[") == least]
    if others:
        choices = f"{spelled[first]!r} or {spelled[others[0]]!r}"
        raise ValueError(f"the model has several {kind}s {name!r}; name one, as {choices}")
    return first


def leaves(value: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Each value in nested tuples, lists and dicts, with its route. A list of strings is one."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, (*route, key))
    elif isinstance(value, tuple | list) and not is_texts(value):
        for index, item in enumerate(value):
            yield from leaves(item, (*route, index))
    else:
        yield route, value


def is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def names_at(root: str, route: Route) -> list[str]:
    """A value's names: Triton's, such as `RESULT[boxes][0]`, and its key if it is in a dict."""
    spelled = root + "".join(f"[{part}]" for part in route)
    return [spelled, *(part for part in route[-1:] if isinstance(part, str))]


def _suffix(name: str) -> str:
    return name.partition("__")[2]
