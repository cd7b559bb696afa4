"""`batchline run` when results turn out far larger than the first ones."""

import asyncio

import numpy as np
import pytest

from batchline.cli.bulk import runner
from batchline.cli.bulk.report import ProgressReport
from batchline.cli.bulk.rows import Row, Tally
from support import eventually, says
from support.bulk import run_file, save
from support.models import model, native, tensor

SMALL_ROWS, ROWS, MIB = 100, 400, 2**20

_CONFIG = model([tensor("X", [1])], [tensor("Y", [1], "BYTES")], max_batch_size=0)
_RESULT = '{"Y": np.array([b"a" * int(inputs["X"][0])], object)}'
MODELS = {
    "whole": (_CONFIG, native(f"time.sleep(0.002); return {_RESULT}")),
    "streamed": (
        _CONFIG,
        native(f"time.sleep(0.002); yield {_RESULT}", "stream(self, inputs, request)"),
    ),
}


class GrowingModel:
    """Both ends of a window: it answers rows one at a time, and counts results until written."""

    def __init__(self, streams):
        self.streams, self.turn, self.tally = streams, asyncio.Lock(), Tally()
        self.held, self.peak, self.written = {}, 0, []

    async def answer(self, rows, on_growth):
        [row] = rows
        size = 8 * MIB if row.number >= SMALL_ROWS else 8
        try:
            for _ in range(2000 if row.number == SMALL_ROWS else 0):  # The rest wait behind it.
                await asyncio.sleep(0)
            for part in range(1, 9) if self.streams else [8]:
                async with self.turn:
                    await asyncio.sleep(0)
                self.held[row.number] = size * part // 8
                self.peak = max(self.peak, sum(self.held.values()))
                if self.streams:
                    on_growth(self.held[row.number])
        except asyncio.CancelledError:
            self.held.pop(row.number, None)
            raise
        row.outputs = {"Y": np.broadcast_to(np.uint8(0), size)}

    def write(self, row):
        self.written.append((row.number, self.held.pop(row.number) == row.outputs["Y"].nbytes))

    def flush(self):
        pass


@pytest.mark.parametrize("streams", [False, True])
def test_results_that_grow_stay_within_the_bound(streams):
    ends = GrowingModel(streams)
    parcels = (runner.RowParcel([Row(number, "", None)], 0) for number in range(ROWS))
    asyncio.run(runner.RowWindow(ends, ends, ProgressReport(), 512).run(parcels))
    assert ends.written == [(number, True) for number in range(ROWS)]
    assert 48 * MIB < ends.peak <= 104 * MIB


@pytest.mark.parametrize("name", MODELS)
def test_rows_that_were_withdrawn_are_written_once_and_in_order(
    served, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(runner, "_WINDOW_BYTES", 40_000)
    monkeypatch.setattr(runner, "_WITHDRAW_BYTES", 60_000)
    sizes = [1] * 40 + list(range(10_000, 10_060))
    done = run_file(served, name, save(tmp_path / "in.txt", "\n".join(map(str, sizes))))
    assert (done.status, [str(value).count("a") for value in done.column("Y")]) == (0, sizes)


def test_a_priority_that_the_model_does_not_have_is_named(served, tmp_path):
    done = run_file(served, "whole", save(tmp_path / "in.txt", "1"), "--priority", 2)
    assert (done.status, done.column("Y")) == (0, [["a"]])
    says(done.said, "--priority has no effect")


def test_a_run_may_name_its_tenant(served, tmp_path):
    rows = save(tmp_path / "in.txt", "1")
    says(run_file(served, "whole", rows, "--tenant", "a b").said, "--tenant")
    run_file(served, "whole", rows, "--tenant", "backfill")
    counters = served.keys("whole").statistics
    eventually(lambda: any(b"backfill" in name for name in served.redis.hkeys(counters)))
