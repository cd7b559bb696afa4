"""A GPU through the queue beside a bare loop, and an ensemble with and without CUDA IPC.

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
import uvloop
import yaml

import batchline
from batchline.repository.gpus import usable_gpus

MODELS = Path(__file__).parent / "models"
ROWS, BATCH_S, WARM_UP_S = 32, 0.005, 0.3


class Setting(NamedTuple):
    xp: Any
    synchronize: Callable[[], object]
    group: dict[str, Any]
    width: int
    tokens: int
    intermediate_bytes: int
    #: The two ways for tensors to pass between steps, each with its server's environment.
    ways: dict[str, dict[str, str]]


def on_gpu() -> Setting:
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    ways = {"on the GPU": {"BATCHLINE_CUDA_IPC": "1"}, "through host memory": {}}
    group = {"kind": "GPU", "gpus": [0]}
    return Setting(cupy, cupy.cuda.runtime.deviceSynchronize, group, 1024, 128, 2**24, ways)


def on_cpu() -> Setting:
    print("The CPU, with numpy. These figures say nothing of a GPU.")
    ways = {"in shared memory": {}, "as bytes": {"BATCHLINE_SHARED_MEMORY_MB": "0"}}
    return Setting(np, lambda: None, {"kind": "CPU"}, 128, 16, 2**20, ways)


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


def write_repository(root: Path, setting: Setting, model: batchline.Model) -> None:
    def write(name: str, source: str | None, x: int, y: int, **fields: Any) -> None:
        (root / name / "1").mkdir(parents=True)
        for kind, tensor, size in (("input", "X", x), ("output", "Y", y)):
            fields[kind] = [{"name": tensor, "data_type": "FP32", "dims": [size]}]
        if source:
            shutil.copy(MODELS / source, root / name / "1" / "model.py")
            fields["instance_group"] = [setting.group]
        (root / name / "config.yaml").write_text(yaml.safe_dump({"max_batch_size": 1} | fields))

    batching = {"max_batch_size": ROWS, "dynamic_batching": {"max_queue_delay_microseconds": 2000}}
    write("dense", "dense.py", setting.width, setting.width, **batching, **model.config)
    wide, tensors, steps = setting.intermediate_bytes // 4, ["X", "a", "b", "Y"], []
    for at, (name, x, y) in enumerate(
        [("widen", 1, wide), ("add", wide, wide), ("narrow", wide, 1)]
    ):
        write(name, "wide.py", x, y)
        maps = {"input_map": {"X": tensors[at]}, "output_map": {"Y": tensors[at + 1]}}
        steps.append({"model_name": name, **maps})
    write("chain", None, 1, 1, ensemble_scheduling={"step": steps})


@contextlib.asynccontextmanager
async def serving(root: Path, environment: dict[str, str]) -> AsyncIterator[batchline.AsyncClient]:
    command = [sys.executable, "-m", "batchline", "serve", str(root), "--gateway=0"]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        server = await asyncio.create_subprocess_exec(
            *command, cwd=scratch, env=os.environ | environment, stdout=subprocess.PIPE, stderr=log
        )
        try:
            if not (ready := (await server.stdout.readline()).split()):
                log.seek(0)
                sys.exit(f"Batchline did not start:\n{log.read()}")
            async with batchline.AsyncClient(ready[1].decode()) as client:
                yield client
        finally:
            with contextlib.suppress(ProcessLookupError):
                server.terminate()
            await server.wait()


async def closed_loop(
    client: batchline.AsyncClient, name: str, xs: np.ndarray, ys: np.ndarray, seconds: float
) -> float:
    """Requests a second, from one caller for each row of `xs`. Every answer is checked."""
    await client.infer(name, {"X": xs[:1]})  # Its kernels are compiled now.
    start = time.perf_counter() + WARM_UP_S
    end, count = start + seconds, 0

    async def caller(x: np.ndarray, y: np.ndarray) -> None:
        nonlocal count
        while time.perf_counter() < end:
            answer = (await client.infer(name, {"X": x}))["Y"]
            if not abs(answer - y).max() < 0.01:
                raise AssertionError(f"{name} answered {answer} to {x}, and not {y}")
            count += start <= time.perf_counter() < end

    await asyncio.gather(*map(caller, xs[:, None], ys[:, None]))
    return count / seconds


async def run(setting: Setting, rounds: int, seconds: float) -> None:
    layers = 4
    for _ in range(3):  # The cost is not quite in proportion to the layers.
        batch_s = ROWS / bare_loop(setting, dense_model(setting, layers), seconds / 10)
        layers = max(1, round(layers * BATCH_S / batch_s))
    model = dense_model(setting, layers)
    xs = np.random.default_rng(1).random((4 * ROWS, setting.width), np.float32)
    ys = np.array(model.predict({"X": setting.xp.asarray(xs)}, [])["Y"].tolist(), np.float32)
    seeds = np.arange(8, dtype=np.float32)[:, None]

    async with contextlib.AsyncExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_repository(root, setting, model)
        fast, slow = [
            await stack.enter_async_context(serving(root, e)) for e in setting.ways.values()
        ]
        measured = [
            (
                bare_loop(setting, model, seconds),
                await closed_loop(fast, "dense", xs, ys, seconds),
                await closed_loop(fast, "chain", seeds, seeds + 3, seconds),
                await closed_loop(slow, "chain", seeds, seeds + 3, seconds),
            )
            for _ in range(rounds)
        ]
    bare, queued, kept, copied = map(statistics.median, zip(*measured, strict=True))
    near, far = setting.ways
    print(f"\n{layers} layers, {1000 * ROWS / bare:.1f} ms for a batch of {ROWS}")
    print(f"  {'a bare loop':22}{bare:10,.0f} rows/s")
    print(f"  {'through the queue':22}{queued:10,.0f} rows/s     {queued / bare:.0%} (goal: 90%)")
    print(f"Three steps, with tensors of {setting.intermediate_bytes >> 20} MB between them")
    print(f"  {far:22}{copied:10,.0f} requests/s")
    print(f"  {near:22}{kept:10,.0f} requests/s {kept / copied:.1f}x (goal: 3x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.0)
    options = parser.parse_args()
    if not (options.cpu or usable_gpus().number):
        print(f"The GPU benchmark is skipped: {usable_gpus().reason}")
        return
    uvloop.run(run(on_cpu() if options.cpu else on_gpu(), options.rounds, options.seconds))


if __name__ == "__main__":
    main()
