"""The module in which Triton defines the classes of `triton_python_backend_utils`."""

# ruff: noqa: F401, F403
from triton_python_backend_utils import *  # type: ignore[import-not-found]

from ..metrics import Metric
from ..responses import ResponseIterator
from ..senders import ResponseSender as InferenceResponseSender
