"""The first code of every child: ties its life to its parent's, then runs what it is there for.

    python launch.py PARENT_PID MODULE [ARGUMENT...]
    python launch.py PARENT_PID --exec PROGRAM [ARGUMENT...]

A parent that has threads cannot safely do this between fork and exec. This file is run by its
path, since importing any module of the package imports the client, which is slow.
"""

import ctypes
import gc
import importlib
import os
import runpy
import signal
import sys

_PR_SET_PDEATHSIG = 1


def _die_with(parent: int, how: signal.Signals) -> None:
    """Linux sends `how` when the parent's thread that started this process ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # The parent died before `prctl`, so no signal will come.
        sys.exit(1)


def _run_module(name: str) -> None:
    # Imports, ours and then a model's, make many objects and hardly any garbage. `settle_heap`
    # collects what there is once the process has loaded, and lowers the threshold.
    gc.set_threshold(50_000)
    importlib.import_module("batchline")
    gc.freeze()
    runpy.run_module(name, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    parent, target = int(sys.argv.pop(1)), sys.argv.pop(1)
    if target == "--exec":
        _die_with(parent, signal.SIGTERM)
        os.execv(sys.argv[1], sys.argv[1:])
    _die_with(parent, signal.SIGKILL)
    _run_module(target)
