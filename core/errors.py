"""The errors that callers see. The class says whose fault it was and whether to try again."""

from typing import ClassVar, Self


class BatchlineError(Exception):
    """Base of every error that a request can end with."""

    code: ClassVar[str] = "MODEL_ERROR"

    def within(self, place: str) -> Self:
        """The same error, with the place where it happened put in front."""
        return type(self)(f"{place}: {self}")


class InvalidRequest(BatchlineError):
    """The request does not fit the model. Sending it again will not help."""

    code = "INVALID_REQUEST"


class NotFound(BatchlineError):
    """There is no such model, version or job."""

    code = "NOT_FOUND"


class ModelError(BatchlineError):
    """The model raised, crashed, or returned something that its configuration rules out."""

    code = "MODEL_ERROR"


class Overloaded(BatchlineError):
    """The queue is full and the request was not accepted. Try again later."""

    code = "OVERLOADED"


class DeadlineExceeded(BatchlineError):
    """The request's timeout passed before it was answered."""

    code = "DEADLINE_EXCEEDED"


class Cancelled(BatchlineError):
    """The request was cancelled."""

    code = "CANCELLED"


class Unavailable(BatchlineError):
    """Something that the request needs cannot be reached. Trying again may help."""

    code = "UNAVAILABLE"


class Unsupported(BatchlineError):
    """The request asks for something that Batchline does not do."""

    code = "UNSUPPORTED"


class Lethal(ModelError):
    """The request ended its model's process on every attempt. Callers see a `ModelError`."""


class Stranded(Unavailable):
    """This coordinator cannot reach a step's instances. The request goes back to its queue."""


class ConfigError(Exception):
    """A repository, configuration or setting cannot be served as it is."""


_BY_CODE = {kind.code: kind for kind in BatchlineError.__subclasses__()}


def error_from_code(code: str, message: str) -> BatchlineError:
    return _BY_CODE.get(code, ModelError)(message)
