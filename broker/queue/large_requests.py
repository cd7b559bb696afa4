"""Keeps large requests out of Lua, which copies and hashes every byte that it is given.

Plain commands append them, and the admit script then takes each entry as its own or deletes it.
All of that is one transaction, so nobody sees an entry that was not admitted.
"""

from collections.abc import Sequence
from typing import Any

from ...core.tensor import LARGE_BYTES
from .. import lua
from ..keys import ModelKeys
from .routing import Admission

#: The transaction carries the script's source, of which the part for jobs is more than half.
_ADMIT_NO_JOBS = lua.Script("admit", flags="allow-oom", without=["admit_jobs"])


def can_append_ahead(admissions: Sequence[Admission]) -> bool:
    """Whether plain commands can append all of these before the script runs.

    All must be large, since a small one would be appended later and lose its place. None may be
    of a sequence, since only the script can choose its queue.
    """
    return bool(admissions) and all(
        len(item.payload) >= LARGE_BYTES and "in_sequence" not in item.extras for item in admissions
    )


def rehearsal(keys: ModelKeys) -> list[lua.Command]:
    """Commands that change nothing, but fail if the server would refuse part of a transaction."""
    inside = ("XINFO", "GROUPS", keys.intake), ("XGROUP", "DESTROY", keys.intake, "ahead:")
    return [("MULTI",), *inside, ("DISCARD",), ("MULTI",), ("EXEC",)]


def payload_places(admissions: Sequence[Admission], arguments: Sequence[lua.Argument]) -> range:
    """The index of each payload in the admit script's arguments. Those end with three for each
    request: its queue, its payload and its extras.
    """
    return range(len(arguments) - 3 * len(admissions) + 1, len(arguments), 3)


def transaction(
    keys: ModelKeys, admissions: Sequence[Admission], arguments: Sequence[lua.Argument]
) -> list[lua.Command]:
    """The commands that append these requests and then admit them. `arguments` are the admit
    script's. In the copy that is sent, each payload is replaced by its size.
    """
    before: list[lua.Command] = []
    after: list[lua.Command] = []
    sized = list(arguments)
    for at, item in zip(payload_places(admissions, sized), admissions, strict=True):
        before.append(("XADD", item.queue, "*", "request", item.payload, "admitted", "1"))
        # A group is the one way for a script to learn an entry's id without reading it.
        before.append(("XGROUP", "CREATE", item.queue, f"ahead:{at}", "$"))
        after.append(("XGROUP", "DESTROY", item.queue, f"ahead:{at}"))
        sized[at] = len(item.payload)
    # By source: with an unknown hash only the script would fail, and the entries would stay.
    # The script may allow OOM, since a full Redis refuses the XADDs, and so the transaction.
    script = lua.ADMIT_ANYWAY if any(item.is_job for item in admissions) else _ADMIT_NO_JOBS
    return [("MULTI",), *before, script.by_source(keys.anchor, sized), *after, ("EXEC",)]


def outcome(admissions: Sequence[Admission], executed: list[Any]) -> tuple[Any, list[lua.Command]]:
    """The script's part of EXEC's reply; and if that is an error, what undoes the appending."""
    # Before the script's reply come two for each request: those of XADD and XGROUP CREATE.
    if not isinstance(reply := executed[2 * len(admissions)], Exception):
        return reply, []
    appended = zip(admissions, executed[::2], strict=False)
    return reply, [("XDEL", item.queue, entry) for item, entry in appended if type(entry) is bytes]
