"""Triton's log and trace settings. They are checked and kept, so that its tools carry on.

They have no effect: logs follow each role's flags, and traces follow OpenTelemetry's variables.
"""

import logging
import re
from collections.abc import Mapping
from typing import Any

from ..broker.connection.client import RedisClient
from ..broker.fleet.settings import change_settings, read_settings
from ..core.errors import InvalidRequest, Unsupported
from ..core.names import brief
from ..monitoring.reports import Report
from .registry_cache import RegistryCache

log = logging.getLogger(__name__)

_LOG_DEFAULTS = {
    "log_file": "",
    "log_info": True,
    "log_warning": True,
    "log_error": True,
    "log_verbose_level": 0,
    "log_format": "default",
}
_TRACE_DEFAULTS = {
    "trace_level": ["OFF"],
    "trace_rate": "1000",
    "trace_count": "-1",
    "log_frequency": "0",
    "trace_file": "",
    "trace_mode": "triton",
}
_CHOICES = {"log_format": ("default", "ISO8601"), "trace_mode": ("triton", "opentelemetry")}
_TRACE_LEVELS = ("OFF", "TIMESTAMPS", "TENSORS")


class ToolSettings:
    """Keeps the settings in Redis. Each method applies any changes, and returns all the values."""

    def __init__(self, registry: RegistryCache) -> None:
        self._registry = registry

    async def log(self, changes: Mapping[str, Any]) -> Report:
        return await self._update(["log"], _LOG_DEFAULTS, changes)

    async def trace(self, model: str, changes: Mapping[str, Any]) -> Report:
        """A model has the server's settings, apart from those that it was given itself."""
        scopes = ["trace"]
        if model:
            scopes.append(f"trace:{(await self._registry.model(model, None)).name}")
        return await self._update(scopes, _TRACE_DEFAULTS, changes)

    async def _update(
        self, scopes: list[str], defaults: Report, changes: Mapping[str, Any]
    ) -> Report:
        """Later `scopes` override earlier ones, and the changes are made to the last."""
        known = {name: changes[name] for name in defaults if name in changes}
        for name, value in known.items():
            if name.endswith("_file"):
                raise Unsupported(f"{name} cannot be updated through a network protocol")
            if value is not None and not _is_valid(name, value, defaults[name]):
                raise InvalidRequest(f"{name} cannot be {brief(value)}")

        def update(broker: RedisClient) -> Report:
            change_settings(broker, scopes[-1], known)
            return defaults | read_settings(broker, *scopes)

        if known:
            log.warning("a client has set %s, which has no effect here", ", ".join(known))
        return await self._registry.run(update)


def _is_valid(name: str, value: Any, default: Any) -> bool:
    if type(value) is not type(default):
        return False
    if name in _CHOICES:
        return value in _CHOICES[name]
    if isinstance(value, list):
        return 0 < len(value) <= len(_TRACE_LEVELS) and all(v in _TRACE_LEVELS for v in value)
    if isinstance(value, str):
        return re.fullmatch("-1|[0-9]{1,10}", value) is not None
    return bool(0 <= value < 2**32)  # gRPC sends a number as a uint32.
