"""Errors in OpenAI's shape."""

import logging
from typing import Any

from ...core.errors import BatchlineError, InvalidRequest, NotFound, Unsupported
from .. import statuses
from ..http.heads import HttpRefusal
from ..http.replies import Reply, json_reply

log = logging.getLogger(__name__)


class BadParameter(InvalidRequest):
    """A request is refused for one of its parameters, which the answer names."""

    def __init__(self, param: str | None, problem: str, reason: str = "invalid_value") -> None:
        super().__init__(problem)
        self.param, self.reason = param, reason


class UnknownModel(BadParameter):
    """There is no such model, or it is not for this API."""

    def __init__(self, problem: object) -> None:
        super().__init__("model", str(problem), "model_not_found")


def describe_error(error: BaseException) -> tuple[int, dict[str, Any]]:
    """The status and the body. A fault of the gateway's is logged, and not shown to the caller."""
    param = code = None
    if isinstance(error, BadParameter):
        status = 404 if isinstance(error, UnknownModel) else 400
        message, param, code = str(error), error.param, error.reason
    elif isinstance(error, BatchlineError):
        # OpenAI's clients would repeat a request that got 501.
        status = 400 if isinstance(error, Unsupported) else statuses.http_status(error)
        message = str(error)
        code = None if isinstance(error, InvalidRequest | NotFound) else error.code.lower()
    elif isinstance(error, HttpRefusal):
        status, message = error.status, str(error)
        code = "invalid_api_key" if status == 401 else None
    else:
        log.error("an HTTP request failed", exc_info=error)
        status, message = 500, statuses.OWN_FAULT
    error.__traceback__ = error.__context__ = None  # Its frames hold the request's data.
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def openai_error_reply(error: BaseException) -> Reply:
    status, body = describe_error(error)
    return json_reply(body, status, error.headers if isinstance(error, HttpRefusal) else None)
