import pytest

from batchline.workers.backends.torch_names import leaves, match_names, names_at

SLOTS = [["ids"], ["mask"], ["state"]]


@pytest.mark.parametrize(
    ("declared", "internal", "expected"),
    [
        (["mask", "ids"], [], [1, 0]),
        (["INPUT__1", "anything__0"], [], [1, 0]),
        (["b", "a"], [], [0, 1]),
        (["mask", "a__0"], [], [0, 1]),
        (["a__b__1", "c__0"], [], [0, 1]),
        (["mask"], ["START__2", "ids"], [1, 2, 0]),
        (["a", "b"], ["OLD"], [0, 1, 2]),
    ],
)
def test_tensors_go_by_name_or_else_by_index_or_else_in_order(declared, internal, expected):
    assert match_names("input", declared, internal, SLOTS) == dict(
        zip(declared + internal, expected, strict=True)
    )


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (["A__3"], "position 3, counting from 0, but the model has 3"),
        (["A__1", "B__1"], "'A__1' and 'B__1' are both at position 1"),
        (["ids", "masks"], "no input 'masks'; did you mean 'mask'"),
    ],
)
def test_names_that_do_not_fit_are_explained(declared, message):
    with pytest.raises(ValueError, match=message):
        match_names("input", declared, [], SLOTS, in_order=False)


def test_nested_values_have_tritons_names():
    found = leaves({"a": 1, "b": (2, [3], ["x", "y"])})
    assert [(names_at("RESULT", route), value) for route, value in found] == [
        (["RESULT[a]", "a"], 1),
        (["RESULT[b][0]"], 2),
        (["RESULT[b][1][0]"], 3),
        (["RESULT[b][2]"], ["x", "y"]),
    ]
