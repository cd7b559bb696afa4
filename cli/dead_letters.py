"""`batchline dead-letters`."""

import asyncio
import contextlib
import datetime
import heapq
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from ..broker.connection.address import Address
from ..broker.connection.client import RedisClient
from ..broker.fleet.payload_stores import StoreRoster
from ..broker.fleet.registry import Catalog, unregistered_models
from ..broker.keys import job_key
from ..broker.queue.dead_letters import (
    DeadLetter,
    delete_dead_letter,
    forget_foreign_job,
    read_dead_letter,
)
from ..client.aio import AsyncClient
from ..client.internals import job_board
from ..client.retrying import rerun
from ..core import wire
from ..core.errors import InvalidRequest, NotFound, Unavailable
from ..core.messages import REPLY_STREAM, Request
from ..core.names import brief, is_safe_name, suggest
from ..core.tensor import to_array
from ..storage.store import StoreError
from .options import client_redis_flag, connect_in_group, flag
from .output import plain, save_tensors

#: A dead letter's own id, which is that of its entry in a Redis stream.
_STREAM_ID = re.compile(r"[0-9]{1,18}-[0-9]{1,18}")
_SHOWN_ELEMENTS = 16
_SEQUENCE_OPTIONS = ("sequence_id", "sequence_start", "sequence_end")
_as_json = flag("--json", "as_json", is_flag=True, help="Print a line of JSON for each.")


@click.group("dead-letters", invoke_without_command=True)
@client_redis_flag
@_as_json
@click.pass_context
def dead_letters(context: click.Context, address: Address | None, as_json: bool) -> None:
    """List, show and replay the requests that killed their model, or could not be read."""
    if context.invoked_subcommand is None:
        context.invoke(list_letters, as_json=as_json)


@dead_letters.command("list")
@click.argument("model", required=False)
@client_redis_flag
@_as_json
def list_letters(model: str | None, address: Address | None, as_json: bool) -> None:
    """List those of MODEL, or of every model, oldest first."""
    broker = connect_in_group(address)
    group = click.get_current_context().parent
    as_json = as_json or bool(group and group.params.get("as_json"))
    for letter in _letters(broker, model, ()) if model else _of_every_model(broker):
        summary = _summary(letter, letter.request())
        line = "{model}  {id}  {time}  {request_id!r}  {error!r}".format(**summary)
        click.echo(json.dumps(summary) if as_json else line)


@dead_letters.command()
@click.argument("model")
@click.argument("letter_id", metavar="ID")
@client_redis_flag
@flag("--save", type=click.Path(dir_okay=False), help="Also write the inputs to this .npz file.")
def show(model: str, letter_id: str, address: Address | None, save: str | None) -> None:
    """Print one as JSON, with its options and the start of each input."""
    [letter] = _letters(broker := connect_in_group(address), model, [letter_id])
    report = _summary(letter, request := letter.request())
    if request is None:
        report["payload"] = repr(letter.payload[:200])
    else:
        _fetch_inputs(broker, request)
        report["options"] = _options(request)
        report["inputs"] = {
            name: {
                "datatype": tensor.datatype,
                "shape": tensor.shape,
                "first": plain(to_array(tensor).reshape(-1)[:_SHOWN_ELEMENTS]),
            }
            for name, tensor in request.inputs.items()
        }
    if save:
        save_tensors(save, request.inputs if request else {})
    click.echo(json.dumps(report, indent=2))


class _InputsLost(Unavailable):
    """A letter's inputs are gone from the payload store."""


@dead_letters.command()
@click.argument("model")
@click.argument("letter_ids", metavar="[ID]...", nargs=-1)
@client_redis_flag
@flag("--all", "takes_all", is_flag=True, help="Every dead letter of the model.")
def replay(model: str, letter_ids: Sequence[str], address: Address | None, takes_all: bool) -> None:
    """Submit them again as jobs, and print each job's id. A failed job runs under its own id."""
    if takes_all == bool(letter_ids):
        raise click.UsageError("give the ids of dead letters, or --all")
    broker = connect_in_group(address)

    async def replay_each() -> int:
        status = 0
        async with AsyncClient(broker.address.url) as client:
            for letter in _letters(broker, model, letter_ids):
                try:
                    job_id = await _replay(broker, client, letter)
                except (InvalidRequest, NotFound, _InputsLost) as problem:
                    if not takes_all:
                        raise
                    click.echo(f"{letter.id}: {problem}", err=True)
                    if letter.request() is not None:  # What is no request can never be replayed.
                        status = 1
                    continue
                delete_dead_letter(broker, letter)
                click.echo(json.dumps({"model": model, "id": letter.id, "job": job_id}))
        return status

    if status := asyncio.run(replay_each()):
        raise click.exceptions.Exit(status)


async def _replay(broker: RedisClient, client: AsyncClient, letter: DeadLetter) -> str:
    """Returns the job's id. If the job is refused, whatever had that id stays as it was."""
    if (request := letter.request()) is None:
        raise InvalidRequest("it is not a request, so it cannot be replayed")
    request.timeout = None  # The timeout was the first caller's patience.
    payload = wire.encode_request(request)
    _fetch_inputs(broker, request)
    # Only a job's id is unique, and so can be kept. Callers that wait may reuse their ids.
    job_id = request.id if request.is_job and request.id else f"replay-{letter.id}"
    channel = job_board(client, letter.model).channel
    if request.key == job_key(job_id) and await rerun(channel, request, payload):
        return job_id
    forget_foreign_job(broker, letter.model, job_id)
    with contextlib.suppress(NotFound):
        # Submitting a cancelled job's id would count as a repeat.
        if await client.job(letter.model, job_id).status() == "cancelled":
            raise InvalidRequest(f"the job {brief(job_id)} has been cancelled; delete it first")
    is_for_stream = request.reply.startswith(REPLY_STREAM)
    await client.submit(
        letter.model,
        {n: to_array(t).tolist() if n in request.untyped else t for n, t in request.inputs.items()},
        request_id=job_id,
        reply_to=request.reply.removeprefix(REPLY_STREAM) if is_for_stream else None,
        **_options(request),
    )
    return job_id


def _fetch_inputs(broker: RedisClient, request: Request) -> None:
    """Replaces the request's references to a payload store with the tensors themselves."""
    try:
        request.inputs = StoreRoster(broker).fetch(request.inputs, give_up=lambda: True)
    except StoreError as error:
        raise Unavailable(str(error)) from None
    except Unavailable as error:
        raise _InputsLost(str(error)) from None


def _letters(broker: RedisClient, model: str, ids: Sequence[str]) -> Iterator[DeadLetter]:
    """The dead letters with these ids, or else all that there are now."""
    has_any = is_safe_name(model) and read_dead_letter(broker, model, "-")
    if not has_any and model not in (models := Catalog(broker).read()):
        raise NotFound(f"there is no model {brief(model)}; {suggest(model, models)}")
    return (_find(broker, model, wanted) for wanted in ids) if ids else _of_model(broker, model)


def _of_every_model(broker: RedisClient) -> Iterator[DeadLetter]:
    names = sorted(Catalog(broker).read().keys() | unregistered_models(broker))
    yield from heapq.merge(*(_of_model(broker, name) for name in names), key=lambda one: one.time_s)


def _of_model(broker: RedisClient, model: str) -> Iterator[DeadLetter]:
    start = "-"  # To XRANGE, "-" is the lowest id, and "(" excludes the id that follows it.
    # End at the present, or a replayed request that died again would be read again.
    end = str(round(broker.now() * 1000))
    while letter := read_dead_letter(broker, model, start, end):
        yield letter
        start = f"({letter.id}"


def _find(broker: RedisClient, model: str, wanted: str) -> DeadLetter:
    """A dead letter by its own id, or else by its request's."""
    if _STREAM_ID.fullmatch(wanted) and (letter := read_dead_letter(broker, model, wanted, wanted)):
        return letter
    found = (one for one in _of_model(broker, model) if (r := one.request()) and r.id == wanted)
    if (letter := next(found, None)) is None:
        raise NotFound(f"model {model!r} has no dead letter {brief(wanted)}")
    if others := [one.id for one in found]:
        raise InvalidRequest(
            f"several dead letters have the request id {brief(wanted)}; "
            f"give one of {', '.join([letter.id, *others])}"
        )
    return letter


def _summary(letter: DeadLetter, request: Request | None) -> dict[str, Any]:
    time = datetime.datetime.fromtimestamp(letter.time_s, datetime.UTC)
    return {
        "model": letter.model,
        "id": letter.id,
        "time": time.isoformat(timespec="seconds"),
        "request_id": request.id if request else None,
        "error": letter.error,
    }


def _options(request: Request) -> dict[str, Any]:
    names = ("outputs", "priority", "parameters", "timeout", "tenant", *_SEQUENCE_OPTIONS)
    options = {name: value for name in names if (value := getattr(request, name))}
    return options if request.version is None else options | {"version": request.version}
