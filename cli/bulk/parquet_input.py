"""Reads Parquet files a batch at a time, and only the columns that are wanted."""

import contextlib
import functools
import itertools
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...repository.text_files import Readable
from .arrow_values import ArrowBlock, as_python, without_dictionaries
from .columns import Columns, NoSuchColumn, Titles, find_column, is_index, member_of
from .json_rows import MAX_DEPTH
from .numbers import Notation
from .parquet_limits import batch_rows
from .rows import Arrays, CannotRun, Record, Source

#: What all the columns' read buffers take together.
_BUFFER_BYTES = 4 * 2**20
#: What Hive puts in a partition folder's name for a null.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class _Column(NamedTuple):
    """A column, a member of one, or a value that a folder's name gives to all of a file's rows."""

    title: str
    type: Any
    #: The column and the members of structs that lead to it. Empty for a folder's value.
    fields: Sequence[str] = ()
    #: From the first list or map on, the steps that are left.
    steps: Sequence[str] = ()
    #: The value that the folder's name gives, such as "en" for lang=en.
    value: str | None = None
    #: For a kept column that the file lacks, the error if all files do.
    absence: str | None = None

    def take(self, batch: Any) -> Any:
        if not self.fields:
            return pa.array([self.value] * len(batch), self.type)
        array = batch.column(self.fields[0])
        for name in self.fields[1:]:
            array = array.flatten()[array.type.get_field_index(name)]  # With its parent's nulls.
        if self.steps:
            rows = array.to_pylist(maps_as_pydicts="lossy")
            array = pa.array([_member_or_none(row, self.steps) for row in rows], self.type)
        return array

    def take_as(self, batch: Any, kind: Any) -> Any:
        if pa.types.is_null(self.type):
            return pa.nulls(len(batch), kind)
        return self.take(batch) if self.type == kind else self.take(batch).cast(kind)


class _Part(NamedTuple):
    """One file, and where it has the wanted columns."""

    name: str
    path: Readable
    rows: int
    inputs: dict[str, list[_Column]]
    kept: list[_Column]
    #: Why it cannot feed the inputs, if so.
    unfit: str | None

    def titles(self) -> Titles:
        return {name: [column.title for column in group] for name, group in self.inputs.items()}


class ParquetFiles(Source):
    """The rows of one file after another. Nothing is skipped, so `row` is a position in them."""

    def __init__(
        self, files: Sequence[tuple[str, Readable]], columns: Columns, notation: Notation
    ) -> None:
        if not files:
            raise ValueError("it has no Parquet file")
        self._block = functools.partial(ArrowBlock, specs=columns.specs, notation=notation)
        parts = [_examine(name, path, columns) for name, path in files]
        # A file with no rows often has no columns either, or arbitrary types.
        self._parts = [part for part in parts if part.rows] or parts[:1]
        self.notes = []
        self.kept_names = list(columns.kept)
        self._check_columns(columns)
        self.kept_schema = pa.schema(
            _common_field(name, [part.kept[at].type for part in self._parts])
            for at, name in enumerate(self.kept_names)
        )
        self._check_casts()

    def count(self) -> int:
        return sum(part.rows for part in self._parts)

    def records(self) -> Iterator[Record]:
        return self.records_from(0)

    def records_from(self, first: int) -> Iterator[Record]:
        for part, skipped in self._parts_from(first):
            prefix = f"{part.name}, index" if part.name else "index"
            wanted = [column for group in part.inputs.values() for column in group]
            with _read_errors_of(part.path):
                for start, batch in _batches(part, wanted, skipped):
                    block = self._block(
                        {
                            name: [c.take(batch) for c in group]
                            for name, group in part.inputs.items()
                        }
                    )
                    for index in range(len(batch)):
                        yield Record(f"{prefix} {start + index}", (block, index))

    def inputs(self, content: tuple[ArrowBlock, int]) -> Arrays:
        block, index = content
        return block.inputs(index)

    def kept_batches(self, first: int = 0) -> Iterator[list[Any]]:
        """An Arrow array for each field of `kept_schema`."""
        for part, skipped in self._parts_from(first):
            pairs = list(zip(part.kept, self.kept_schema.types, strict=True))
            with _read_errors_of(part.path):
                for _, batch in _batches(part, part.kept, skipped):
                    yield [column.take_as(batch, kind) for column, kind in pairs]

    def kept_from(self, first: int) -> Iterator[list[Any]]:
        for arrays in self.kept_batches(first):
            with _read_errors_of("a column of --keep"):
                columns = list(map(as_python, arrays))
            yield from map(list, zip(*columns, strict=True))

    def _check_columns(self, columns: Columns) -> None:
        """Every file must feed the inputs alike. A kept column need only be in some of them, since
        others may have been written before it was added.
        """
        first = self._parts[0]
        for part in self._parts:
            if part.unfit:
                raise ValueError(part.unfit)
            try:
                columns.check_same(part.titles(), first.titles(), first.name)
            except ValueError as error:
                raise ValueError(f"{part.name}: {error}") from None
        for at, title in enumerate(columns.kept.values()):
            lacking = [part for part in self._parts if part.kept[at].absence]
            if len(lacking) == len(self._parts):
                raise ValueError(lacking[0].kept[at].absence)
            if lacking:
                self.notes.append(
                    f"{title!r} is null for {len(lacking):,} of its files, which lack it, "
                    f"such as {lacking[0].name}"
                )

    def _check_casts(self) -> None:
        """A kept value that the files' common type cannot hold must show before any row is sent."""
        for part in self._parts:
            for column, kind in zip(part.kept, self.kept_schema.types, strict=True):
                if column.fields and without_dictionaries(column.type) != kind:
                    try:
                        for _, batch in _batches(part, [column], 0):
                            column.take_as(batch, kind)
                    except pa.ArrowException as error:
                        raise ValueError(
                            f"--keep: {column.title!r} is {column.type} in {part.name}, and does "
                            f"not fit the {kind} that other files need: {error}"
                        ) from None

    def _parts_from(self, first: int) -> Iterator[tuple[_Part, int]]:
        """Each with how many of its rows come before `first`."""
        for part in self._parts:
            if first < part.rows:
                yield part, max(first, 0)
            first -= part.rows


@contextlib.contextmanager
def _read_errors_of(what: object) -> Iterator[None]:
    """Turns an error in reading into a `CannotRun` that names `what`."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise CannotRun(f"{what} cannot be read: {str(error).strip()}") from None


def _examine(name: str, path: Readable, columns: Columns) -> _Part:
    """Finds the wanted columns in a file's footer, and checks its sizes. Raises `ValueError`."""
    prefix = f"{name}: " if name else ""
    try:
        with path.open("rb", buffering=0) as file:
            parquet = _open(file)
            found = _columns_of(parquet.schema_arrow, name, columns)
            titles = [column.title for column in found]
            try:
                positions, unfit = columns.match(titles), None
            except NoSuchColumn as error:
                hint = "; to send each file whole, give --format files" if name else ""
                positions, unfit = {}, f"{prefix}{error}{hint}"
            inputs = {n: [found[at] for at in group] for n, group in positions.items()}
            kept = [_kept_column(title, found) for title in columns.kept.values()]
            leaves = _leaves(parquet, [*itertools.chain(*inputs.values()), *kept])
            for number in range(parquet.num_row_groups):
                batch_rows(file, parquet.metadata, number, leaves)  # Raises if it is too large.
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{prefix}it cannot be read as Parquet: {str(error).strip()}") from None
    except ValueError as error:
        raise ValueError(f"{prefix}{error}") from None
    return _Part(name, path, parquet.metadata.num_rows, inputs, kept, unfit)


def _open(file: BinaryIO, **options: Any) -> Any:
    """Spark's INT96 times are microseconds. As nanoseconds, those past 2262 would wrap around."""
    return pq.ParquetFile(file, coerce_int96_timestamp_unit="us", **options)


def _kept_column(title: str, found: Sequence[_Column]) -> _Column:
    try:
        return found[find_column(title, [column.title for column in found])]
    except NoSuchColumn as error:
        return _Column(title, pa.null(), absence=f"--keep: {error}")


def _common_field(name: str, kinds: Sequence[Any]) -> Any:
    """A field whose type holds each of `kinds`. Raises `ValueError`."""
    # Each batch has a whole dictionary, and its indices may be too narrow for those of all files.
    schemas = [pa.schema([(name, without_dictionaries(kind))]) for kind in dict.fromkeys(kinds)]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").field(0)
    except pa.ArrowException as error:
        raise ValueError(f"--keep: its files disagree about a column's type: {error}") from None


def _columns_of(schema: Any, name: str, columns: Columns) -> list[_Column]:
    """A stored column wins over a member or a folder's value that has its name."""
    stored = [_Column(field.name, field.type, [field.name]) for field in schema]
    others = {column.title: column for column in [*_partitions(name), *_members(schema, columns)]}
    return stored + [column for title, column in others.items() if title not in schema.names]


def _members(schema: Any, columns: Columns) -> Iterator[_Column]:
    """The nested members that are wanted, and that the file has."""
    for path, steps in columns.nested.items():
        kind, fields = pa.struct(schema), 0
        for at, step in enumerate(steps):
            if pa.types.is_struct(kind) and kind.get_field_index(step) >= 0:
                kind = kind.field(step).type
                if fields == at:  # No list or map has come yet.
                    fields += 1
            elif pa.types.is_map(kind):
                kind = kind.item_type
            elif pa.types.is_nested(kind) and hasattr(kind, "value_type") and is_index(step):
                kind = kind.value_type
            else:
                break
        else:
            yield _Column(path, kind, steps[:fields], steps[fields:])


def _member_or_none(row: Any, steps: Sequence[str]) -> Any:
    try:
        return member_of(row, steps)
    except LookupError:
        return None


def _partitions(name: str) -> Iterator[_Column]:
    """Hive's folders, such as lang=en, stand for columns that the files leave out."""
    for folder in name.split("/")[:-1]:
        title, is_partition, value = map(urllib.parse.unquote, folder.partition("="))
        if is_partition:
            yield _Column(title, pa.string(), value=None if value == _HIVE_NULL else value)


def _field_paths(columns: Sequence[_Column]) -> list[str]:
    return list(dict.fromkeys(".".join(column.fields) for column in columns if column.fields))


def _leaves(parquet: Any, columns: Sequence[_Column]) -> list[int]:
    """The numbers of the stored columns that make up these. Raises `ValueError`."""
    prefixes, schema = tuple(f"{path}." for path in _field_paths(columns)), parquet.schema
    leaves = [at for at in range(len(schema)) if f"{schema.column(at).path}.".startswith(prefixes)]
    if any(schema.column(at).path.count(".") > MAX_DEPTH for at in leaves):
        raise ValueError(f"it nests too deeply: more than {MAX_DEPTH} levels")
    return leaves


def _batches(part: _Part, columns: Sequence[_Column], first: int) -> Iterator[tuple[int, Any]]:
    """The batches from row `first` on, each with the index of its first row."""
    paths = _field_paths(columns)
    start = 0
    buffer_bytes = max(_BUFFER_BYTES // max(len(paths), 1), 2**16)
    with part.path.open("rb", buffering=0) as file:
        # By default, pyarrow would read a row group's columns whole.
        parquet = _open(file, buffer_size=buffer_bytes, pre_buffer=False)
        leaves = _leaves(parquet, columns)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            if start + group.num_rows <= first:
                start += group.num_rows
                continue
            rows = batch_rows(file, parquet.metadata, number, leaves)
            for batch in parquet.iter_batches(rows, [number], paths, use_threads=False):
                if start + len(batch) > first:
                    yield max(start, first), batch.slice(max(first - start, 0))
                start += len(batch)
    if start != part.rows:
        raise ValueError(f"it has {start:,} rows, where its footer says {part.rows:,}")
