"""What passes from a reader, through the model, to a writer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...core.tensor import Array

Arrays: TypeAlias = dict[str, Array]

#: A run's input, model and flags. A later run carries on only if it has the same.
Identity: TypeAlias = dict[str, object]


class CannotRun(Exception):
    """The file, the flags or the output rule out the whole run."""


class Record(NamedTuple):
    """A row as it was read. Counting and skipping rows cost no more than this."""

    #: Where a person finds the row, such as "line 7".
    place: str
    #: Whatever its source needs to make the inputs, or a `ValueError` if it could not be read.
    content: Any
    #: The row's name, if it is a file in a folder.
    file: str | None = None


class Source(Protocol):
    """A file or folder that is read as rows."""

    #: What was inferred about the file, for the user to check.
    notes: list[str]

    def records(self) -> Iterator[Record]:
        """From the start, each time."""

    def inputs(self, content: Any) -> Arrays:
        """With no batch dimension. Raises `ValueError`."""


@dataclass(slots=True)
class Row:
    """One row on its way, which ends with outputs or with an error."""

    number: int
    place: str
    file: str | None
    inputs: Arrays = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)
    error: str | None = None

    def fail(self, problem: object) -> None:
        # A file's name or a model's message may hold what UTF-8 cannot encode.
        self.error = f"{self.place}: {problem}".encode(errors="backslashreplace").decode()


@dataclass(slots=True)
class Tally:
    rows: int = 0
    failed: int = 0

    def count(self, failed: bool) -> None:
        self.rows += 1
        self.failed += failed


class Writer(Protocol):
    """An output file, which takes rows in order."""

    #: The rows that are written, including those of earlier runs.
    tally: Tally

    def write(self, row: Row) -> None: ...
    def flush(self) -> None: ...
    def finish(self) -> None: ...
    def close(self) -> None: ...


def size_of(arrays: Mapping[str, Array]) -> int:
    return sum(
        array.nbytes + (sum(map(_element_bytes, array.flat)) if array.dtype == object else 0)
        for array in arrays.values()
    )


def _element_bytes(element: bytes | Array) -> int:
    """An element is an array where a stream's responses differ in shape."""
    return len(element) if isinstance(element, bytes) else size_of({"": element})
