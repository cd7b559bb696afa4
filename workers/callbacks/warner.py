"""Warns of a fault that may come again at every try, without filling the log."""

import logging
import math
import time

log = logging.getLogger(__name__)

_GAP_S = 60.0


class Warner:
    """Logs at most one warning a minute, and drops the rest."""

    def __init__(self) -> None:
        self._quiet_until_s = -math.inf

    def warn(self, text: str) -> None:
        if time.monotonic() >= self._quiet_until_s:
            self._quiet_until_s = time.monotonic() + _GAP_S
            log.warning("%s", text)
