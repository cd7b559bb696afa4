"""The errors that callers see. The class says whose fault it was and whether to try again."""

from numbers import Real
from typing import ClassVar, Self

from .names import brief

LONGEST_RETRY_AFTER_S = 24 * 3600
#: A queue timeout and a deadline have the same error code, so gateways look for this text in the
#: message. It must not change: every release writes it, and so does expire.lua.
QUEUE_TIMEOUT_PASSED = "the queue timeout passed"
#: In the message of a request that has used up its attempts by `Retry`. Nothing but this text sets
#: that error apart from any other `Unavailable`.
ATTEMPTS_SPENT = ", and max_attempts is "


class BatchlineError(Exception):
    """Base of every error that a request can end with."""

    code: ClassVar[str] = "MODEL_ERROR"
    #: The model's traceback, as text. It is kept in a failed job's record, and in no response.
    traceback = ""

    def within(self, place: str) -> Self:
        """The same error, with the place where it happened put in front."""
        error = type(self)(f"{place}: {self}")
        vars(error).update(vars(self))
        return error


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


class Retry(Exception):
    """A model raises this at a passing fault, so that the request waits and then runs again.

    `after` is the least wait in seconds. Without it, the wait doubles with each attempt.
    """

    def __init__(self, after: float | None = None) -> None:
        is_number = isinstance(after, Real) and not isinstance(after, bool)
        if after is not None and not (is_number and 0 <= after <= LONGEST_RETRY_AFTER_S):
            raise ValueError(
                f"Retry's after must be a number of seconds from 0 to {LONGEST_RETRY_AFTER_S}, "
                f"not {brief(after)}"
            )
        super().__init__()
        self.after = None if after is None else float(after)


class Postponed(Unavailable, Retry):
    """A model's `Retry` on its way to whoever holds the request's entry. If the request cannot
    wait, its caller sees an `Unavailable`.
    """

    def __init__(self, message: str, after: float | None = None, max_attempts: int = 1) -> None:
        Exception.__init__(self, message)
        self.after = after
        #: The setting of the model that raised `Retry`, which may be a step of an ensemble.
        self.max_attempts = max_attempts

    @classmethod
    def of(cls, retry: Retry, model: str, max_attempts: int) -> Self:
        """Wrap a model's `Retry`. The message names the exception that led to it, if any did."""
        cause = retry.__cause__ or (None if retry.__suppress_context__ else retry.__context__)
        why = f" after {type(cause).__name__}: {cause}" if cause else ""
        return cls(f"{model}: it raised Retry{why}", retry.after, max_attempts)

    def as_final(self, reason: str) -> Unavailable:
        """What the caller gets if the request does not run again."""
        error = Unavailable(f"{self}; {reason}")
        error.traceback = self.traceback
        return error

    def after_responses(self) -> Unavailable:
        return self.as_final("a stream that has sent responses cannot run again")


class ConfigError(Exception):
    """A repository, configuration or setting cannot be served as it is."""


#: Direct subclasses only: deeper ones inherit their code, and callers get the parent class.
_BY_CODE = {kind.code: kind for kind in BatchlineError.__subclasses__()}


def queue_timeout(model: str) -> DeadlineExceeded:
    return DeadlineExceeded(f"{model}: {QUEUE_TIMEOUT_PASSED}")


def error_from_code(code: str, message: str) -> BatchlineError:
    return _BY_CODE.get(code, ModelError)(message)
