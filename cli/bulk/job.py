"""One run, from its flags to its exit status."""

import asyncio
import itertools
import signal
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ...broker.connection.address import Address
from ...client.aio import AsyncClient
from ...core.config import ModelConfig
from ...core.names import brief, suggest
from .columns import Columns
from .jsonl_output import JsonLinesWriter
from .npz_output import NpzWriter
from .report import ProgressReport
from .resume import is_npz, open_output
from .rows import CannotRun, Identity, Tally, Writer
from .runner import Parcel, RowWindow, parcels
from .sender import Sender
from .sources import ReadOptions, digest, open_source
from .watch import Stopped, Watch

ROWS_FAILED = 3
#: Added to a signal's number, as shells do.
SIGNALLED = 128

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True, slots=True)
class BulkRun:
    """The arguments and flags of `batchline run`."""

    address: Address
    model: str
    file: Path
    out: Path
    inputs: Sequence[str]
    outputs: Sequence[str]
    reading: ReadOptions
    version: int | None
    priority: int | None
    rows_per_request: int
    concurrency: int
    patience_s: float
    overwrite: bool


def run_job(job: BulkRun) -> int:
    """Returns the exit status."""
    _check_paths(job.file, job.out)
    watch = Watch(job.address, job.model, job.version)
    _check_model(watch.config, job)
    report, columns = ProgressReport(), Columns(watch.config, job.inputs)
    source = open_source(job.file, columns, job.reading)
    for note in source.notes:
        report.say(f"{job.file}: {note}")
    if (job.priority or 0) > (levels := watch.config.queueing.levels):
        report.say(f"--priority has no effect, since {watch.config} has {levels} priority_levels")
    content = digest(job.file)
    identity: Identity = {
        "the input": content,
        "the model": watch.description,
        "the flags": [columns.asked, sorted(job.outputs), asdict(job.reading)],
    }

    with open_output(job.out, identity, overwrite=job.overwrite) as writer:
        if isinstance(writer, Tally):
            return _conclude(report, job.out, writer, before=writer.rows)
        if before := writer.tally.rows:
            report.say(f"{job.out} has {before:,} rows from an earlier run")
        records = itertools.islice(source.records(), before, None)
        waiting = parcels(source, records, before, job.rows_per_request)
        try:
            with report.bar(writer.tally, lambda: sum(1 for _ in source.records())):
                asyncio.run(_send_all(job, watch, waiting, writer, report))
        except Stopped as error:
            report.say(f"stopped after {writer.tally.rows:,} rows: {error}")
            return error.status
        if digest(job.file) != content:
            raise CannotRun(f"{job.file} changed during the run; give --overwrite to start again")
        writer.finish()
        return _conclude(report, job.out, writer.tally, before)


async def _send_all(
    job: BulkRun, watch: Watch, waiting: Iterator[Parcel], writer: Writer, report: ProgressReport
) -> None:
    """Raises `Stopped`."""
    options = {"outputs": job.outputs or None, "version": job.version, "priority": job.priority}
    async with AsyncClient(job.address.url) as client:
        sender = Sender(client, watch, options, report.say_once)
        tasks = [
            asyncio.create_task(RowWindow(sender, writer, report, job.concurrency).run(waiting)),
            asyncio.create_task(watch.keep(job.patience_s, report.say)),
            asyncio.create_task(_stop_at_signal()),
        ]
        done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        next(task for task in tasks if task in done).result()


async def _stop_at_signal() -> None:
    loop, received = asyncio.get_running_loop(), asyncio.Queue[int]()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, received.put_nowait, number)
    try:
        raise Stopped("run it again to carry on", SIGNALLED + await received.get())
    finally:
        for number in _STOP_SIGNALS:  # A second signal does not wait for Redis.
            loop.remove_signal_handler(number)


def _check_paths(file: Path, out: Path) -> None:
    if out.suffix.lower() not in (".jsonl", ".ndjson", ".npz"):
        raise CannotRun(f"-o {out}: the name must end in .jsonl or .npz")
    if not out.parent.is_dir():
        raise CannotRun(f"-o {out}: there is no folder {out.parent}")
    if out.resolve().is_relative_to(file.resolve()) or (out.exists() and out.samefile(file)):
        raise CannotRun(f"-o {out}: the output cannot be the input, or lie inside it")


def _check_model(config: ModelConfig, job: BulkRun) -> None:
    if config.stateful:
        raise CannotRun(f"{config} is stateful, and a file's rows are not a sequence")
    reserved = set((NpzWriter if is_npz(job.out) else JsonLinesWriter).RESERVED)
    if not job.file.is_dir():
        reserved.remove("file")
    for name in job.outputs or config.outputs:
        if name not in config.outputs:
            hint = suggest(name, config.outputs)
            raise CannotRun(f"--output: {config} has no output {brief(name)}; {hint}")
        if name in reserved:
            raise CannotRun(
                f"{config} has an output {name!r}, a name that {job.out} needs for itself; "
                "choose the others with --output"
            )
    shares = not config.decoupled and all(spec.batched for spec in config.inputs.values())
    most = max(1, config.max_batch_size) if shares else 1
    if job.rows_per_request > most:
        raise CannotRun(f"--rows-per-request can be at most {most} for {config}")


def _conclude(report: ProgressReport, out: Path, tally: Tally, before: int) -> int:
    state = "was complete already" if before and before == tally.rows else "is complete"
    failed = f", of which {tally.failed:,} failed" if tally.failed else ""
    report.say(f"{out} {state}: {tally.rows:,} row{'s' * (tally.rows != 1)}{failed}")
    return ROWS_FAILED if tally.failed else 0
