"""The kinds of output, each known by the end of its name."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import BinaryIO, NamedTuple

from .npz_output import write_npz
from .rows import CannotRun, Contents, Journal, need
from .spool import Spool
from .text_output import CsvWriter, JsonLinesWriter


class OutputFormat(NamedTuple):
    """How one kind of output is written: by `append` or by `assemble`, never both."""

    #: The columns that the format writes itself, whose names no output or kept column may have.
    reserved: tuple[str, ...] = ("row", "error", "file")
    #: For text, which can grow a row at a time.
    append: Callable[[BinaryIO, str, Contents], Journal] | None = None
    #: For a file that is made from a spool at the end.
    assemble: Callable[[BinaryIO, Spool, Contents], None] | None = None


def output_format(out: str) -> OutputFormat:
    match PurePosixPath(out).suffix.lower():
        case ".jsonl" | ".ndjson":
            return OutputFormat(append=JsonLinesWriter)
        case ".csv":
            return OutputFormat(append=CsvWriter)
        case ".npz":
            return OutputFormat(("row", "error", "error_row", "file"), assemble=write_npz)
        case ".parquet":
            need("pyarrow", "parquet", "writing Parquet")
            from .parquet_output import write_parquet

            return OutputFormat(assemble=write_parquet)
    raise CannotRun(f"-o {out}: the name must end in .parquet, .csv, .jsonl or .npz")
