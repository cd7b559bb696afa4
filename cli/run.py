"""`batchline run` and its flags. The work is in `bulk/`."""

import signal
from typing import Any

import click

from ..broker.connection.address import Address
from .options import client_redis_flag, flag, request_flags

_FORMATS = ["csv", "tsv", "jsonl", "json", "lines", "parquet", "xlsx", "npy", "npz", "files"]
_DECIMAL_MARKS = {"point": ".", "comma": ","}


def _check_encoding(_context: click.Context, _parameter: object, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{name!r} is not a text encoding") from None
    return name


@click.command()
@click.argument("model")
@click.argument("file")
@flag(
    "--out",
    "-o",
    required=True,
    metavar="OUT",
    help="Where the results go: a .parquet, .csv, .jsonl or .npz, here or in a bucket.",
)
@client_redis_flag
@flag(
    "--input",
    "inputs",
    metavar="NAME=COLUMN",
    multiple=True,
    help="Feed an input from this column, several (a,b,c), a range (a..c) or a member (a.b).",
)
@flag(
    "--keep",
    metavar="COLUMN,...",
    multiple=True,
    help="Copy these columns into the output. NEW=COLUMN renames one.",
)
@request_flags
@flag("--overwrite", is_flag=True, help="Discard what the output holds, and start again.")
@flag(
    "--format",
    "kind",
    type=click.Choice(_FORMATS),
    help="What FILE is, if its name does not say.",
)
@flag("--sheet", metavar="NAME", help="Of a workbook. Defaults to the first that has the columns.")
@flag("--encoding", callback=_check_encoding, help="If not UTF-8, UTF-16 or Windows-1252.")
@flag("--decimal", type=click.Choice(list(_DECIMAL_MARKS)), help="If the numbers do not tell.")
@flag("--no-header", is_flag=True, help="The table has none; its columns are 1, 2 and so on.")
@flag("--priority", type=click.IntRange(0, 2**32), help="The requests' priority level.")
@flag(
    "--rows-per-request",
    type=click.IntRange(1),
    default=1,
    help="More is faster, if the model answers each row with one row.",
)
@flag("--concurrency", type=click.IntRange(1), default=512, help="The most requests under way.")
@flag(
    "--patience",
    "patience_s",
    metavar="SECONDS",
    type=click.FloatRange(0),
    default=300.0,
    help="How long to wait for a Redis, a model or a bucket that has gone.",
)
def run(
    address: Address | None,
    kind: str | None,
    encoding: str | None,
    decimal: str | None,
    no_header: bool,
    sheet: str | None,
    **settings: Any,
) -> None:
    """Send every row of FILE to MODEL, and write the results in order.

    FILE is a path or a URL: Parquet (a file, a folder or a glob), CSV, TSV, JSON Lines, a JSON
    array or lines of text, gzipped or not, .xlsx, .npy, .npz, or a folder of files. If the run is
    stopped or killed, the same command without --overwrite carries on where it left off.

    \b
        batchline run embed sentences.txt -o vectors.npz
        batchline run classify scores.csv --input SCORES=a..c -o classes.jsonl
        batchline run embed s3://data/docs --keep id -o s3://data/vectors.parquet

    The exit status is 0 if every row was answered, 3 if some failed, 4 if Redis, the model or a
    bucket went away, and 1 if the run could not be done.
    """
    from ..storage.store import StoreError
    from .bulk.command import BulkRun, run_bulk
    from .bulk.rows import SIGNALLED, CannotRun
    from .bulk.sources import ReadOptions

    reading = ReadOptions(kind, encoding, _DECIMAL_MARKS.get(decimal or ""), not no_header, sheet)
    try:
        status = run_bulk(BulkRun(address or Address.find(None), reading=reading, **settings))
    except (CannotRun, StoreError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        status = SIGNALLED + signal.SIGINT
    click.get_current_context().exit(status)
