"""The commands under `batchline jobs`, and their flags."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, get_args

import click

from ...broker.callbacks import undelivered
from ...broker.connection.address import Address
from ...broker.queue.job_listing import JobStatus
from ..cancel import run_cancel
from ..options import client_redis_flag, connect_in_group, flag, interval_flag, together
from ..output import save_tensors
from . import display
from .fleet_jobs import FleetJobs

_json_lines = flag("--json", "as_json", is_flag=True, help="Print a line of JSON for each.")
_json_count = flag("--json", "as_json", is_flag=True, help="Print the count as JSON.")
_tenant = flag("--tenant", metavar="NAME", help="Only this tenant's.")
_limit = flag("--limit", type=click.IntRange(1), help="Stop after this many.")


def _choice_of_jobs(which: str) -> Callable[[Any], Any]:
    """The arguments by which a command selects jobs. `which` describes those jobs in the help.

    The command gets `ids` or a `job_set`, or neither for all jobs. `--job-set` and `--all` read no
    environment variables, so that only the command line says which jobs are changed.
    """
    return together(
        click.argument("model"),
        click.argument("ids", metavar="[ID]...", nargs=-1),
        click.option("--job-set", "--set", metavar="NAME", help=f"Every {which} job of this set."),
        click.option("--all", "is_all", is_flag=True, help=f"Every {which} job of the model."),
        _json_count,
        _with_one_choice,
    )


def _with_one_choice(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(is_all: bool, **flags: Any) -> None:
        if bool(flags["ids"]) + (flags["job_set"] is not None) + is_all != 1:
            raise click.UsageError("give either the ids of jobs, or --job-set, or --all")
        command(**flags)

    return run


def _connected(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Runs a coroutine as a command, with a `FleetJobs` in place of `--redis`."""

    @client_redis_flag
    @functools.wraps(command)
    def run(address: Address | None, **flags: Any) -> None:
        async def main() -> None:
            async with contextlib.aclosing(FleetJobs(broker)) as fleet:
                await command(fleet, **flags)

        with contextlib.closing(connect_in_group(address)) as broker:
            asyncio.run(main())

    return run


@click.group()
@client_redis_flag
def jobs(address: Address | None) -> None:
    """List, show, follow, retry, cancel and delete jobs, and see to their callbacks."""


@jobs.command("list")
@click.argument("model", required=False)
@flag("--status", type=click.Choice(get_args(JobStatus)), help="Only those that have it.")
@flag("--job-set", "--set", metavar="NAME", help="Only this set's.")
@_tenant
@flag("--newest-first", is_flag=True, help="Begin with the latest to be submitted.")
@_limit
@_json_lines
@_connected
async def list_jobs(
    fleet: FleetJobs, model: str | None, limit: int | None, as_json: bool, **wanted: Any
) -> None:
    """List the jobs of MODEL, or of every model, in the order of their submission."""
    table = display.Listing(display.JOB_COLUMNS, "jobs", as_json=as_json, limit=limit)
    await table.show(
        [display.job_report(name, job) for name, job in page]
        async for page in fleet.merged_job_pages(model, **wanted)
    )


@jobs.command()
@click.argument("model")
@click.argument("job_id", metavar="ID")
@flag("--json", "as_json", is_flag=True, help="Print it as JSON, with the whole of each input.")
@flag("--save", type=click.Path(dir_okay=False), help="Also write the inputs to this .npz file.")
@_connected
async def show(fleet: FleetJobs, model: str, job_id: str, as_json: bool, save: str | None) -> None:
    """Print a job's times and attempts, and if it has failed, its inputs and traceback."""
    details = await fleet.details(model, job_id)
    display.show_details(model, details, as_json=as_json)
    if save:
        save_tensors(save, display.input_tensors(details))


@jobs.command()
@_choice_of_jobs("failed")
@_connected
async def retry(
    fleet: FleetJobs, model: str, ids: Sequence[str], job_set: str | None, as_json: bool
) -> None:
    """Run failed jobs again, under their own ids. Exits with status 1 if any could not be."""
    display.show_outcome("retried", *await fleet.retry(model, ids, job_set), as_json=as_json)


@jobs.command()
@_choice_of_jobs("unfinished")
@_connected
async def cancel(
    fleet: FleetJobs, model: str, ids: Sequence[str], job_set: str | None, as_json: bool
) -> None:
    """Cancel jobs, even if their model has been unloaded or removed."""
    if job_set is None:
        count = run_cancel(fleet.broker, model, ids)
    else:
        count = await (await fleet.job_set(model, job_set)).cancel()
    display.show_outcome("cancelled", count, [], as_json=as_json)


@jobs.command()
@_choice_of_jobs("failed or cancelled")
@_connected
async def delete(
    fleet: FleetJobs, model: str, ids: Sequence[str], job_set: str | None, as_json: bool
) -> None:
    """Delete failed or cancelled jobs, which frees their ids."""
    display.show_outcome("deleted", *await fleet.delete(model, ids, job_set), as_json=as_json)


@jobs.command()
@click.argument("model")
@click.argument("name", metavar="JOB_SET")
@interval_flag("The time between two readings.")
@flag("--exit-status", is_flag=True, help="Exit with status 1 unless every job has succeeded.")
@flag("--json", "as_json", is_flag=True, help="Print a line of JSON for each reading.")
@_connected
async def watch(fleet: FleetJobs, model: str, name: str, exit_status: bool, **flags: Any) -> None:
    """Follow a job set to its end, with its rate and the time left. Ctrl-C leaves it running."""
    from .watch import watch_set

    last = await watch_set(await fleet.job_set(model, name), **flags)
    if exit_status and last.succeeded < last.total:
        raise click.exceptions.Exit(1)


@jobs.command()
@click.argument("model", required=False)
@flag(
    "--status",
    type=click.Choice(undelivered.STATUSES),
    help="`waiting` ones are still tried, and `failed` ones were given up.",
)
@_tenant
@_limit
@_json_lines
@_connected
async def callbacks(
    fleet: FleetJobs, model: str | None, limit: int | None, as_json: bool, **wanted: Any
) -> None:
    """List the callbacks that no receiver has taken, of MODEL or of every model."""
    table = display.Listing(
        display.CALLBACK_COLUMNS, "undelivered callbacks", as_json=as_json, limit=limit
    )
    await table.show(
        [display.callback_report(name, callback) for callback in page]
        async for name, page in fleet.callback_pages(model, **wanted)
    )


@jobs.command()
@click.argument("model")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "is_all", is_flag=True, help="Every undelivered callback of the model.")
@_json_count
@_connected
async def resend(
    fleet: FleetJobs, model: str, ids: Sequence[str], is_all: bool, as_json: bool
) -> None:
    """Try undelivered callbacks again now. An ID is one that `callbacks` lists."""
    if is_all == bool(ids):
        raise click.UsageError("give either the ids of callbacks, or --all")
    display.show_outcome("resent", *await fleet.resend(model, ids), as_json=as_json)
