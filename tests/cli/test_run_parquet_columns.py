"""How a Parquet column's type and shape become an input's."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from support.bulk_sources import VECTORS, inputs_of, parquet
from support.bulk_sources import source as source
from support.models import config_of, tensor


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.float64(), 2)), [[1, 2], [3, 4]]),
        (pa.array([[1], [2, 3], []], pa.large_list(pa.uint8())), [[1], [2, 3], []]),
        (pa.array([[1], None, [2, None]]), [[1], "has no value", "holds None"]),
        (pa.array([1, 2**40, 3]), [[1], "does not fit INT32", [3]]),
        (pa.array([[1.0], [1.5]]), [[1], "does not fit INT32"]),
        (pa.array(["1", "[2, 3]"]).dictionary_encode(), [[1], [2, 3]]),
        (pa.array([[decimal.Decimal("2.00")]]), [[2]]),
        (pa.array([datetime.date(2024, 1, 2)]), ["takes integers"]),
    ],
    ids=range(8),
)
def test_parquets_types_are_converted_and_a_bad_value_fails_alone(source, column, expected):
    found = inputs_of(source("t.parquet", parquet({"X": column}), VECTORS))
    for row, wanted in zip(found, expected, strict=True):
        assert wanted in row if isinstance(wanted, str) else row == [wanted]


@pytest.mark.parametrize("gap", [[], [None]], ids=["whole", "with a null"])
@pytest.mark.parametrize("order", [None, [0, 2, 1], [2, 0, 1]], ids=str)
def test_a_tensor_column_has_its_shape_and_its_order_of_dimensions(source, order, gap):
    stored = np.arange(48).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=order)
    flat = pa.array(stored.reshape(2, -1).tolist() + gap, kind.storage_type)
    column = pa.ExtensionArray.from_storage(kind, flat)
    config = config_of(inputs=[tensor("X", [-1, -1, -1], "INT32")])
    opened = source("t.parquet", parquet({"X": column}), config, keep=["X"])
    expected = [[row.transpose(order or [0, 1, 2]).tolist()] for row in stored]
    assert inputs_of(opened) == expected + ["index 2: input 'X' has no value"] * len(gap)
    assert list(opened.kept_from(0)) == expected + [[None]] * len(gap)


@pytest.mark.parametrize("order", [None, [0, 1]], ids=str)
def test_a_tensor_column_fills_an_input_that_is_flat(source, order):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 2], permutation=order)
    column = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2, 3, 4]], kind.storage_type))
    assert inputs_of(source("t.parquet", parquet({"X": column}), VECTORS)) == [[[1, 2, 3, 4]]]


def test_a_tensor_column_keeps_its_shape_in_an_input_with_more_dimensions(source):
    kind = pa.fixed_shape_tensor(pa.int64(), [2, 2])
    column = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2, 3, 4]], kind.storage_type))
    config = config_of(inputs=[tensor("X", [1, -1, -1], "INT32")])
    assert inputs_of(source("t.parquet", parquet({"X": column}), config)) == [[[[[1, 2], [3, 4]]]]]


@pytest.mark.parametrize(("shape", "dims"), [([2, 2], [2, 2, 1]), ([2, 2, 1], [2, 2])], ids=str)
def test_a_tensor_column_may_gain_or_lose_a_channel_of_one(source, shape, dims):
    kind = pa.fixed_shape_tensor(pa.int64(), shape)
    column = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2, 3, 4]], kind.storage_type))
    config = config_of(inputs=[tensor("X", dims, "INT32")])
    expected = np.reshape([1, 2, 3, 4], [1, 1, *dims]).tolist()
    assert inputs_of(source("t.parquet", parquet({"X": column}), config)) == expected


@pytest.mark.parametrize("gap", [[], [None]], ids=["whole", "with a null"])
@pytest.mark.parametrize(
    ("shape", "dims", "fitted"),
    [
        ([2, 3], [-1, 3, 1], [2, 3, 1]),
        ([2, 3], [-1, -1, 1], [2, 3, 1]),
        ([2, 3, 1], [-1, -1], [2, 3]),
    ],
    ids=str,
)
def test_a_channel_of_one_may_come_or_go_beside_sizes_that_vary(source, shape, dims, fitted, gap):
    kind = pa.fixed_shape_tensor(pa.int64(), shape)
    column = pa.ExtensionArray.from_storage(kind, pa.array([[*range(6)], *gap], kind.storage_type))
    config = config_of(inputs=[tensor("X", dims, "INT32")])
    found = inputs_of(source("t.parquet", parquet({"X": column}), config))
    assert found[0] == [np.arange(6).reshape(fitted).tolist()]


def test_columns_with_and_without_nulls_make_one_input_of_its_datatype(source):
    opened = source("t.parquet", parquet({"a": [1, 2], "b": [None, 3]}), VECTORS, ["X=a,b"])
    arrays = [opened.inputs(record.content)["X"] for record in opened.records()]
    assert [(a.tolist(), a.dtype) for a in arrays] == [([1], np.int32), ([2, 3], np.int32)]
