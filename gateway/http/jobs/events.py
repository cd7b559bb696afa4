"""Sends what happens to a job, or to a job set, as server-sent events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from ....core.errors import BatchlineError
from ...waits import Waits
from ..exchange import Exchange
from ..json_values import dump
from ..replies import event
from .forms import Report, error_report

#: Proxies drop a connection that is silent for long.
_KEEP_ALIVE_S = 15.0


async def send_events(
    exchange: Exchange, waits: Waits, events: AsyncGenerator[bytes, None], subject: Report
) -> None:
    """An error that `events` raises becomes the last event, with the members of `subject`.

    A gateway that stops ends the stream with no last event, and its reader resumes elsewhere.
    """
    exchange.ensure_streaming()
    ticker = asyncio.create_task(_keep_alive(exchange))
    try:
        async with waits.until(None), contextlib.aclosing(events):
            try:
                async for each in events:
                    await exchange.send_piece(each)
            except BatchlineError as error:
                await exchange.send_piece(event(dump(subject | error_report(error)), kind="error"))
    finally:
        ticker.cancel()


async def _keep_alive(exchange: Exchange) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_S)
        await exchange.send_piece(b":\n\n")
