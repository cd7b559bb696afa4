"""One log format for every role, on standard error: lines of text, or of JSON."""

import datetime
import functools
import io
import json
import logging
import os
import sys

#: `text` or `json`. In the environment, so that a role's children have it too.
FORMAT_VARIABLE = "BATCHLINE_LOG_FORMAT"
#: Set to anything but 0 or the empty string, it has debug records written too.
VERBOSE_VARIABLE = "BATCHLINE_LOG_VERBOSE"


def configure_logging(role: str) -> None:
    """Sets up our own logger only, so the root logger stays a model's to configure.

    A record may have `request_id`, through `extra`.
    """
    _write_whole_lines()
    _drop_what_cannot_be_written()
    handler = logging.StreamHandler()
    handler.setFormatter((_Json if os.environ.get(FORMAT_VARIABLE) == "json" else _Text)(role))
    logging.captureWarnings(True)
    is_verbose = os.environ.get(VERBOSE_VARIABLE, "") not in ("", "0")
    for logger in map(logging.getLogger, ("batchline", "py.warnings")):
        logger.handlers = [handler]
        logger.setLevel(logging.DEBUG if is_verbose else logging.INFO)
        logger.propagate = False


def _write_whole_lines() -> None:
    """Buffer output by line. Unbuffered, a `print` is several writes, and another process's
    record can land between them.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


def _drop_what_cannot_be_written() -> None:
    """Keep a closed pipe, a terminal that has hung up or a full disk from failing a `print`, and
    with it a model's request.

    The streams are changed in place, since libraries may have taken hold of them already.
    """
    for stream in (sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        if isinstance(file := getattr(buffer, "raw", buffer), io.FileIO):
            file.write = functools.partial(_write_or_drop, file)  # type: ignore[method-assign]


def _write_or_drop(file: io.FileIO, data: bytes) -> int:
    try:
        return io.FileIO.write(file, data)
    except OSError:
        return len(data)


def is_json() -> bool:
    handlers = logging.getLogger("batchline").handlers
    return any(isinstance(handler.formatter, _Json) for handler in handlers)


class _Text(logging.Formatter):
    def __init__(self, role: str) -> None:
        line = "%(asctime)s %(levelname)-7s %(role)s[%(process)d] %(message)s"
        super().__init__(line, defaults={"role": role})

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = getattr(record, "request_id", None)
        return super().formatMessage(record) + (f" (request {request_id!r})" if request_id else "")

    def format(self, record: logging.LogRecord) -> str:
        """Indent further lines and escape control characters, so that text from a request
        cannot forge a log record.
        """
        lines = super().format(record).splitlines()
        return "\n    ".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


class _Json(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "role": self._role,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in fields.items() if value})
