"""The module in which Triton defines the classes of `triton_python_backend_utils`."""

# ruff: noqa: F401, F403
from triton_python_backend_utils import *  # type: ignore[import-not-found]

from batchline.workers.backends.triton.metrics import Metric
from batchline.workers.backends.triton.responses import ResponseIterator
from batchline.workers.backends.triton.senders import ResponseSender as InferenceResponseSender
