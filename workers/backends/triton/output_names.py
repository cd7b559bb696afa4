"""What `requested_output_names` returns."""

from collections.abc import Iterable, Set
from typing import Any


class OutputNames(list[str], Set[str]):
    """A list that can also be read as a set. Triton gives a set, and release 0.1.0 gave a list."""

    __slots__ = ()
    __lt__, __le__ = Set.__lt__, Set.__le__  # type: ignore[assignment]
    __gt__, __ge__ = Set.__gt__, Set.__ge__  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return (set(self) if isinstance(other, set | frozenset) else list(self)) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getattr__(self, name: str) -> Any:
        """A set's other methods, such as `intersection`, apart from those that would change it."""
        return getattr(frozenset(self), name)

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> set[Any]:
        return set(names)
