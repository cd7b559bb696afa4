import numpy as np
import pytest

from batchline import InvalidRequest, ModelError
from batchline.core.normalize import Normalizer
from batchline.core.outputs import reshape_output
from batchline.core.tensor import from_array, to_array
from support import says
from support.models import config_of, request_of, tensor

PAIR = Normalizer(
    config_of(
        inputs=[tensor("LEFT", [3]), tensor("RIGHT", [-1]), tensor("EXTRA", [1], optional=True)],
        outputs=["SUM", "DIFF"],
        max_batch_size=2,
    )
)
ROW = [[1, 2, 3]]


def shapes(fit):
    return {name: tensor.shape for name, tensor in fit.inputs.items()}


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"LEFT": ROW}, ["'RIGHT'", "missing"]),
        ({"LEFT": ROW, "EXTRA": [[1]]}, ["'RIGHT'", "missing"]),
        ({"LEFT": ROW, "right": ROW}, ["'right'", "did you mean 'RIGHT'"]),
        ({"LEFT": ROW, "RIGHT": np.ones((1, 3))}, ["'RIGHT'", "FP64", "INT32"]),
        ({"LEFT": [[1, 2]], "RIGHT": ROW}, ["'LEFT'", "[1, 2]", "[-1, 3]"]),
        ({"LEFT": ROW[0], "RIGHT": ROW}, ["'LEFT'", "first dimension is the batch"]),
        ({"LEFT": 1, "RIGHT": ROW}, ["'LEFT'", "shape []"]),
        ({"LEFT": ROW * 2, "RIGHT": ROW}, ["'LEFT' has 2", "'RIGHT' has 1"]),
        ({"LEFT": np.zeros((0, 3), np.int32), "RIGHT": ROW}, ["'LEFT' has 0"]),
        ({"LEFT": ROW * 3, "RIGHT": ROW * 3}, ["'LEFT'", "3 rows", "max_batch_size is 2"]),
    ],
)
def test_a_misfit_names_the_model_and_the_tensor(inputs, words):
    with pytest.raises(InvalidRequest) as caught:
        PAIR(request_of(inputs))
    says(caught, "model 'm'", *words)


def test_no_requested_outputs_means_all_of_them():
    inputs = {"LEFT": ROW, "RIGHT": ROW}
    assert PAIR(request_of(inputs)).outputs == ("SUM", "DIFF")
    assert PAIR(request_of(inputs, outputs=("DIFF", "DIFF"))).outputs == ("DIFF",)
    with pytest.raises(InvalidRequest, match="no output 'PRODUCT'"):
        PAIR(request_of(inputs, outputs=("PRODUCT",)))


def test_only_equal_row_shapes_and_equal_sets_of_inputs_may_share_a_batch():
    def key(**inputs):
        return PAIR(request_of(inputs)).batch_key

    assert key(LEFT=ROW, RIGHT=ROW) == key(RIGHT=ROW * 2, LEFT=ROW * 2)
    assert key(LEFT=ROW, RIGHT=ROW) != key(LEFT=ROW, RIGHT=[[1]])
    assert key(LEFT=ROW, RIGHT=ROW) != key(LEFT=ROW, RIGHT=ROW, EXTRA=[[1]])


def test_a_ragged_input_shares_a_batch_at_any_length():
    normalize = Normalizer(config_of(inputs=[tensor("X", allow_ragged_batch=True)]))
    assert len({normalize(request_of({"X": x})).batch_key for x in (ROW, [[1]])}) == 1


def test_zero_rows_of_unknown_width_fit_any_width():
    nothing = np.zeros((0, 0), np.int32)
    assert PAIR(request_of({"LEFT": nothing, "RIGHT": nothing})).rows == 0


def test_a_flat_list_will_do_for_dims_of_one():
    fit = PAIR(request_of({"LEFT": ROW * 2, "RIGHT": ROW * 2, "EXTRA": [5, 6]}))
    assert (fit.rows, shapes(fit)["EXTRA"]) == (2, (2, 1))


def test_a_model_that_does_not_batch_takes_shapes_as_they_are():
    normalize = Normalizer(config_of(inputs=[tensor("X", [-1, 3])], max_batch_size=0))
    fit = normalize(request_of({"X": ROW * 50}))
    assert (fit.rows, shapes(fit)) == (1, {"X": (50, 3)})


def test_a_shape_tensor_has_no_batch_dimension_and_batches_only_with_equal_values():
    normalize = Normalizer(config_of(inputs=["X", tensor("SIZE", [2], is_shape_tensor=True)]))
    small, same, large = (
        normalize(request_of({"X": ROW * 3, "SIZE": size})) for size in ([4, 4], [4, 4], [8, 8])
    )
    assert (small.rows, shapes(small)["SIZE"]) == (3, (2,))
    assert small.batch_key == same.batch_key != large.batch_key


RESHAPES = [
    ([6], [2, 3], (2, 6), (2, 2, 3)),
    ([1], [], (2, 1), (2,)),
    ([-1, 4], [-1, 2, 2], (2, 3, 4), (2, 3, 2, 2)),
    ([1, -1, 2, -1], [-1, 2, 1, -1], (2, 1, 5, 2, 7), (2, 5, 2, 1, 7)),
]


@pytest.mark.parametrize(("dims", "reshape", "outer", "inner"), RESHAPES)
def test_reshape_is_what_the_model_sees_and_dims_is_what_callers_see(dims, reshape, outer, inner):
    config = config_of(
        inputs=[tensor("X", dims, reshape={"shape": reshape})],
        outputs=[tensor("Y", dims, reshape={"shape": reshape})],
    )
    seen = Normalizer(config)(request_of({"X": np.zeros(outer, np.int32)})).inputs["X"]
    assert seen.shape == inner
    assert reshape_output(config, config.outputs["Y"], seen).shape == outer


def test_an_output_that_cannot_be_reshaped_is_the_models_fault():
    config = config_of(outputs=[tensor("Y", [6], reshape={"shape": [2, 3]})])
    with pytest.raises(ModelError, match=r"output 'Y' has shape \[1, 5\]"):
        reshape_output(config, config.outputs["Y"], from_array(np.zeros((1, 5), np.int32)))


@pytest.mark.parametrize(("asked", "level"), [(0, 2), (1, 1), (3, 3), (4, 2)])
def test_a_priority_out_of_range_means_the_default(asked, level):
    config = config_of(dynamic_batching={"priority_levels": 3, "default_priority_level": 2})
    assert Normalizer(config)(request_of({"X": ROW}, priority=asked)).level == level


def test_only_inputs_marked_as_untyped_are_converted():
    normalize = Normalizer(config_of(inputs=[tensor("X", data_type="UINT8")]))
    array = to_array(normalize(request_of({"X": [[255]]}, untyped=("X",))).inputs["X"])
    assert (array.dtype, array.tolist()) == (np.uint8, [[255]])
    with pytest.raises(InvalidRequest, match="input 'X' holds 256"):
        normalize(request_of({"X": [[256]]}, untyped=("X",)))
    with pytest.raises(InvalidRequest, match="is INT32 but must be UINT8"):
        normalize(request_of({"X": [[255]]}))
