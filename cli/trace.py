"""`batchline trace`."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import click

from ..broker.connection.address import Address
from ..broker.connection.client import RedisClient
from ..broker.telemetry.spans import forget_tensors, read_trace
from ..client.aio import AsyncClient
from ..client.internals import job_board
from ..client.requests import Inputs, request_options
from ..client.streams import AsyncStream
from ..core.errors import BatchlineError
from ..core.tensor import Tensor
from ..core.tracing import Parent, Span
from .infer import find_model, parse_inputs
from .options import connect
from .output import is_utf8, save_tensors
from .waterfall import draw


def run_trace(
    address: Address | None,
    model: str,
    inputs: Sequence[str],
    as_json: bool,
    tensor_file: str | None,
    **options: Any,
) -> None:
    """A request that fails is drawn as far as it got, and then its error is raised."""
    if tensor_file and not tensor_file.endswith(".npz"):
        raise click.UsageError(
            f"--save-tensors took {tensor_file!r} for its .npz file; put it last"
        )
    broker = connect(address)
    parent = Parent.new()
    arrays = parse_inputs(find_model(broker, model), inputs)
    fields = request_options(model, options | {"traceparent": str(parent)})
    fields["trace_tensors"] = bool(tensor_file)
    error = asyncio.run(_send(broker.address, model, arrays, fields))

    # Ensembles come first: only a model's span has a batch.
    spans = sorted(
        read_trace(broker, parent.trace_id, with_tensors=False),
        key=lambda span: (bool(span.batch), span.queued_s, span.started_s),
    )
    if as_json:
        click.echo(json.dumps({"spans": [span._asdict() for span in spans]}))
    elif spans:
        drawing = "\n".join(draw(spans))
        click.echo(drawing if is_utf8() else drawing.translate(str.maketrans("·█─", ".#-")))
    elif error is None:
        click.echo("No model ran: the response came from the cache, or the request had no rows.")
    if tensor_file:
        try:
            save_tensors(tensor_file, _tensors(broker, parent.trace_id, spans))
        finally:
            forget_tensors(broker, parent.trace_id)
        click.echo(f"The tensors are in {tensor_file}.", err=True)
    if error is not None:
        raise error


async def _send(
    address: Address, model: str, inputs: Inputs, fields: dict[str, Any]
) -> BatchlineError | None:
    try:
        async with (
            AsyncClient(address.url) as client,
            AsyncStream(job_board(client, model).channel, inputs, fields) as responses,
        ):
            async for _ in responses:
                pass
    except BatchlineError as error:
        return error
    return None


def _tensors(broker: RedisClient, trace_id: str, spans: list[Span]) -> dict[str, Tensor]:
    """The spans' tensors, named `<number in the drawing>.<model>.<in or out>.<tensor>`."""
    numbers = {span.span_id: n for n, span in enumerate((s for s in spans if s.batch), start=1)}
    return {
        f"{numbers.get(span.span_id, 0)}.{span.model}.{side}.{name}": Tensor(*parts)
        for span in read_trace(broker, trace_id, with_tensors=True)
        for side, tensors in (("in", span.inputs), ("out", span.outputs))
        for name, parts in (tensors or {}).items()
    }
