"""Makes a Parquet file from a spool, a row group at a time."""

import datetime
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from .arrow_columns import OutputColumn, numbers_array, text_array
from .kept import survey_kept
from .parquet_input import ParquetFiles
from .rows import INPUT_CHANGED, CannotRun, Contents, Source
from .spool import Spool, SpooledRow

_GROUP_BYTES = 16 * 2**20
#: What a row takes in memory besides its data, while its group is gathered.
_ROW_BYTES = 600
_KEPT_ROWS = 256
_KEPT_CHARACTERS = 2**22
_KEPT_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    datetime.date: pa.date32(),
    datetime.datetime: pa.timestamp("us"),
}

#: For some rows, an Arrow array for each kept column.
_KeptBatch = list[Any]


def write_parquet(file: BinaryIO, spool: Spool, contents: Contents) -> None:
    columns = {
        name: OutputColumn(spec, may_be_scalar=contents.is_scalar(name))
        for name, spec in contents.outputs.items()
    }
    for row in spool.rows():
        if row.error is None:
            for name, column in columns.items():
                column.survey(row.outputs.get(name))
    if spool.tally.failed and (padded := [n for n, c in columns.items() if c.pads_failures]):
        contents.warn(
            f"a failed row's {', '.join(padded)} is a list of NaN or of nulls, which may sort "
            "first in a search; use only the rows where error is null"
        )
    kept_fields, kept = _kept(contents.source)
    fields = [("row", pa.int64()), *[("file", pa.string())] * contents.names_files, *kept_fields]
    fields += [*((name, column.type) for name, column in columns.items()), ("error", pa.string())]
    schema, first = pa.schema(fields), 0
    filler_bytes = sum(column.filler_bytes for column in columns.values())
    with pq.ParquetWriter(file, schema, **_encodings(schema)) as writer:
        for rows, batches in _groups(spool.rows(), kept, filler_bytes):
            arrays = [numbers_array(range(first, first + len(rows)))]
            if contents.names_files:
                arrays.append(text_array([row.file for row in rows]))
            arrays += map(pa.chunked_array, zip(*batches, strict=True))
            arrays += [
                c.array([row.outputs.get(name) for row in rows]) for name, c in columns.items()
            ]
            arrays.append(text_array([row.error for row in rows]))
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
            first += len(rows)
            del arrays  # Or two groups would be held at once.


def _encodings(schema: Any) -> dict[str, Any]:
    """Vectors of floats are stored plainly: a dictionary, compression and statistics only cost."""
    pq.write_metadata(schema, empty := pa.BufferOutputStream())
    leaves = pq.read_metadata(pa.BufferReader(empty.getvalue())).schema
    others = [
        leaf.path
        for leaf in map(leaves.column, range(len(leaves)))
        if not (leaf.max_repetition_level and leaf.physical_type in ("FLOAT", "DOUBLE"))
    ]
    compression = dict.fromkeys(others, "snappy")
    return {"use_dictionary": others, "write_statistics": others, "compression": compression}


def _kept(source: Source) -> tuple[Sequence[tuple[str, Any]], Iterator[_KeptBatch] | None]:
    """Parquet's columns keep their types. Other formats' take the type that fits all values."""
    if not source.kept_names:
        return [], None
    if isinstance(source, ParquetFiles):
        return [(field.name, field.type) for field in source.kept_schema], source.kept_batches()
    columns = survey_kept(source)
    types = [_KEPT_TYPES[column.kind] for column in columns]
    most = max(1, min(_KEPT_ROWS, _KEPT_CHARACTERS // sum(column.width for column in columns)))

    def batches() -> Iterator[_KeptBatch]:
        rows = source.kept_from(0)
        while some := list(itertools.islice(rows, most)):
            yield [
                pa.array([column.typed(row[at]) for row in some], types[at])
                for at, column in enumerate(columns)
            ]

    return list(zip(source.kept_names, types, strict=True)), batches()


def _groups(
    spooled: Iterator[SpooledRow], kept: Iterator[_KeptBatch] | None, filler_bytes: int
) -> Iterator[tuple[list[SpooledRow], list[_KeptBatch]]]:
    """Each row group's rows, and the pieces of the kept columns that go with them."""
    rows: list[SpooledRow] = []
    pieces: list[_KeptBatch] = []
    batch: _KeptBatch = []
    size = start = end = length = kept_bytes = 0
    for row in spooled:
        if kept is not None and end == length:
            if end > start:
                pieces.append([array[start:] for array in batch])
            if not (batch := next(kept, [])):
                raise CannotRun(INPUT_CHANGED)
            start, end, length = 0, 0, len(batch[0])
            kept_bytes = sum(array.nbytes for array in batch) // length
        rows.append(row)
        end += 1
        size += _ROW_BYTES + row.size + kept_bytes + (filler_bytes if row.error else 0)
        if size >= _GROUP_BYTES:
            yield rows, [*pieces, [array[start:end] for array in batch]] if batch else []
            rows.clear()
            pieces, size, start = [], 0, end
    if rows:
        yield rows, [*pieces, [array[start:end] for array in batch]] if batch else []
