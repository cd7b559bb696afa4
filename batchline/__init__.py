"""Serve models from a queue. The names in `__all__` are public; all else is private."""

from .client.aio import AsyncClient
from .client.blocking import Client, Job
from .client.jobs import AsyncJob
from .client.response import Response
from .core.errors import (
    BatchlineError,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    ModelError,
    NotFound,
    Overloaded,
    Unavailable,
    Unsupported,
)
from .core.model import Model, ModelRequest

__all__ = [
    "AsyncClient",
    "AsyncJob",
    "BatchlineError",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "InvalidRequest",
    "Job",
    "Model",
    "ModelError",
    "ModelRequest",
    "NotFound",
    "Overloaded",
    "Response",
    "Unavailable",
    "Unsupported",
]
