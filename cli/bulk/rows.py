"""What passes from a reader, through the model, to a writer."""

import importlib.util
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...core.config import TensorSpec
from ...core.tensor import Array

Arrays: TypeAlias = dict[str, Array]

#: A run's input, model and flags. A later run carries on only if it has the same.
Identity: TypeAlias = dict[str, object]

#: A run that a signal stops exits with this plus the signal's number, as shells report it.
SIGNALLED = 128

WAY_OUT = "give --overwrite to start again, or another -o"
INPUT_CHANGED = "the input changed during the run; give --overwrite to start again"

#: The exit status of a run that stopped because Redis, the model or a bucket went away or changed.
_STOPPED_STATUS = 4


class CannotRun(Exception):
    """The file, the flags or the output rule out the whole run."""


class Stopped(Exception):
    """The run cannot go on for now. What is written is good."""

    def __init__(self, reason: object, status: int = _STOPPED_STATUS) -> None:
        super().__init__(reason)
        self.status = status


def need(module: str, extra: str, purpose: str) -> None:
    """Raises `CannotRun` unless an optional dependency is installed."""
    if importlib.util.find_spec(module) is None:
        package = module.replace("_", "-")
        raise CannotRun(f"{purpose} needs the package {package}: pip install 'batchline[{extra}]'")


class Record(NamedTuple):
    """A row as it was read, not yet converted, so that counting and skipping rows is cheap."""

    #: Where a person finds the row, such as "line 7".
    place: str
    #: Whatever its source needs to make the inputs, or a `ValueError` if it could not be read.
    content: Any
    #: The row's name, if it is a file in a folder.
    file: str | None = None


class Source(ABC):
    """A file or folder that is read as rows."""

    #: What was inferred about the file, for the user to check.
    notes: list[str]
    #: The names in the output of the columns that `--keep` asks for. Empty if rows have no columns.
    kept_names: Sequence[str] = ()

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """Every row, from the start of the file at each call."""

    @abstractmethod
    def inputs(self, content: Any) -> Arrays:
        """A record's content as input arrays, with no batch dimension. Raises `ValueError`."""

    def kept(self, content: Any) -> list[Any]:
        """A value or None for each of `kept_names`."""
        return []

    def count(self) -> int:
        return sum(1 for _ in self.records())

    def has_rows_of_first_release(self) -> bool:
        """Whether release 0.1.0 found the same rows, so that a run which it began can carry on."""
        return True

    def records_from(self, first: int) -> Iterator[Record]:
        return itertools.islice(self.records(), first, None)

    def kept_from(self, first: int) -> Iterator[list[Any]]:
        """Kept values are read apart from the inputs, so they never wait in memory or a spool."""
        for _, content, _ in self.records_from(first):
            is_bad = isinstance(content, ValueError)
            yield [None] * len(self.kept_names) if is_bad else self.kept(content)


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


class Journal(Protocol):
    """A file that takes rows in order."""

    #: The rows that are written, including those of earlier runs.
    tally: Tally

    def write(self, row: Row) -> None: ...


class Writer(Journal, Protocol):
    def flush(self) -> None:
        """Saves the rows so far, now or soon, so that a kill does not lose them."""


@dataclass(frozen=True, slots=True)
class Contents:
    """What an output has besides each row's number and error."""

    source: Source
    #: Whether each row is a file, whose name the output gives.
    names_files: bool
    outputs: Mapping[str, TensorSpec]
    decoupled: bool
    #: Tells the user, once, of something in the output that its reader could mistake.
    warn: Callable[[str], None]

    def is_scalar(self, name: str) -> bool:
        """Whether an output is declared as one value a row, which a table holds with no list."""
        return not self.decoupled and all(size == 1 for size in self.outputs[name].dims)


def size_of(arrays: Mapping[str, Array]) -> int:
    return sum(
        array.nbytes + (sum(map(_element_bytes, array.flat)) if array.dtype == object else 0)
        for array in arrays.values()
    )


def _element_bytes(element: bytes | Array) -> int:
    """An element is an array where a stream's responses differ in shape."""
    return len(element) if isinstance(element, bytes) else size_of({"": element})
