"""Triton's error classes, and the mapping between its error codes and Batchline's errors."""

from ....core import errors
from .text import as_text


class TritonModelException(Exception):
    """Raised from `execute`, it fails the request as any other exception does."""

    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(as_text(message)), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def __str__(self) -> str:
        return self._message


_CODES: dict[type[errors.BatchlineError], int] = {
    errors.NotFound: TritonError.NOT_FOUND,
    errors.InvalidRequest: TritonError.INVALID_ARG,
    errors.Overloaded: TritonError.UNAVAILABLE,
    errors.DeadlineExceeded: TritonError.UNAVAILABLE,
    errors.Unavailable: TritonError.UNAVAILABLE,
    errors.Unsupported: TritonError.UNSUPPORTED,
    errors.Cancelled: TritonError.CANCELLED,
}
#: The reverse of `_CODES`. Where classes share a code the last wins, so list the most general last.
_KINDS = {code: kind for kind, code in _CODES.items()}
_KINDS[TritonError.ALREADY_EXISTS] = errors.InvalidRequest


def from_triton(error: TritonError) -> errors.BatchlineError:
    return _KINDS.get(error.code(), errors.ModelError)(error.message())


def to_triton(error: errors.BatchlineError) -> TritonError:
    return TritonError(str(error), _CODES.get(type(error), TritonError.INTERNAL))
