"""Each error's status in each protocol. They are Triton's, where it has such an error."""

from ..core import errors


class TooLarge(errors.InvalidRequest):
    """The request is over one of the gateway's limits."""


class UnknownEncoding(errors.InvalidRequest):
    """The request is compressed in a way that the gateway cannot expand."""


_STATUSES: dict[type[errors.BatchlineError], tuple[int, str]] = {
    errors.InvalidRequest: (400, "INVALID_ARGUMENT"),
    errors.Cancelled: (400, "CANCELLED"),
    errors.NotFound: (404, "NOT_FOUND"),
    TooLarge: (413, "RESOURCE_EXHAUSTED"),
    UnknownEncoding: (415, "INVALID_ARGUMENT"),
    errors.Unsupported: (501, "UNIMPLEMENTED"),
    errors.Overloaded: (503, "UNAVAILABLE"),
    errors.Unavailable: (503, "UNAVAILABLE"),
    errors.DeadlineExceeded: (503, "UNAVAILABLE"),
}
OWN_FAULT = "the gateway failed; its log has the cause"
_INTERNAL = (500, "INTERNAL")


def http_status(error: errors.BatchlineError) -> int:
    return _STATUSES.get(type(error), _INTERNAL)[0]


def grpc_status(error: errors.BatchlineError) -> str:
    return _STATUSES.get(type(error), _INTERNAL)[1]


def message(error: errors.BatchlineError) -> str:
    """A caller's names are quoted in errors, and may be text that UTF-8 cannot encode."""
    return str(error).encode(errors="backslashreplace").decode()
