"""Loads the Lua scripts in `scripts/`. Each states its keys and arguments at its top."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

Argument: TypeAlias = str | bytes | int | float
Command: TypeAlias = tuple[Argument, ...]

_DIRECTORY = Path(__file__).parent / "scripts"
_INCLUDE = "-- include: shared.lua"


class Script:
    def __init__(self, name: str) -> None:
        source = (_DIRECTORY / f"{name}.lua").read_text()
        self.source = source.replace(_INCLUDE, (_DIRECTORY / "shared.lua").read_text())
        self._sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def by_hash(self, keys: Sequence[str], arguments: Sequence[Argument]) -> Command:
        return ("EVALSHA", self._sha, len(keys), *keys, *arguments)

    def by_source(self, keys: Sequence[str], arguments: Sequence[Argument]) -> Command:
        """For when Redis does not know the hash. It will afterwards."""
        return ("EVAL", self.source, len(keys), *keys, *arguments)


class KeyList:
    """The KEYS of a call, when its items refer to them by position."""

    def __init__(self, *fixed: str) -> None:
        self._positions = {key: position for position, key in enumerate(fixed, start=1)}

    def position(self, key: str) -> int:
        return self._positions.setdefault(key, len(self._positions) + 1)

    def keys(self) -> list[str]:
        return list(self._positions)


ABORT = Script("abort")
ADMIT = Script("admit")
BURY = Script("bury")
COMMIT = Script("commit")
COUNT = Script("count")
MOVE = Script("move")
OPEN = Script("open")
REGISTER = Script("register")
RENEW = Script("renew")
START = Script("start")
