"""Looks at where tensors go between steps."""

import contextlib
from collections import Counter
from pathlib import Path

import numpy as np

from batchline.broker.telemetry.statistics import read_statistics
from batchline.transport.arena import ArenaAddress, Region

from . import eventually


def counters(site, *models):
    return sum((read_statistics(site.broker, name)[1] for name in models), Counter())


@contextlib.contextmanager
def bytes_moved(site, **runs):
    """Yields a dict. Once each model has had so many more successes, it gets the byte counters.

    Earlier requests must be in the statistics already, so a test that uses this on a shared server
    comes first, or follows only others that use it.
    """
    moved, before = {}, counters(site, *runs)
    yield moved
    wanted = before["successes"] + sum(runs.values())
    eventually(lambda: counters(site, *runs)["successes"] >= wanted, "the statistics")
    moved |= {name: n for name, n in (counters(site, *runs) - before).items() if "bytes" in name}


def arenas(*roles):
    """Those that any process of these roles has open, by name."""
    found = {}
    for process in (process for role in roles for process in role.family()):
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    name = path.readlink().name.removeprefix("memfd:").removesuffix(" (deleted)")
                    address = ArenaAddress(name, process.pid, int(path.name))
                    if name.startswith("batchline-") and (region := Region.open(address)):
                        found[name] = region
    return found


def blocks_in_use(*roles):
    return sum(np.count_nonzero(region._generations) for region in arenas(*roles).values())
