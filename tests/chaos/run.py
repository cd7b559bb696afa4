"""One run: traffic goes on until every fault has been inflicted and enough has been sent."""

import asyncio
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

from .checker import check
from .fleet import FAULTS, LEASE_S, Fleet
from .traffic import Traffic


def plan(seed):
    """Faults without end: every kind once, in a random order, and so on."""
    chance = random.Random(seed)
    return itertools.chain.from_iterable(
        chance.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
    )


def run(
    directory, faults, *, seed, requests=0, least_faults=None, checks_ownership=True, say=print
):
    """Returns the calls, the faults inflicted, and the checker's verdict."""
    chance, inflicted, fault_times = random.Random(seed), [], []
    with (
        Fleet(directory, checks_ownership=checks_ownership) as fleet,
        ThreadPoolExecutor(1) as pool,
    ):
        traffic = Traffic(fleet.redis.url, fleet.http_port, random.Random(seed))

        def inflict():
            for fault in faults:
                if (
                    least_faults is not None
                    and len(inflicted) >= least_faults
                    and len(traffic.calls) >= requests
                ):
                    break
                time.sleep(chance.uniform(0.3, 1.2))
                say(f"{time.strftime('%X')} after {len(traffic.calls):>7,} requests: {fault}")
                started_s = time.monotonic()
                fleet.inflict(fault, chance)
                # It can take a lease, and a restart, before its effects reach a sequence's caller.
                fault_times.append((started_s, time.monotonic() + 3 * LEASE_S))
                inflicted.append(fault)
            time.sleep(0.5)

        nemesis = pool.submit(inflict)
        asyncio.run(traffic.run(is_enough=nemesis.done))
        nemesis.result()
        complaints = fleet.complaints()
    found, excused = check(traffic.calls, directory, fault_times)
    return traffic.calls, inflicted, found | {"other complaints": complaints}, excused
