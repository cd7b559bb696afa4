"""Models that report how a cohort was run, and what tests look for in Redis afterwards."""

from batchline.broker.queue.dead_letters import read_dead_letter
from support import eventually
from support.models import ensemble, step
from support.probe import INFO, probe

_BOTH = {"Y": "Y", "INFO": "INFO"}
PROBES = {
    "wide": probe(max_batch_size=16, dynamic_batching={}, batchline={"max_attempts": 2}),
    "narrow": probe(dynamic_batching={"preferred_batch_size": [2]}),
    "chain": ensemble(step("wide", "X", "M"), step("narrow", "M", _BOTH), outputs=["Y", INFO]),
}
#: What each multiplies its input by.
FACTORS = {"wide": 2, "narrow": 2, "chain": 4}


def rows(*numbers):
    return [[[number]] for number in numbers]


def left_in_redis(site):
    found = []
    for key in site.redis.scan_iter(f"*{site.namespace}*"):
        is_queue = b":queue" in key and site.redis.type(key) == b"stream"
        if key.endswith((b":load", b":settled", b":progress")) or (
            is_queue and site.redis.xlen(key)
        ):
            found.append(key)
    return found


def settle(site):
    eventually(lambda: not left_in_redis(site), "Redis to be empty")


def take_dead_letter(site, name):
    letter = read_dead_letter(site.broker, name, "-")
    assert site.redis.xlen(site.keys(name).dead) == 1
    site.redis.delete(site.keys(name).dead)
    return letter.request()
