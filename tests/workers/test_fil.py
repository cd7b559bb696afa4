"""Forests, held to what XGBoost and LightGBM themselves answer."""

import importlib

import numpy as np
import pytest

from batchline import InvalidRequest, testing
from support import require, says
from support.models import model, tensor, write_model

X = np.random.default_rng(0).normal(size=(60, 4)).astype("f4")
LABELS = {1: X[:, 0] * 3 + X[:, 1], 2: X[:, 0] > X[:, 1], 3: X[:, :3].argmax(axis=1)}
X[::7, 1] = np.nan


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    for name in ("treelite", "xgboost", "lightgbm"):
        require(name)


def xgboost(path, classes):
    """Saves a forest, and returns its predictions. One class means regression."""
    library = importlib.import_module("xgboost")
    objective = {1: "reg:squarederror", 2: "binary:logistic", 3: "multi:softprob"}[classes]
    settings = {"objective": objective, "nthread": 1, "num_class": classes if classes > 2 else 0}
    booster = library.train(settings, library.DMatrix(X, LABELS[classes], nthread=1), 4)
    path.write_bytes(booster.save_raw("json" if path.suffix == ".json" else "ubj"))
    return booster.inplace_predict(X).reshape(len(X), -1)


def lightgbm(path, classes, **more):
    library = importlib.import_module("lightgbm")
    objective = {1: "regression", 2: "binary", 3: "multiclass"}[classes]
    settings = {"objective": objective, "num_class": classes if classes > 2 else 1}
    settings |= {"num_threads": 1, "min_data_in_leaf": 3, "verbose": -1} | more
    booster = library.train(settings, library.Dataset(X, LABELS[classes].astype("f4")), 4)
    booster.save_model(path)
    return booster.predict(X).reshape(len(X), -1)


def checkpoint(path, classes):
    treelite = importlib.import_module("treelite")
    predictions = xgboost(source := path.with_name("source.json"), classes)
    treelite.frontend.load_xgboost_model(source).serialize(path)
    return predictions


def write(root, parameters, width=1, features=4, **fields):
    """Returns the version folder."""
    tensors = [tensor("input__0", [features], "FP32")], [tensor("output__0", [width], "FP32")]
    config = model(*tensors, 64, backend="fil", parameters={"cpu_nthread": 1} | parameters)
    write_model(root, "m", config | fields, versions=())
    (root / "m" / "1").mkdir()
    return root / "m" / "1"


def answer(root):
    with testing.load(root / "m") as loaded:
        return loaded.infer({"input__0": X})["output__0"]


def test_a_forest_with_no_tensors_configured_is_served(site):
    version = write(site.repository, {"predict_proba": True}, input=[], output=[])
    p = lightgbm(version / "model.txt", 2)
    site.worker().ready()
    found = site.client.infer("m", {"input__0": X})["output__0"]
    np.testing.assert_allclose(found, np.hstack([1 - p, p]), atol=1e-6)


@pytest.mark.parametrize(
    ("model_type", "filename", "train"),
    [
        ("xgboost_json", "xgboost.json", xgboost),
        ("xgboost_ubj", "xgboost.ubj", xgboost),
        ("xgboost", "xgboost.model", xgboost),
        ("lightgbm", "model.txt", lightgbm),
        ("treelite_checkpoint", "checkpoint.tl", checkpoint),
    ],
)
def test_each_model_type_is_read_from_its_usual_file(tmp_path, model_type, filename, train):
    version = write(tmp_path, {"model_type": model_type, "output_class": False})
    if filename != "xgboost.model":
        (version / "xgboost.model").write_text("not the file that model_type asks for")
    expected = train(version / filename, 1)
    np.testing.assert_allclose(answer(tmp_path), expected, atol=1e-5)


@pytest.mark.parametrize(("filename", "train"), [("xgboost.ubj", xgboost), ("model.txt", lightgbm)])
@pytest.mark.parametrize(
    ("classes", "parameters", "width", "expect"),
    [
        (2, {"is_classifier": True}, 1, lambda p: p > 0.5),
        (2, {"output_class": True, "threshold": 0.6}, 1, lambda p: p > 0.6),
        (2, {"is_classifier": True, "predict_proba": True}, 1, lambda p: p),
        (2, {"is_classifier": True, "predict_proba": True}, 2, lambda p: np.hstack([1 - p, p])),
        (3, {"is_classifier": True}, 1, lambda p: p.argmax(axis=1, keepdims=True)),
        (3, {"output_class": True, "predict_proba": True}, 3, lambda p: p),
    ],
)
def test_a_classifier_gives_what_its_parameters_ask_for(
    tmp_path, filename, train, classes, parameters, width, expect
):
    probabilities = train(write(tmp_path, parameters, width) / filename, classes)
    np.testing.assert_allclose(answer(tmp_path), expect(probabilities).astype("f4"), atol=1e-6)


def test_two_score_columns_give_the_likelier_class_whatever_the_threshold(tmp_path):
    version = write(tmp_path, {"is_classifier": True, "threshold": 0.99})
    p = lightgbm(version / "model.txt", 2, objective="multiclass", num_class=2)
    assert 0.5 < p[:, 1].max() < 0.99
    np.testing.assert_array_equal(answer(tmp_path), p.argmax(axis=1, keepdims=True))


def test_a_model_that_does_not_batch_may_give_one_value_for_each_row(tmp_path):
    inputs = [tensor("input__0", [-1, 4], "FP32")]
    version = write(tmp_path, {}, width=-1, input=inputs, max_batch_size=0)
    expected = xgboost(version / "xgboost.json", 1)
    np.testing.assert_allclose(answer(tmp_path), expected[:, 0], atol=1e-5)
    with testing.load(tmp_path / "m") as loaded:
        assert loaded.infer({"input__0": X[:0]})["output__0"].shape == (0,)


def test_a_short_row_is_refused_and_not_taken_to_have_missing_values(tmp_path):
    xgboost(write(tmp_path, {}, features=-1) / "xgboost.json", 1)
    with testing.load(tmp_path / "m") as loaded, pytest.raises(InvalidRequest, match="4 features"):
        loaded.infer({"input__0": X[:, :3]})


@pytest.mark.parametrize(
    ("parameters", "fields", "words"),
    [
        ({}, {"features": 5, "width": 3}, ["input 'input__0' has shape [-1, 4] in the forest"]),
        ({"predict_proba": True}, {}, ["output 'output__0' has shape [-1, 3]"]),
        (
            {"model_type": "lightgbm"},
            {"default_model_filename": "xgboost.json"},
            ["cannot load", "xgboost.json", "'lightgbm'"],
        ),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(tmp_path, parameters, fields, words):
    xgboost(write(tmp_path, parameters, **fields) / "xgboost.json", 3)
    with pytest.raises(testing.ConfigError) as caught:
        answer(tmp_path)
    says(caught, *words)


def test_a_forest_that_takes_zero_for_missing_is_refused(tmp_path):
    lightgbm(write(tmp_path, {}) / "model.txt", 1, zero_as_missing=True)
    with pytest.raises(testing.ConfigError) as caught:
        answer(tmp_path)
    says(caught, "trained with zero_as_missing")


def test_a_lightgbm_file_that_lacks_its_last_trees_is_refused(tmp_path):
    path = write(tmp_path, {}) / "model.txt"
    lightgbm(path, 1)
    text = path.read_text()
    path.write_text(text[: text.index("Tree=1")])
    with pytest.raises(testing.ConfigError) as caught:
        answer(tmp_path)
    says(caught, "model.txt is cut short")
