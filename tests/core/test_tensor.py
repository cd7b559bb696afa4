import ml_dtypes
import numpy as np
import pytest

from batchline.core.convert import to_tensor
from batchline.core.datatypes import ITEM_SIZES, numpy_dtype
from batchline.core.tensor import Tensor, checked_tensor, from_array, join, to_array
from support import says


class OtherLibrarysScalar:
    def __array__(self, dtype=None, copy=None):
        return np.array(7, dtype)


@pytest.mark.parametrize("datatype", sorted(ITEM_SIZES.keys() - {"BYTES"}))
def test_every_numeric_datatype_survives_the_round_trip(datatype):
    array = np.array([[0, 1, 1], [1, 0, 100]]).astype(numpy_dtype(datatype))
    tensor = checked_tensor(*from_array(array))
    back = to_array(tensor)
    assert (tensor.datatype, back.dtype, back.tolist()) == (datatype, array.dtype, array.tolist())
    assert back.flags.writeable
    assert back.flags.aligned


def test_the_bytes_are_those_that_kserve_specifies():
    assert from_array(np.array([1.0], ml_dtypes.bfloat16)) == ("BF16", (1,), b"\x80\x3f")
    assert from_array(np.array([1.0], np.float16)) == ("FP16", (1,), b"\x00\x3c")
    assert from_array(np.array(["é", ""])).data == b"\x02\0\0\0\xc3\xa9\0\0\0\0"


def test_bytes_keep_their_trailing_nuls_and_text_comes_back_as_utf8():
    back = to_array(to_tensor([[b"a\0\0"], ["ü"], [b""]], "BYTES"))
    assert back.tolist() == [[b"a\0\0"], ["ü".encode()], [b""]]


def test_layout_and_byte_order_do_not_change_values():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    assert to_array(from_array(array)).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_join_concatenates_rows_or_elements():
    one, two = to_tensor([[1, 2]], "INT8"), to_tensor([[3, 4], [5, 6]], "INT8")
    assert join([one, two]).tolist() == [[1, 2], [3, 4], [5, 6]]
    assert join([one, to_tensor([[7]], "INT8")], flatten=True).tolist() == [1, 2, 7]
    assert join([to_tensor(["a"], "BYTES")] * 2).tolist() == [b"a", b"a"]


@pytest.mark.parametrize(
    ("value", "datatype", "expected"),
    [
        ([1, 2**64 - 1], "UINT64", [1, 2**64 - 1]),
        ([-128, 127], "INT8", [-128, 127]),
        ([1, 0.5, float("inf")], "FP16", [1.0, 0.5, float("inf")]),
        ([1.5], "BF16", [1.5]),
        ([ml_dtypes.bfloat16(1.5)], "BF16", [1.5]),
        ([True, 0], "BOOL", [True, False]),
        ([np.array([1, 2]), np.array([3, 4])], "INT32", [[1, 2], [3, 4]]),
        ([np.array(1), 2], "INT8", [1, 2]),
        ([[np.array(0.5)], [np.array(2)]], "FP32", [[0.5], [2.0]]),
        ([np.array("a"), np.array(b"b\0", object)], "BYTES", [b"a", b"b\0"]),
        ([OtherLibrarysScalar()], "INT32", [7]),
        ([[], []], "FP32", [[], []]),
        (7, "INT32", 7),
    ],
)
def test_lists_take_the_declared_datatype(value, datatype, expected):
    tensor = to_tensor(value, datatype)
    assert (tensor.datatype, to_array(tensor).tolist()) == (datatype, expected)


@pytest.mark.parametrize(
    ("value", "datatype", "words"),
    [
        ([300], "UINT8", ["300", "0 to 255"]),
        ([-1], "UINT64", ["-1", "UINT64"]),
        ([2**70], "INT64", ["INT64"]),
        ([2], "BOOL", ["2", "BOOL"]),
        ([1.5], "INT32", ["1.5", "integers"]),
        (["1"], "FP32", ["'1'", "numbers"]),
        ([None], "FP32", ["None"]),
        ([1e6], "FP16", ["too large", "FP16"]),
        ([10**400], "FP64", ["too large"]),
        ([[1], [2, 3]], "INT32", ["differ in length"]),
        ([np.array(1), np.array([2])], "INT32", ["differ in length"]),
        ([np.array(300)], "UINT8", ["300", "0 to 255"]),
        ([np.array(1.5)], "INT32", ["1.5", "integers"]),
        ([1.0, np.ma.array(2.0, mask=True)], "FP64", ["masked", "filled"]),
        (["a", 1], "BYTES", ["1", "bytes or str"]),
        (["\ud800"], "BYTES", ["UTF-8"]),
        (np.array([1j]), "FP32", ["complex128"]),
        (np.ma.masked_less([1.0, -1.0], 0), "FP64", ["masked", "filled"]),
        ([np.ma.masked_less([1.0, -1.0], 0)], "FP64", ["masked", "filled"]),
    ],
)
def test_a_value_that_would_change_is_refused(value, datatype, words):
    with pytest.raises(ValueError, match=r".") as caught:
        to_tensor(value, datatype)
    says(caught, *words)


def test_a_masked_array_with_nothing_masked_is_an_array():
    assert to_tensor(np.ma.masked_less([1.0], 0), "FP64") == to_tensor([1.0], "FP64")


@pytest.mark.parametrize("values", [[True, False], [1, 2], [1, 2**63], [1, 0.5], ["a"]])
def test_arrays_of_no_dimensions_get_the_datatype_that_their_values_would(values):
    assert to_tensor(list(map(np.array, values)), None) == to_tensor(values, None)


def test_an_array_is_never_cast():
    assert to_tensor(np.ones(1), "FP32") == Tensor("FP64", (1,), np.ones(1).tobytes())


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        (("FP8", (1,), b"x"), "unknown datatype"),
        (("INT32", (2,), bytes(4)), "has 4 bytes but INT32 .2. needs 8"),
        (("INT32", (2**40, 2**40), b""), "has 0 bytes"),
        (("INT32", (0, 2**62, 2**62), b""), "too large"),
        (("INT32", (-1,), b""), "-1 in its shape"),
        (("INT32", (True,), bytes(4)), "True in its shape"),
        (("INT32", (1,) * 33, bytes(4)), "at most 32"),
        (("INT8", (1,), "x"), "binary"),
        (("BYTES", (2,), b"\x01\0\0\0a"), "has 1 elements"),
        (("BYTES", (1,), b"\xff\xff\xff\xffa"), "middle of a BYTES element"),
        (("BYTES", (1,), b"\0\0\0\0\0"), "middle of a BYTES element"),
    ],
)
def test_parts_that_disagree_are_refused(parts, problem):
    with pytest.raises(ValueError, match=problem):
        checked_tensor(*parts)


def test_a_bytearray_is_one_element_of_bytes():
    tensor = to_tensor([[bytearray(b"ab")], [memoryview(b"cde")], ["f"]], "BYTES")
    assert to_array(tensor).tolist() == [[b"ab"], [b"cde"], [b"f"]]
    assert to_array(to_tensor([bytearray(b"ab")], "BYTES")).tolist() == [b"ab"]
