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
#: A batch of kept values from another format has at most this many rows, and fewer if they are
#: wide.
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
    kept_fields, batches = _kept(contents.source)
    kept = _KeptRows(batches)
    fields = [("row", pa.int64())]
    if contents.names_files:
        fields.append(("file", pa.string()))
    fields += kept_fields
    fields += [(name, column.type) for name, column in columns.items()]
    fields.append(("error", pa.string()))
    schema = pa.schema(fields)
    first = 0
    filler_bytes = sum(column.filler_bytes for column in columns.values())
    with pq.ParquetWriter(file, schema, **_encodings(schema)) as writer:
        for rows in _groups(spool.rows(), kept.sizes, filler_bytes):
            arrays = [numbers_array(range(first, first + len(rows)))]
            if contents.names_files:
                arrays.append(text_array([row.file for row in rows]))
            arrays += kept.take(len(rows))
            arrays += [
                c.array([row.outputs.get(name) for row in rows]) for name, c in columns.items()
            ]
            arrays.append(text_array([row.error for row in rows]))
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
            first += len(rows)
            del arrays  # Or two groups would be held at once.


def _encodings(schema: Any) -> dict[str, Any]:
    """Vectors of floats are stored plainly: a dictionary, compression and statistics only cost."""
    # The options name Parquet's leaf columns, so write a file with no rows to learn their paths.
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
    """The kept columns' names and types, and their values in batches.

    Columns from Parquet keep their types. Those of other formats take a type that fits all values.
    """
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


class _KeptRows:
    """Cuts the kept columns' batches where the row groups end."""

    def __init__(self, batches: Iterator[_KeptBatch] | None) -> None:
        self._held: list[Any] = []
        #: Yields each row's size in bytes. Advancing it is what reads the batches into `_held`.
        self.sizes = itertools.repeat(0) if batches is None else self._read(batches)

    def take(self, count: int) -> list[Any]:
        """Each column's next rows, whose sizes must have been read."""
        if not self._held:
            return []
        table = pa.Table.from_batches(self._held)
        self._held = table.slice(count).to_batches()
        return list(table.slice(0, count).columns)

    def _read(self, batches: Iterator[_KeptBatch]) -> Iterator[int]:
        for arrays in batches:
            batch = pa.RecordBatch.from_arrays(arrays, names=[""] * len(arrays))
            self._held.append(batch)
            yield from itertools.repeat(batch.nbytes // len(batch), len(batch))
        raise CannotRun(INPUT_CHANGED)


def _groups(
    spooled: Iterator[SpooledRow], kept_sizes: Iterator[int], filler_bytes: int
) -> Iterator[list[SpooledRow]]:
    """Each row group's rows, in one list that is emptied for the next."""
    rows: list[SpooledRow] = []
    size = 0
    for row in spooled:
        rows.append(row)
        size += _ROW_BYTES + row.size + next(kept_sizes) + (filler_bytes if row.error else 0)
        if size >= _GROUP_BYTES:
            yield rows
            rows.clear()
            size = 0
    if rows:
        yield rows
