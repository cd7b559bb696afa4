"""`make soak`: after a million requests, is memory flat, and is everything else cleared away?

It takes about a quarter of an hour, most of which is the wait for the last inbox to expire.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import batchline
from support.models import ensemble, model, native, step, write_repository
from support.processes import RedisServer, Role

_BRIEF = {"result_ttl_seconds": 5}
_COUNT = 'for y in inputs["X"][0]: yield {"Y": y.reshape(1, 1)}'
_SEQUENCES = {"oldest": {"max_candidate_sequences": 64}, "max_sequence_idle_microseconds": 10**7}
MODELS = {
    "plain": model(max_batch_size=64, dynamic_batching={}, batchline=_BRIEF),
    "chain": ensemble(step("plain", "X", "M"), step("plain", "M", "Y"), batchline=_BRIEF),
    "count": (model(batchline=_BRIEF), native(_COUNT, "stream(self, inputs, request)")),
    "stateful": model(sequence_batching=_SEQUENCES),
}
SMALL, LARGE = ({"X": np.ones((1, width), np.int32)} for width in (4, 2**17))
#: What a process may grow by, from the end of the first fifth of the run to the end of the last.
_FLAT_MB = 10
_EXPIRY_S = 660


async def send(url, numbers, total):
    """A new client each time, so that what a client leaves behind would show."""
    async with batchline.AsyncClient(url) as client:

        async def one(n):
            name = ("plain", "chain")[n % 2]
            match n % 100:
                case 0 | 1 | 2 | 3 | 4 | 5:  # Never collected.
                    await client.submit(name, SMALL)
                case 6 | 7:
                    await (await client.submit(name, SMALL)).result()
                case 8:
                    await (await client.submit(name, SMALL)).cancel()
                case 9:
                    async with client.stream("count", SMALL) as responses:
                        assert len([response async for response in responses]) == 4
                case 10:  # Left in the middle.
                    async with client.stream("count", SMALL) as responses:
                        await anext(responses)
                case 11:
                    await client.infer("stateful", SMALL, sequence_id=n, sequence_start=True)
                    await client.infer("stateful", SMALL, sequence_id=n, sequence_end=True)
                case 12 if n % 1000 == 12:
                    await client.infer("chain", LARGE)
                case _:
                    await client.infer(name, SMALL)

        async def caller():
            while (n := next(numbers)) < total:
                await one(n)

        await asyncio.gather(*(caller() for _ in range(128)))


def memory_mb(server):
    serve, *children = server.family()
    processes = {"client": psutil.Process(), "serve": serve} | {
        p.cmdline()[-1]: p for p in children
    }
    return {name: process.memory_info().rss / 2**20 for name, process in processes.items()}


def footprint(redis):
    """Each key with its number of elements, and what is in /dev/shm."""
    sizes = {b"stream": redis.xlen, b"hash": redis.hlen, b"set": redis.scard, b"zset": redis.zcard}
    keys = {key.decode(): sizes.get(redis.type(key), lambda _: 1)(key) for key in redis.scan_iter()}
    counters = {key for key in keys if key.endswith(":statistics")}  # One for each model, for good.
    return {key: keys[key] for key in keys.keys() - counters}, sorted(Path("/dev/shm").iterdir())


def main(directory, total):
    redis = RedisServer(directory)
    server = Role(
        ["serve", write_repository(directory / "models", MODELS), "--redis", redis.url], directory
    )
    try:
        server.ready()
        time.sleep(1)
        baseline, readings = footprint(redis.connection), []
        for fifth in range(1, 6):
            asyncio.run(
                send(redis.url, itertools.count(total * (fifth - 1) // 5), total * fifth // 5)
            )
            readings.append(memory_mb(server))
            print(
                f"{total * fifth // 5:>9,} requests:",
                *(f"{n} {mb:.0f} MB" for n, mb in readings[-1].items()),
                sep="  ",
                flush=True,
            )
        growth = max(readings[-1][name] - readings[0][name] for name in readings[0])
        print(f"the most that a process grew after the first reading: {growth:.1f} MB")

        started = time.monotonic()
        while (
            now := footprint(redis.connection)
        ) != baseline and time.monotonic() - started < _EXPIRY_S:
            time.sleep(5)
        print(
            f"Redis keys: {len(baseline[0])} before, {len(now[0])} after "
            f"{time.monotonic() - started:.0f} s"
        )
        print(f"files in /dev/shm: {len(baseline[1])} before, {len(now[1])} after")
        if now != baseline:
            print("left over:", list(now[0].items() - baseline[0].items())[:20])
        return growth < _FLAT_MB and now == baseline
    finally:
        server.kill()
        redis.stop()


parser = argparse.ArgumentParser(prog="make soak ARGS=")
parser.add_argument("--requests", type=int, default=1_000_000)
with tempfile.TemporaryDirectory(prefix="soak-") as folder:
    sys.exit(not main(Path(folder), parser.parse_args().requests))
