"""How much `batchline run` fetches and holds to read a file of arrays."""

import tracemalloc

import numpy as np
import pytest

from batchline.cli.bulk import arrays, origins
from batchline.cli.bulk.arrays import ArrayFile
from batchline.cli.bulk.columns import Columns
from batchline.cli.bulk.numbers import Notation
from batchline.cli.bulk.origins import LocalOrigin, _RangedFile
from batchline.cli.bulk.sources import ReadOptions, open_source
from support.bulk import saved
from support.models import config_of, tensor

VECTORS = config_of(inputs=[tensor("X", [-1], "FP32")])


def bytes_fetched(content, inputs=()):
    """To read all rows of a .npy as from a bucket. Also returns those rows."""
    sizes = []

    def fetch(start, end):
        sizes.append(end - start)
        return content[start:end]

    file = _RangedFile("t.npy", len(content), fetch)
    source = ArrayFile(file, Columns(VECTORS, inputs), Notation(), archive=False)
    rows = [source.inputs(record.content)["X"] for record in source.records()]
    return sum(sizes), rows


def test_an_array_is_read_once_for_all_of_its_fields():
    grid = np.arange(2000, dtype=np.float32).reshape(40, 50)
    content = saved(np.save, np.rec.fromarrays(grid.T))
    fetched, rows = bytes_fetched(content, ["X=f0..f49"])
    assert np.array_equal(rows, grid)
    assert fetched <= 3 * len(content)


def test_an_array_that_is_stored_by_column_is_not_fetched_for_each_block(monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**12)
    monkeypatch.setattr(origins, "_READ_AHEAD_BYTES", 2**12)
    grid = np.arange(20_000, dtype=np.float32).reshape(400, 50)
    content = saved(np.save, np.asfortranarray(grid))
    fetched, rows = bytes_fetched(content)
    assert np.array_equal(rows, grid)
    assert fetched < 2 * len(content)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("name", "how"), [("t.npy", np.save), ("t.npz", np.savez)])
def test_an_array_is_never_held_whole(tmp_path, name, how, order):
    array = np.arange(12_000_000, dtype=np.float32).reshape(12_000, 1000).copy(order)
    how(tmp_path / name, array)
    origin = LocalOrigin(tmp_path / name)
    source = open_source(origin, Columns(VECTORS, ()), ReadOptions(None, None, None, True))
    tracemalloc.start()
    try:
        corners = [(row[0], row[-1]) for _, (row,), _ in source.records()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(corners, array[:, [0, -1]])
    assert peak < array.nbytes / 2
