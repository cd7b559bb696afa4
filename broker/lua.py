"""Loads the Lua scripts in `scripts/`. Each names its keys and arguments at its top.

A script's first line is its `#!lua` shebang, and a line `-- include: a b` stands for the files
`lib/a.lua` and `lib/b.lua`. Other lines of comment are sent empty, which keeps the numbers of the
lines that Redis names in an error.
"""

import functools
import hashlib
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

Argument: TypeAlias = str | bytes | int | float
Command: TypeAlias = tuple[Argument, ...]

#: What a script that bounds its work per call returns if it has more to do right away.
CALL_AGAIN = 0

_FOLDER = Path(__file__).parent / "scripts"
#: By name, such as "admit" or "lib/shared". All are read at the start: by a script's first use, the
#: process may be out of open files, or an upgrade may have replaced the script.
_TEXTS = {
    path.relative_to(_FOLDER).with_suffix("").as_posix(): path.read_text()
    for path in _FOLDER.rglob("*.lua")
}
_INCLUDE = re.compile(r"^ *-- include: (.*)$", re.MULTILINE)
_INDENT_AND_COMMENT = re.compile(r"^ *(--.*)?", re.MULTILINE)


class Script:
    """One script's source, and the commands that run it."""

    def __init__(self, name: str, *, flags: str = "", without: Collection[str] = ()) -> None:
        """`flags` are added to the shebang, which must then have none of its own. `without` names
        files of `lib/` to leave out, for callers that never reach them.
        """
        self._name, self._flags, self._without = name, flags, without

    @functools.cached_property
    def source(self) -> str:
        shebang, _, body = _TEXTS[self._name].partition("\n")
        body = _with_includes(body, set(self._without))
        flags = f" flags={self._flags}" if self._flags else ""
        return f"{shebang}{flags}\n" + _INDENT_AND_COMMENT.sub("", _TEXTS["lib/migration"] + body)

    @functools.cached_property
    def _sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def by_hash(self, keys: Sequence[str], arguments: Sequence[Argument]) -> Command:
        return ("EVALSHA", self._sha, len(keys), *keys, *arguments)

    def by_source(self, keys: Sequence[str], arguments: Sequence[Argument]) -> Command:
        """For when Redis may not know the hash. Redis caches the script as it runs it."""
        return ("EVAL", self.source, len(keys), *keys, *arguments)


def _with_includes(text: str, included: set[str]) -> str:
    """Replaces each `include` line by those files of `scripts/lib` that are not in yet.

    A script defines all of its functions anew at each call. So the busy ones include what few
    requests need inside a function, which they call once they meet such a request.
    """

    def library(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        return _with_includes(_TEXTS[f"lib/{name}"], included)

    return _INCLUDE.sub(lambda line: "".join(map(library, line[1].split())), text)


# A script that only one module runs may be named there instead.
ADMIT = Script("admit")
#: For what a full Redis must still take: parts of work that has begun, and repeated calls.
ADMIT_ANYWAY = Script("admit", flags="allow-oom")
BACKLOG = Script("backlog")
BURY = Script("bury")
CACHE = Script("cache")
CANCEL_JOB = Script("cancel_job")
CLAIM_DUTY = Script("claim_duty")
COMMIT = Script("commit")
COUNT = Script("count")
DEMAND = Script("demand")
EXPIRE = Script("expire")
FORGET_JOB = Script("forget_job")
GROUP = Script("group")
JOIN_SEQUENCE = Script("join_sequence")
MOVE = Script("move")
NOTIFY = Script("notify")
OPEN = Script("open")
REGISTER = Script("register")
RELEASE_SEQUENCE = Script("release_sequence")
RENEW = Script("renew")
RETIRE = Script("retire")
SPEND = Script("spend")
START = Script("start")
TAKE = Script("take")
WITHDRAW = Script("withdraw")
