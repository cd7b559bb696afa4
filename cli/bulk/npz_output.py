"""Makes a .npz from a spool, an array at a time."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ...core.config import TensorSpec
from ...core.datatypes import BF16, BYTES, numpy_dtype
from ...core.shapes import ANY, Shape
from ...core.tensor import Array
from .kept import KeptColumn, survey_kept
from .rows import Contents, Source, Tally
from .spool import Spool

_CHUNK_BYTES = 2**20


@dataclass(slots=True)
class _Survey:
    """What one output's rows have in common."""

    shape: Shape
    dtypes: set[np.dtype[Any]] = field(default_factory=set)
    ragged: bool = False
    rank: int = 0
    rows: int = 0
    elements: int = 0
    #: Whether any string ends in a zero byte. numpy drops those, so the lengths are stored too.
    ends_in_zero: bool = False

    def add(self, array: Array) -> None:
        self.ragged |= array.shape != self.shape
        self.rank = max(self.rank, array.ndim)
        self.rows += 1
        self.elements += array.size
        if array.dtype == object:
            self.ends_in_zero |= any(element.endswith(b"\0") for element in array.flat)
            self.dtypes.add(np.dtype(f"S{max([1, *map(len, array.flat)])}"))
        else:
            self.dtypes.add(array.dtype)


def tally_in_comment(path: Path, run: str) -> Tally | None:
    """None unless this run wrote the file under 0.1.0, which said so in the archive's comment."""
    try:
        with zipfile.ZipFile(path) as archive:
            written_by, rows, failed = json.loads(archive.comment)
    except (zipfile.BadZipFile, ValueError, TypeError):
        return None
    return Tally(rows, failed) if written_by == run else None


def write_npz(file: BinaryIO, spool: Spool, contents: Contents) -> None:
    count, failed = spool.tally.rows, spool.tally.failed
    surveys: dict[str, _Survey] = {}
    file_width = error_width = 0
    for row in spool.rows():
        file_width = max(file_width, len(row.file or ""))
        error_width = max(error_width, len(row.error or ""))
        for name in row.outputs:
            array = row.array(name)
            surveys.setdefault(name, _Survey(array.shape)).add(array)
    for name, spec in contents.outputs.items():
        surveys.setdefault(name, _declared(spec, is_stream=contents.decoupled))

    with zipfile.ZipFile(file, "w") as archive:
        _store(archive, "row", "i8", (count,), range(count))
        if file_width:
            _store(archive, "file", f"U{file_width}", (count,), (row.file for row in spool.rows()))
        for at, column in enumerate(survey_kept(contents.source)):
            _store_kept(archive, contents.source, at, column, count)
        for name, survey in surveys.items():
            _store_output(archive, spool, name, survey)
        if failed:
            numbers = (number for number, row in enumerate(spool.rows()) if row.error)
            _store(archive, "error_row", "i8", (failed,), numbers)
            errors = (row.error for row in spool.rows() if row.error)
            _store(archive, "error", f"U{error_width}", (failed,), errors)


def _declared(spec: TensorSpec, *, is_stream: bool) -> _Survey:
    """For an output that no row has. Each size that may vary is 0."""
    dims = (ANY, *spec.dims) if is_stream else spec.dims
    dtype = {BYTES: "S1", BF16: "f4"}.get(spec.datatype) or numpy_dtype(spec.datatype)
    return _Survey(tuple(0 if size == ANY else size for size in dims), {np.dtype(dtype)})


def _store_kept(
    archive: zipfile.ZipFile, source: Source, at: int, column: KeptColumn, count: int
) -> None:
    """Writes kept column `at` as an array.

    A float can be NaN, but a bool or an int cannot be missing, so with gaps those become text.
    Dates always do.
    """
    if column.kind is not float and (column.has_gaps or column.kind not in (bool, int)):
        column = column._replace(kind=str)
    dtype, gap = (f"U{column.width}", "") if column.kind is str else (column.kind, np.nan)
    values = (gap if row[at] is None else column.typed(row[at]) for row in source.kept_from(0))
    _store(archive, source.kept_names[at], dtype, (count,), values)


def _store_output(archive: zipfile.ZipFile, spool: Spool, name: str, survey: _Survey) -> None:
    """Writes an output's array, and beside it any of NAME.shape, .length and .present it needs."""
    count, dtype = spool.tally.rows, np.result_type(*survey.dtypes)
    if survey.ragged:
        shape: Shape = (survey.elements,)
        filler = np.zeros((0,) * survey.rank, dtype)
    else:
        shape, filler = (count, *survey.shape), np.zeros(survey.shape, dtype)
        if dtype.kind == "f":
            filler[...] = np.nan

    def each(view: Callable[[Array], object]) -> Iterator[object]:
        for row in spool.rows():
            yield view(row.array(name) if name in row.outputs else filler)

    _store(archive, name, dtype, shape, each(lambda array: array))
    if survey.ragged:
        shapes = each(lambda array: (1,) * (survey.rank - array.ndim) + array.shape)
        _store(archive, f"{name}.shape", "i8", (count, survey.rank), shapes)
    if survey.ends_in_zero:
        lengths = each(lambda array: list(map(len, array.flat)))
        _store(archive, f"{name}.length", "i8", shape, lengths)
    if survey.rows < count - spool.tally.failed:
        present = (name in row.outputs for row in spool.rows())
        _store(archive, f"{name}.present", "?", (count,), present)


def _store(
    archive: zipfile.ZipFile, name: str, dtype: Any, shape: Shape, parts: Iterable[object]
) -> None:
    """Writes one .npy into the archive, from `parts` that make up its elements in order."""
    header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        chunk = bytearray()
        for part in parts:
            chunk += np.asarray(part, dtype).tobytes()
            if len(chunk) >= _CHUNK_BYTES:
                member.write(chunk)
                chunk.clear()
        member.write(chunk)
