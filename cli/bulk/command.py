"""One run, from its flags to its exit status."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...broker.connection.address import Address
from ...client.aio import AsyncClient
from ...core.config import ModelConfig
from ...core.names import brief, suggest
from ...storage.locations import bucket_place
from ...storage.store import ObjectChanged
from .columns import Columns
from .destinations import BucketDestination, Destination, LocalDestination
from .formats import OutputFormat, output_format
from .origins import Origin, find_origin, path_or_url
from .patience import STOP_SIGNALS, Patience, stop_at
from .report import ProgressReport
from .resume import RunOutput, claim_output
from .rows import INPUT_CHANGED, CannotRun, Contents, Identity, Stopped, Tally, Writer
from .runner import RowParcel, RowWindow, parcels
from .sender import Sender
from .sources import Folder, ReadOptions, open_source
from .watch import Watch

#: The exit status of a run that finished, but in which some rows failed.
ROWS_FAILED = 3


@dataclass(frozen=True, slots=True)
class BulkRun:
    """The arguments and flags of `batchline run`."""

    address: Address
    model: str
    #: Each is a path or a URL.
    file: str
    out: str
    inputs: Sequence[str]
    keep: Sequence[str]
    outputs: Sequence[str]
    reading: ReadOptions
    version: int | None
    priority: int | None
    tenant: str | None
    rows_per_request: int
    concurrency: int
    patience_s: float
    overwrite: bool


def run_bulk(run: BulkRun) -> int:
    """Returns the exit status."""
    report = ProgressReport()
    try:
        return _carry_out(run, report)
    except Stopped as error:
        report.say(f"stopped: {error}")
        return error.status
    except ObjectChanged as error:
        raise CannotRun(f"{error}, so {INPUT_CHANGED}") from None


def _carry_out(run: BulkRun, report: ProgressReport) -> int:
    """Opens the input and the output, sends the rows that the output lacks, and finishes it."""
    patience = Patience(run.patience_s, report.say)
    kind = output_format(run.out)
    origin = find_origin(run.file, patience)
    destination = _destination(run.out, origin, kind, patience)
    watch = Watch(run.address, run.model, run.version)
    config = watch.config
    _check_model(config, run)

    columns = Columns(config, run.inputs, run.keep)
    source = open_source(origin, columns, run.reading)
    outputs = {n: spec for n, spec in config.outputs.items() if n in run.outputs or not run.outputs}
    names_files = isinstance(source, Folder)
    contents = Contents(source, names_files, outputs, config.decoupled, report.say_once)
    _check_names(config, contents, kind, run.out)
    for note in source.notes:
        report.say(f"{origin}: {note}")
    if (run.priority or 0) > (levels := config.queueing.levels):
        report.say(f"--priority has no effect, since {config} has {levels} priority_levels")

    input_digest = origin.digest()
    identity: Identity = {
        "the input": input_digest,
        "the model": watch.description,
        "the flags": _flags_in_identity(run, columns),
    }

    def check_input() -> None:
        if origin.digest() != input_digest:
            raise CannotRun(f"{origin} changed during the run; give --overwrite to start again")

    with claim_output(destination, identity, source, overwrite=run.overwrite) as claim:
        if claim.finished:
            return _conclude(report, destination, claim.finished, before=claim.finished.rows)
        writer = RunOutput(destination, claim.record, kind, contents)
        if before := writer.tally.rows:
            report.say(f"{destination} has {before:,} rows from an earlier run")
        waiting = parcels(source, source.records_from(before), before, run.rows_per_request)
        try:
            with report.bar(writer.tally, source.count):
                asyncio.run(_send_all(run, watch, waiting, writer, report))
        except Stopped as error:
            patience.run_out()
            with contextlib.suppress(Stopped):  # The store may be what has stopped the run.
                writer.flush(now=True)
            report.say(f"stopped after {writer.tally.rows:,} rows: {error}")
            return error.status
        writer.finish(check_input)
        return _conclude(report, destination, writer.tally, before)


def _flags_in_identity(run: BulkRun, columns: Columns) -> list[object]:
    """The flags that affect results.

    Without --keep and --sheet this is what release 0.1.0 recorded, so that its runs carry on.
    """
    reading = asdict(run.reading)
    sheet = reading.pop("sheet")
    later = [list(columns.kept.items()), sheet] if columns.kept or sheet else []
    return [columns.asked, sorted(run.outputs), reading, *later]


async def _send_all(
    run: BulkRun, watch: Watch, waiting: Iterator[RowParcel], writer: Writer, report: ProgressReport
) -> None:
    """Raises `Stopped` at a signal, or if the model changes, or it or Redis is gone too long."""
    options = {
        "outputs": run.outputs or None,
        "version": run.version,
        "priority": run.priority,
        "tenant": run.tenant,
    }
    async with AsyncClient(run.address.url) as client:
        sender = Sender(client, watch, options, report.say_once)

        async def send_and_confirm() -> None:
            await RowWindow(sender, writer, report, run.concurrency).run(waiting)
            await watch.confirm(run.patience_s, report.say_once)

        tasks = [
            asyncio.create_task(send_and_confirm()),
            asyncio.create_task(watch.keep_checking(run.patience_s, report.say)),
            asyncio.create_task(_stop_at_signal()),
        ]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # Raises what ended the run. If several tasks ended together, the first in `tasks` counts.
        next(task for task in tasks if task in done).result()


async def _stop_at_signal() -> None:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        stop_at(await received.get())
    finally:
        for number in STOP_SIGNALS:  # A second signal does not wait for Redis.
            loop.remove_signal_handler(number)


def _destination(out: str, origin: Origin, kind: OutputFormat, patience: Patience) -> Destination:
    place = path_or_url(out)
    if origin.would_read(place):
        raise CannotRun(f"-o {out}: the output cannot be the input, or lie inside it")
    if isinstance(place, Path):
        return LocalDestination(place, grows=kind.append is not None)
    if not bucket_place(place).prefix:
        raise CannotRun(f"-o {out}: give a bucket and then the object's name")
    return BucketDestination(place, patience)


def _check_names(config: ModelConfig, contents: Contents, kind: OutputFormat, out: str) -> None:
    """Refuses an output or a kept column whose name the output file has another use for."""
    reserved = [name for name in kind.reserved if name != "file" or contents.names_files]
    for name in contents.outputs:
        if name in reserved:
            raise CannotRun(
                f"{config} has an output {name!r}, a name that {out} needs for itself; "
                "choose the others with --output"
            )
    for name in contents.source.kept_names:
        if name in reserved or name in contents.outputs:
            raise CannotRun(
                f"--keep: {out} has a column {name!r} already; rename this one as NEW={name}"
            )
        for other in [*reserved, *contents.outputs]:
            if other.casefold() == name.casefold():
                contents.warn(
                    f"--keep: to DuckDB and Spark, {name!r} and {other!r} are one name; "
                    f"for those, rename it as NEW={name}"
                )


def _check_model(config: ModelConfig, run: BulkRun) -> None:
    if config.stateful:
        raise CannotRun(f"{config} is stateful, and a file's rows are not a sequence")
    for name in run.outputs:
        if name not in config.outputs:
            hint = suggest(name, config.outputs)
            raise CannotRun(f"--output: {config} has no output {brief(name)}; {hint}")
    can_stack_rows = not config.decoupled and all(spec.batched for spec in config.inputs.values())
    most = max(1, config.max_batch_size) if can_stack_rows else 1
    if run.rows_per_request > most:
        raise CannotRun(f"--rows-per-request can be at most {most} for {config}")


def _conclude(report: ProgressReport, out: Destination, tally: Tally, before: int) -> int:
    """Prints the last line and returns the exit status. Earlier runs wrote `before` rows."""
    state = "was complete already" if before and before == tally.rows else "is complete"
    failed = f", of which {tally.failed:,} failed" if tally.failed else ""
    report.say(f"{out} {state}: {tally.rows:,} row{'s' * (tally.rows != 1)}{failed}")
    return ROWS_FAILED if tally.failed else 0
