"""`Logger`, which writes to the instance's log."""

import enum
import functools
import logging

from .text import as_text

_log = logging.getLogger("batchline.model")


class Logger:
    class LogLevel(enum.IntEnum):
        VERBOSE = logging.DEBUG
        INFO = logging.INFO
        WARNING = logging.WARNING
        ERROR = logging.ERROR

    VERBOSE, INFO, WARNING, ERROR = LogLevel

    @staticmethod
    def log(message: str, level: int = LogLevel.INFO) -> None:
        _log.log(level, "%s", as_text(message))

    log_verbose = staticmethod(functools.partial(log, level=VERBOSE))
    log_info = staticmethod(functools.partial(log, level=INFO))
    log_warn = staticmethod(functools.partial(log, level=WARNING))
    log_error = staticmethod(functools.partial(log, level=ERROR))
