"""Warns of a fault that may come again at every try, without filling the log."""

import logging
import math
import time


class Warner:
    """Logs at most one warning in each `gap_s`, and drops the rest."""

    def __init__(self, log: logging.Logger, gap_s: float = 60.0) -> None:
        self._log, self._gap_s = log, gap_s
        self._quiet_until_s = -math.inf

    def warn(self, text: str) -> None:
        if (now_s := time.monotonic()) >= self._quiet_until_s:
            self._quiet_until_s = now_s + self._gap_s
            self._log.warning("%s", text)
