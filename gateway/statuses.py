"""Each error's status and message in each protocol. They follow Triton's, where it has one."""

import re

from ..client.job_options import Taken
from ..core import errors


class TooLarge(errors.InvalidRequest):
    """The request is over one of the gateway's limits."""


class UnknownEncoding(errors.InvalidRequest):
    """The request is compressed in a way that the gateway cannot expand."""


class Unauthenticated(errors.InvalidRequest):
    """The request's token is missing or wrong."""


class Forbidden(errors.InvalidRequest):
    """The request is not one that a tenant's token may make."""


#: Each error's HTTP status, and the name of its gRPC status. A subclass inherits them.
_STATUSES: dict[type[errors.BatchlineError], tuple[int, str]] = {
    errors.InvalidRequest: (400, "INVALID_ARGUMENT"),
    errors.Cancelled: (400, "CANCELLED"),
    Unauthenticated: (401, "UNAUTHENTICATED"),
    Forbidden: (403, "PERMISSION_DENIED"),
    errors.NotFound: (404, "NOT_FOUND"),
    Taken: (409, "INVALID_ARGUMENT"),
    TooLarge: (413, "RESOURCE_EXHAUSTED"),
    UnknownEncoding: (415, "INVALID_ARGUMENT"),
    errors.Unsupported: (501, "UNIMPLEMENTED"),
    errors.Overloaded: (503, "UNAVAILABLE"),
    errors.Unavailable: (503, "UNAVAILABLE"),
    errors.DeadlineExceeded: (503, "UNAVAILABLE"),
}
#: Maps a pattern in our message to Triton's message for the same error. Clients look for Triton's
#: text, often at the start, so `message` puts it before ours.
_TRITONS_WORDS: dict[type[errors.BatchlineError], dict[str, str]] = {
    errors.NotFound: {
        r"^there is no model ('[^']*')?": r"Request for unknown model: \1 is not found",
        r"^model ('[^']*') is not loaded": r"Request for unknown model: \1 is not found",
        r"^\w+ ('[^']*'): (version \d+) is not served": (
            r"Request for unknown model: \1 \2 is not found"
        ),
    },
    errors.InvalidRequest: {
        r": there is no input ('[^']*')": r"unexpected inference input \1",
        r": there is no output ('[^']*')": r"unexpected inference output \1",
        r": input ('[^']*') has shape ": r"unexpected shape for input \1",
        r" rows but max_batch_size is (\d+)": r"inference request batch-size must be <= \1",
        r": it is stateful, so it needs a sequence_id": (
            "inference request must specify a non-zero or non-empty correlation ID"
        ),
        r"; its first request needs the START flag": (
            "inference request must specify the START flag on the first request of the sequence"
        ),
    },
    errors.Unsupported: {
        r" is decoupled; ": "this call doesn't support models with decoupled transaction policy"
    },
    errors.Overloaded: {r": the queue is full": "Exceeds maximum queue size"},
    errors.DeadlineExceeded: {f": {errors.QUEUE_TIMEOUT_PASSED}": "Request timeout expired"},
}
#: All that a caller is told of an unexpected exception.
OWN_FAULT = "the gateway failed; its log has the cause"
_INTERNAL = (500, "INTERNAL")
#: Only this much of a message is searched for the patterns, since it may quote a caller's input.
_SEARCHED_CHARACTERS = 2000


def _statuses(error: errors.BatchlineError) -> tuple[int, str]:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), _INTERNAL)


def http_status(error: errors.BatchlineError) -> int:
    return _statuses(error)[0]


def grpc_status(error: errors.BatchlineError) -> str:
    return _statuses(error)[1]


def message(error: errors.BatchlineError) -> str:
    """The text that the caller gets for an error. This also clears the error's traceback.

    A traceback's frames hold the request, and often the error too. Such a cycle would keep the
    request's data until a full garbage collection, which a gateway seldom runs.
    """
    error.__traceback__ = error.__context__ = None
    # A caller's names are quoted in errors, and may be text that UTF-8 cannot encode.
    text = str(error).encode(errors="backslashreplace").decode()
    for pattern, words in _TRITONS_WORDS.get(type(error), {}).items():
        if found := re.search(pattern, text[:_SEARCHED_CHARACTERS]):
            return f"{found.expand(words)}: {text}"
    return text
