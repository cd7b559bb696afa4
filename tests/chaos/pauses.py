"""Puts `pauser.py` into the fleet's processes, orders long pauses, and counts all that happened."""

import json
import shutil
import time
from pathlib import Path
from typing import NamedTuple

#: How long an order stands. A thread that sleeps through this time misses it.
_ORDER_S = 0.5


class Pause(NamedTuple):
    role: str
    #: `main`, `lease` or `other`.
    thread: str
    seconds: float
    #: These three match a pause with the roles' logs.
    clock: str
    pid: int
    function: str


class Pauses:
    """`folder` must be on the fleet's PYTHONPATH."""

    def __init__(self, folder, seed):
        self._folder, self._seed, self._started = folder, seed, 0
        #: For each kind of thread that was ordered to pause, the least time that was asked.
        self._ordered = {}
        shutil.copy(Path(__file__).with_name("pauser.py"), folder / "sitecustomize.py")
        (folder / "pauses.jsonl").touch()

    def env(self, role):
        self._started += 1
        return {"CHAOS_ROLE": role, "CHAOS_SEED": f"{self._seed} {self._started}"}

    def order(self, pids, threads, range_s):
        """Each such thread pauses once, for a time of its own. Returns when all are over."""
        order = json.dumps({"threads": threads, "range_s": range_s, "given_s": time.monotonic()})
        self._ordered |= dict.fromkeys(threads, min(range_s))
        paths = [self._folder / f"{pid}.order" for pid in pids]
        for path in paths:
            (draft := path.with_suffix(".part")).write_text(order)
            draft.rename(path)
        time.sleep(_ORDER_S)
        for path in paths:
            path.unlink()
        time.sleep(max(range_s))

    def complaints(self):
        """Threads are known by their names, so a renamed one would otherwise just never pause."""
        taken = self.taken()
        return [
            f"no {thread} thread has paused when told to"
            for thread, least_s in self._ordered.items()
            if not any(pause.thread == thread and pause.seconds >= least_s for pause in taken)
        ]

    def taken(self):
        lines = (self._folder / "pauses.jsonl").read_text().splitlines()
        return [Pause(*json.loads(line)) for line in lines]
