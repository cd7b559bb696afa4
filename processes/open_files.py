"""The limit on open files, in a process that keeps one for each connection or child."""

import contextlib
import logging
import os
import resource
import threading
import time

log = logging.getLogger(__name__)

#: How long a port keeps a new connection that sends nothing.
MAX_SILENCE_S = 10.0
_CHECK_S = 0.5


def raise_file_limit() -> None:
    """Raise the soft limit to the hard one, and from then on log whenever it is reached."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports a hard limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    threading.Thread(target=_report_shortages, name="open files", daemon=True).start()


def _report_shortages() -> None:
    """Log when descriptors run out, since libuv and ZeroMQ then fail to accept in silence."""
    while True:
        while _can_open():
            time.sleep(_CHECK_S)
        log.error(
            "all %d open files are in use, so no new connection is taken until others close; "
            "raise the hard limit (ulimit -Hn)",
            resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )
        while not _can_open():
            time.sleep(_CHECK_S)
        log.info("new connections are taken again")


def _can_open() -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open(os.devnull, os.O_RDONLY))
        return True
    return False
