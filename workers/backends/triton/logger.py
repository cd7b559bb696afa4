"""`Logger`, which writes to the instance's log."""

import enum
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

    @staticmethod
    def log_verbose(message: str) -> None:
        _log.debug("%s", as_text(message))

    @staticmethod
    def log_info(message: str) -> None:
        _log.info("%s", as_text(message))

    @staticmethod
    def log_warn(message: str) -> None:
        _log.warning("%s", as_text(message))

    @staticmethod
    def log_error(message: str) -> None:
        _log.error("%s", as_text(message))
