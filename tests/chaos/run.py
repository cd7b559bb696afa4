"""One run: traffic goes on until every fault has been inflicted and enough has been sent."""

import asyncio
import itertools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

from batchline.core import cohorts

from .checker import check
from .fleet import LEASE_S
from .traffic import QUIET_S, Traffic


class Verdict(NamedTuple):
    calls: list
    faults: list
    #: For each way of breaking a promise, what did.
    found: dict
    #: How many calls ended with an `Unavailable` that the promises allow.
    excused: int


def plan(seed, faults):
    """Faults without end: every kind once, in a random order, and so on."""
    chance = random.Random(seed)
    return itertools.chain.from_iterable(
        chance.sample(faults, len(faults)) for _ in itertools.count()
    )


def run(fleet, faults, *, seed, requests=0, least_faults=None, brief=False):
    """Faults joined by ` + ` come at once.

    A `brief` run eases its traffic while a role starts, and then waits only until that is back.
    """
    chance, inflicted, fault_times = random.Random(seed), [], []
    traffic = Traffic(fleet, random.Random(seed))

    def inflict():
        for fault in faults:
            if (
                least_faults is not None
                and len(inflicted) >= least_faults
                and len(traffic.calls) >= requests
            ):
                break
            time.sleep(QUIET_S if brief else chance.uniform(0.3, 1.2))
            print(f"{time.strftime('%X')} after {len(traffic.calls):>7,} requests: {fault}")
            started_s = time.monotonic()
            with ThreadPoolExecutor() as hands:
                list(hands.map(lambda one: fleet.inflict(one, chance), fault.split(" + ")))
            # It can take a lease, and a restart, before its effects reach a sequence's caller.
            fault_times.append((started_s, time.monotonic() + 3 * LEASE_S))
            inflicted.append(fault)
        time.sleep(0.5)

    # The models sleep so that faults find them at work, and must pass for light ones even so.
    with mock.patch.object(cohorts, "LIGHT_S", math.inf), ThreadPoolExecutor(1) as pool:
        nemesis = pool.submit(inflict)
        asyncio.run(traffic.run(nemesis.done, is_quiet=lambda: brief and fleet.starting))
        nemesis.result()
    complaints = traffic.complaints + fleet.complaints()
    found, excused = check(traffic.calls, fleet.directory, fault_times)
    return Verdict(traffic.calls, inflicted, found | {"other complaints": complaints}, excused)
