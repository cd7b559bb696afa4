"""How much of a Parquet file to read at once, and when it would expand too far to be read."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.wire import MAX_MESSAGE_BYTES

_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 1024
#: A column of a row group is refused as a decompression bomb only if it passes both of these
#: limits. Run-length and dictionary encoding make honest Parquet expand far more than gzip does.
_FREE_BYTES = 256 * 2**20
_MAX_RATIO = 1000


def batch_rows(file: BinaryIO, metadata: Any, number: int, leaves: Sequence[int]) -> int:
    """How many rows of row group `number` to read at once. Raises `ValueError` for a bomb."""
    group = metadata.row_group(number)
    rows = max(group.num_rows, 1)
    total_bytes = 1
    repeated_bytes = 1
    for chunk in map(group.column, leaves):
        stored = max(chunk.total_compressed_size, 1)
        uncompressed = chunk.total_uncompressed_size
        # A run of equal values takes next to no room in a file, but a few bytes each once read.
        size = max(uncompressed, 4 * chunk.num_values if chunk.num_values > rows else 0)
        if size > max(_FREE_BYTES, _MAX_RATIO * stored):
            raise ValueError(
                f"column {chunk.path_in_schema!r} expands to more than {_FREE_BYTES >> 20} MiB and "
                f"{_MAX_RATIO:,} times its size; if that is right, write smaller row groups"
            )
        total_bytes += size
        if chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            # Every value may repeat the longest entry, which may fill the dictionary.
            page = min(max(chunk.data_page_offset - chunk.dictionary_page_offset, 0), stored)
            longest = uncompressed * page // stored  # A cheap estimate: the whole dictionary.
            values_per_row = chunk.num_values // rows
            if values_per_row > 1 and longest * values_per_row > _BATCH_BYTES:
                longest = _longest_entry(file, metadata, number, chunk.path_in_schema)
            repeated_bytes += longest * values_per_row
            if values_per_row > 1 and longest * values_per_row > MAX_MESSAGE_BYTES:
                raise _too_large(f"the lists in {chunk.path_in_schema!r} may be")
    if total_bytes // rows > MAX_MESSAGE_BYTES:
        raise _too_large("its rows are")
    most = min(_BATCH_ROWS, _BATCH_BYTES * rows // total_bytes, _FREE_BYTES // repeated_bytes)
    return int(max(most, 1))


def _too_large(what: str) -> ValueError:
    return ValueError(f"{what} larger than a request's {MAX_MESSAGE_BYTES:,} bytes")


def _longest_entry(file: BinaryIO, metadata: Any, number: int, leaf: str) -> int:
    """The length of the longest entry in a column's dictionary.

    pyarrow gives the whole dictionary with the first row that has a value.
    """
    parquet = pq.ParquetFile(
        file, metadata=metadata, read_dictionary=[leaf], buffer_size=2**20, pre_buffer=False
    )
    for batch in parquet.iter_batches(1, [number], [leaf], use_threads=False):
        array = batch.column(0)
        while pa.types.is_nested(array.type):
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
        if pa.types.is_dictionary(array.type) and len(array.dictionary):
            return max(map(len, array.dictionary.to_pylist()))
    return 0
