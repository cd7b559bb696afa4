"""What Batchline's own roles may reach inside a client. None of this is public."""

from .aio import AsyncClient
from .jobs import JobBoard


def job_board(client: AsyncClient, model: str) -> JobBoard:
    """The client's dealings with one model: its jobs, and through `channel` its other requests."""
    return client._board(model)


def expect_outages(client: AsyncClient, timeout_s: float) -> None:
    """For a process that has reached this Redis by other means, and can wait this long for it."""
    client._broker.expect_outages(timeout_s)
