"""Notices the models whose steps a coordinator has had no way to run for some time."""

from collections.abc import Collection, Iterable


class Absences:
    """Remembers since when each name has been missing, so that a brief absence is ignored."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self._since_s: dict[str, float] = {}

    def lasting(self, missing: Iterable[str], now_s: float) -> Collection[str]:
        """Of the names `missing` now, those that were missing in every call for `patience_s`."""
        self._since_s = {name: self._since_s.get(name, now_s) for name in missing}
        return {
            name for name, since_s in self._since_s.items() if now_s - since_s >= self._patience_s
        }
