"""Opens files as `batchline run` does, and reads their rows, with no server."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.cli.bulk.columns import Columns
from batchline.cli.bulk.origins import LocalOrigin
from batchline.cli.bulk.runner import parcels
from batchline.cli.bulk.sources import ReadOptions, open_source

from .bulk import save
from .models import config_of, tensor

TEXT = tensor("TEXT", [1], "BYTES")
SHOP, WORDS = config_of(inputs=[TEXT, tensor("PRICE", [1], "FP64")]), config_of(inputs=[TEXT])
VECTORS = config_of(inputs=[tensor("X", [-1], "INT32")])


def parquet(table, **options):
    pq.write_table(pa.table(table), file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def source(tmp_path):
    def source(name, content, config=SHOP, inputs=(), keep=(), **flags):
        """`content` is a file's, or maps names to the contents of several."""
        for each, data in content.items() if isinstance(content, dict) else [(name, content)]:
            (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
            save(tmp_path / each, data)
        unset = {"format": None, "encoding": None, "decimal": None, "has_header": True}
        columns = Columns(config, inputs, keep)
        return open_source(LocalOrigin(tmp_path / name), columns, ReadOptions(**unset | flags))

    return source


def inputs_of(source, first=0):
    rows = [parcel.rows[0] for parcel in parcels(source, source.records_from(first), first, 1)]
    return [row.error or [row.inputs[n].tolist() for n in sorted(row.inputs)[::-1]] for row in rows]
