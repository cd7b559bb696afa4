"""A served model beside a bare loop, and a two-step ensemble with and without CUDA IPC.

docs/gpu.md has the method. `--cpu` runs a small version on numpy, to try the harness itself.
"""

import argparse
import asyncio
import contextlib
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import redis
import uvloop
import yaml

import batchline
from batchline.repository.gpus import usable_gpus

MODELS = Path(__file__).parent / "models"
ROWS, WARM_UP_S = 32, 0.3


class Setting(NamedTuple):
    xp: Any
    synchronize: Callable[[], object]
    group: dict[str, Any]
    #: The two ways for tensors to pass between steps, each with its server's environment.
    ways: dict[str, dict[str, str]]
    #: The statistic that counts the bytes which have passed the first way.
    counter: str
    width: int = 1024
    tokens: int = 128
    batch_s: float = 0.005
    intermediate_bytes: int = 2**24

    def small(self) -> "Setting":
        return self._replace(width=128, tokens=16, intermediate_bytes=2**20)


def on_gpu() -> Setting:
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    ways = {
        "on the device": {"BATCHLINE_CUDA_IPC": "1"},
        "through the host": {"BATCHLINE_CUDA_IPC": "0"},
    }
    group = {"kind": "GPU", "gpus": [0]}
    return Setting(cupy, cupy.cuda.runtime.deviceSynchronize, group, ways, "step_bytes:device")


def on_cpu() -> Setting:
    print("The CPU, with numpy. These figures say nothing of a GPU.")
    ways = {"in shared memory": {}, "as bytes": {"BATCHLINE_SHARED_MEMORY_MB": "0"}}
    return Setting(np, lambda: None, {"kind": "CPU"}, ways, "step_bytes:shared").small()


def dense_model(setting: Setting, layers: int) -> batchline.Model:
    model = runpy.run_path(str(MODELS / "dense.py"))["Dense"]()
    sizes = {"width": setting.width, "tokens": setting.tokens, "layers": layers}
    model.config = {"parameters": {name: {"string_value": str(n)} for name, n in sizes.items()}}
    model.xp = setting.xp
    model.load()
    return model


def bare_loop(setting: Setting, model: batchline.Model, seconds: float) -> float:
    """Rows a second, on full batches that are on the device already."""
    inputs = {"X": setting.xp.ones((ROWS, setting.width), np.float32)}
    model.predict(inputs, [])
    setting.synchronize()
    start, batches = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for _ in range(10):
            model.predict(inputs, [])
        setting.synchronize()
        batches += 10
    return batches * ROWS / (time.perf_counter() - start)


def write_model(folder: Path, source: str | None, x: int, y: int, **fields: Any) -> None:
    (folder / "1").mkdir(parents=True)
    for kind, tensor, size in (("input", "X", x), ("output", "Y", y)):
        fields[kind] = [{"name": tensor, "data_type": "FP32", "dims": [size]}]
    if source:
        shutil.copy(MODELS / source, folder / "1" / "model.py")
    (folder / "config.yaml").write_text(yaml.safe_dump({"max_batch_size": 1} | fields))


@contextlib.asynccontextmanager
async def serving(root: Path, environment: dict[str, str]) -> AsyncIterator[str]:
    """Gives the server's URL. Its log is shown if anything fails."""
    command = [sys.executable, "-m", "batchline", "serve", str(root), "--gateway=0"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        server = await asyncio.create_subprocess_exec(
            *command, cwd=scratch, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log
        )
        try:
            if not (ready := (await server.stdout.readline()).split()):
                raise RuntimeError("Batchline did not start")
            yield ready[1].decode()
        except BaseException:
            log.seek(0)
            print(log.read(), file=sys.stderr)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                server.terminate()
            await server.wait()


def counters(url: str, model: str, pattern: str) -> dict[str, int]:
    """From the statistics that instances keep in Redis; see docs/wire-format.md."""
    with redis.Redis.from_url(url, decode_responses=True) as connection:
        found = connection.hscan_iter(f"{{batchline:{model}:0}}:statistics", f"*:{pattern}")
        return {name: int(count) for name, count in found}


async def closed_loop(url: str, name: str, xs: np.ndarray, ys: np.ndarray, seconds: float) -> float:
    """Requests a second, from one caller for each row of `xs`. Every answer is checked."""
    count = 0

    async def caller(x: np.ndarray, y: np.ndarray) -> None:
        nonlocal count
        while time.perf_counter() < end:
            answer = (await client.infer(name, {"X": x}))["Y"]
            if not abs(answer - y).max() < 0.01:
                raise AssertionError(f"{name} answered {answer} to {x}, and not {y}")
            count += start <= time.perf_counter() < end

    async with batchline.AsyncClient(url) as client:
        # Kernels are compiled and buffers are allocated now, for full batches too.
        await asyncio.gather(*(client.infer(name, {"X": x}) for x in xs[:, None]))
        start = time.perf_counter() + WARM_UP_S
        end = start + seconds
        await asyncio.gather(*map(caller, xs[:, None], ys[:, None]))
    return count / seconds


def show_round(**rates: float) -> list[float]:
    """At once, so that a run which is cut off still leaves figures."""
    print("  a round:", ", ".join(f"{name} {rate:,.0f}/s" for name, rate in rates.items()))
    return list(rates.values())


async def compare_model(root: Path, setting: Setting, rounds: int, seconds: float) -> None:
    layers = 4
    for _ in range(3):  # The cost is not quite in proportion to the layers.
        batch_s = ROWS / bare_loop(setting, dense_model(setting, layers), seconds / 10)
        layers = max(1, round(layers * setting.batch_s / batch_s))
    model = dense_model(setting, layers)
    xs = np.random.default_rng(1).random((4 * ROWS, setting.width), np.float32)
    ys = np.array(model.predict({"X": setting.xp.asarray(xs)}, [])["Y"].tolist(), np.float32)
    fields = model.config | {
        "max_batch_size": ROWS,
        "dynamic_batching": {"max_queue_delay_microseconds": 2000},
        "instance_group": [setting.group],
    }
    write_model(root / "dense", "dense.py", setting.width, setting.width, **fields)

    print(f"A model of {layers} layers, in batches of {ROWS} rows")
    async with serving(root, {}) as url:
        measured = [
            show_round(
                bare=bare_loop(setting, model, seconds),
                served=await closed_loop(url, "dense", xs, ys, seconds),
            )
            for _ in range(rounds)
        ]
        batches = counters(url, "dense", "batches:*")
    bare, served = map(statistics.median, zip(*measured, strict=True))
    full = sum(count for name, count in batches.items() if name.endswith(f":{ROWS}"))
    print(f"  a bare loop: {bare:,.0f} rows/s, {1000 * ROWS / bare:.1f} ms for a batch")
    print(f"  served: {served:,.0f} rows/s, with {full} of {sum(batches.values())} batches full")
    print(f"  served / bare loop: {served / bare:.2f} (goal: 0.9)")


async def compare_ensemble(root: Path, setting: Setting, rounds: int, seconds: float) -> None:
    wide = setting.intermediate_bytes // 4
    write_model(root / "widen", "wide.py", 1, wide, instance_group=[setting.group])
    write_model(root / "narrow", "wide.py", wide, 1, instance_group=[setting.group])
    steps = [
        {"model_name": "widen", "input_map": {"X": "X"}, "output_map": {"Y": "wide"}},
        {"model_name": "narrow", "input_map": {"X": "wide"}, "output_map": {"Y": "Y"}},
    ]
    write_model(root / "chain", None, 1, 1, ensemble_scheduling={"step": steps})
    xs = np.arange(8, dtype=np.float32)[:, None]

    print(f"Two steps, with a tensor of {setting.intermediate_bytes >> 10:,} KB between them")
    near, far = setting.ways
    async with serving(root, setting.ways[near]) as one, serving(root, setting.ways[far]) as other:
        measured = []
        for _ in range(rounds):
            rates = {
                way: await closed_loop(url, "chain", xs, xs + 2, seconds)
                for way, url in ((near, one), (far, other))
            }
            measured.append(show_round(**rates))
        passed = counters(one, "widen", "step_bytes:*")
    kept, copied = map(statistics.median, zip(*measured, strict=True))
    # A tensor falls back to another way in silence, and the ratio would then compare nothing.
    share = sum(n for name, n in passed.items() if name.endswith(setting.counter))
    share /= sum(passed.values())
    print(f"  {far}: {copied:,.0f} requests/s")
    print(f"  {near}: {kept:,.0f} requests/s, with {share:.0%} of the tensors passing that way")
    print(f"  {near} / {far}: {kept / copied:.2f} (goal: 2)")


def main() -> None:
    comparisons = {"model": compare_model, "ensemble": compare_ensemble}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=comparisons)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--small", action="store_true", help="the sizes of --cpu, with CuPy")
    parser.add_argument("--batch-ms", type=float, help="how long the model computes")
    parser.add_argument("--tensor-kb", type=int, help="the size of the tensor between the steps")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    if not (options.cpu or usable_gpus().number):
        print(f"The GPU benchmark is skipped: {usable_gpus().reason}")
        return
    setting = on_cpu() if options.cpu else on_gpu()
    setting = setting.small() if options.small else setting
    if options.batch_ms is not None:
        setting = setting._replace(batch_s=options.batch_ms / 1000)
    if options.tensor_kb:
        setting = setting._replace(intermediate_bytes=options.tensor_kb * 2**10)
    for name, compare in comparisons.items():
        if options.only in (None, name):
            with tempfile.TemporaryDirectory() as root:
                uvloop.run(compare(Path(root), setting, options.rounds, options.seconds))


if __name__ == "__main__":
    main()
