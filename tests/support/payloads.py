"""Payloads that are large enough for a store, and a store in a folder that a test can take away."""

import contextlib

import numpy as np

from . import PATIENCE_S, eventually

THRESHOLD = 4096


def large(first=0, length=2 * THRESHOLD):
    return np.arange(first, first + length, dtype=np.int32)[np.newaxis]


def store_flags(location):
    return ["--payload-store", location, "--payload-threshold", THRESHOLD]


def objects_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def outcome(job):
    return job.result(PATIENCE_S)["Y"]


def swept_until(served, name, condition):
    """Lets the time pass at once for which the model's objects wait for their next look."""

    def look():
        key = served.keys(name).objects
        for member in served.redis.zrange(key, 0, -1):
            served.redis.zadd(key, {member: 1}, xx=True)
        return condition()

    eventually(look, "objects to be deleted")


@contextlib.contextmanager
def away(folder):
    """As when a mount is lost. Gives the place where the folder is meanwhile."""
    hidden = folder.rename(folder.with_name(f"{folder.name}-away"))
    try:
        yield hidden
    finally:
        hidden.rename(folder)
