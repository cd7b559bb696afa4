"""What is wrong with a model, and what is only worth a warning."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Place(NamedTuple):
    file: Path
    #: Both count from 1.
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part is not None)


class Finding(NamedTuple):
    message: str
    #: A field of the configuration, such as `input[0].dims`, or a place if that is known already.
    where: str | Place = ""


class FileFault(ValueError):
    """A fault that knows its place."""

    def __init__(self, message: str, place: Place) -> None:
        super().__init__(message)
        self.place = place


@dataclass
class Findings:
    """What checking one model has found. Only a fault keeps it from being served."""

    faults: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    #: Shown only by `batchline check`.
    notes: list[Finding] = field(default_factory=list)

    def fault(self, where: str | Place, message: str) -> None:
        self.faults.append(Finding(message, where))

    def warn(self, where: str | Place, message: str) -> None:
        self.warnings.append(Finding(message, where))

    def note(self, where: str | Place, message: str) -> None:
        self.notes.append(Finding(message, where))

    @contextlib.contextmanager
    def about(self, where: str | Place) -> Iterator[None]:
        """A `ValueError` in the block becomes a fault, and checking goes on after it."""
        try:
            yield
        except FileFault as error:
            self.fault(error.place, str(error))
        except (ValueError, OSError) as error:
            self.fault(where, str(error))
