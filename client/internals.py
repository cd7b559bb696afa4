"""What Batchline's own roles may reach inside a client. None of this is public."""

from ..broker.connection.async_client import AsyncRedisClient
from ..core.messages import Result
from .aio import AsyncClient
from .job_board import JobBoard
from .response import Response


def job_board(client: AsyncClient, model: str) -> JobBoard:
    """The client's dealings with one model: its jobs, and through `channel` its other requests."""
    return client._board(model)


def redis_of(client: AsyncClient) -> AsyncRedisClient:
    """The client's connections, for records that belong to no model."""
    return client._broker


def expect_outages(client: AsyncClient, timeout_s: float) -> None:
    """For a process that has reached this Redis by other means, and can wait this long for it."""
    client._broker.expect_outages(timeout_s)


def result_of(response: Response) -> Result:
    """The response as it travelled, with its tensors as bytes."""
    return response._result
