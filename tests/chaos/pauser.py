"""The `sitecustomize` of the fleet's processes: it pauses their threads, one by one.

A signal stops a whole process. Here a thread sleeps at the start of some function, with whatever
locks it holds, while the others run on. Short pauses come all the time, and long ones by order.
`pauses.py` is the other end.
"""

import atexit
import contextlib
import json
import os
import random
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(__file__).parent
ROLE, SEED = os.environ["CHAOS_ROLE"], os.environ["CHAOS_SEED"]
os.environ["CHAOS_ROLE"] = "instance"  # Only workers have children.

#: A thread considers a pause this often, at a call that lies up to `_MOST_CALLS` further on.
_LOOK_S, _MOST_CALLS = 0.02, 100
#: A short pause lasts from 1 ms to `_LONGEST_SHORT_MS`, which no lease notices.
_SHORT_CHANCE, _LONGEST_SHORT_MS = 0.02, 200


class Pauser:
    """Decides when one thread pauses."""

    def __init__(self):
        name = threading.current_thread().name
        self._kind = "main" if name == "MainThread" else "lease" if "lease" in name else "other"
        self._random = random.Random(f"{SEED} {name}")
        self._look_s, self._obeyed = 0.0, None

    def install(self):
        calls_left = 0

        def on_call(frame, event, argument):
            nonlocal calls_left
            calls_left -= 1
            if calls_left < 0:
                calls_left = self._random.randrange(_MOST_CALLS)
                self._look(frame)

        sys.settrace(on_call)

    def _look(self, frame):
        if time.monotonic() < self._look_s:
            return
        if pause_s := self._ordered_s() or self._short_s():
            place = f"{frame.f_code.co_filename}:{frame.f_code.co_qualname}"
            note = [ROLE, self._kind, pause_s, time.strftime("%X"), os.getpid(), place]
            with (FOLDER / "pauses.jsonl").open("a") as notes:
                notes.write(json.dumps(note) + "\n")
            time.sleep(pause_s)
        self._look_s = time.monotonic() + _LOOK_S

    def _ordered_s(self):
        with contextlib.suppress(FileNotFoundError):
            order = json.loads((FOLDER / f"{os.getpid()}.order").read_text())
            if order != self._obeyed and self._kind in order["threads"]:
                self._obeyed = order
                return self._random.uniform(*order["range_s"])
        return 0

    def _short_s(self):
        is_due = self._random.random() < _SHORT_CHANCE
        return is_due and _LONGEST_SHORT_MS ** self._random.random() / 1000


threading.settrace(lambda *_: Pauser().install())
Pauser().install()
atexit.register(sys.settrace, None)
