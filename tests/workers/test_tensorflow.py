"""SavedModels, held to what TensorFlow itself answers. Importing it is slow, so one is served."""

import importlib

import numpy as np
import pytest

from batchline import InvalidRequest, testing
from support import require, says
from support.models import model, tensor, write_model

X = np.random.default_rng(0).normal(size=(3, 3)).astype("f4")
WORDS = np.array([[b"cat"], [b"\xff\x00"], [b"dog"]], object)


@pytest.fixture(scope="module")
def tf():
    require("tensorflow")
    return importlib.import_module("tensorflow")


@pytest.fixture(scope="module")
def saved(tf, tmp_path_factory):
    """A SavedModel with a variable, a table that needs initialising, and two signatures."""
    module = tf.Module()
    module.weights = tf.Variable(np.random.default_rng(1).normal(size=(3, 2)).astype("f4"))
    entries = tf.lookup.KeyValueTensorInitializer(["cat", "dog"], [7, 9])
    module.table = tf.lookup.StaticHashTable(entries, -1)

    def rows(x, word):
        return {"y": tf.tanh(x @ module.weights), "id": module.table[word], "twice": word + word}

    def scalars(n):
        return {"total": n * tf.reduce_sum(module.weights), "text": tf.constant(b"a\x00")}

    specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1], tf.string)
    signatures = {
        "serving_default": tf.function(rows).get_concrete_function(*specs),
        "scalars": tf.function(scalars).get_concrete_function(tf.TensorSpec([])),
    }
    tf.saved_model.save(module, path := str(tmp_path_factory.mktemp("saved")), signatures)
    return path


def write(root, saved, config=None):
    (root / "m" / "1").mkdir(parents=True)
    (root / "m" / "1" / "model.savedmodel").symlink_to(saved)
    if config:
        write_model(root, "m", config, versions=())
    return root / "m"


def config(**fields):
    inputs = [tensor("x", [3], "FP32"), tensor("word", [1], "BYTES")]
    usual = model(inputs, [tensor("y", [2], "FP32")], backend="", platform="tensorflow_savedmodel")
    return usual | fields


def own_answer(tf, saved, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(saved)
    outputs = loaded.signatures[signature](**{n: tf.constant(v) for n, v in inputs.items()})
    return {name: value.numpy() for name, value in outputs.items()}


def test_a_saved_model_is_served(tf, saved, site):
    write(site.repository, saved, config(parameters={"TF_NUM_INTRA_THREADS": 1}))
    site.worker().ready()
    answer = site.client.infer("m", {"x": X, "word": WORDS})["y"]
    np.testing.assert_allclose(answer, own_answer(tf, saved, x=X, word=WORDS)["y"], rtol=1e-5)


def test_with_no_configuration_it_batches_and_has_every_output(tf, saved, tmp_path):
    requests = [{"x": X[rows], "word": WORDS[rows]} for rows in (slice(1), slice(1, 3))]
    with testing.load(write(tmp_path, saved)) as loaded:
        with pytest.raises(InvalidRequest, match="max_batch_size"):
            loaded.infer({"x": X[[0] * 5], "word": WORDS[[0] * 5]})
        answers = loaded.infer_batch(requests)
    for request, answer in zip(requests, answers, strict=True):
        expected = own_answer(tf, saved, **request)
        np.testing.assert_allclose(answer["y"], expected["y"], rtol=1e-5)
        assert answer["id"].tolist() == expected["id"].tolist()
        assert answer["twice"].tolist() == expected["twice"].tolist()


def test_a_parameter_chooses_the_signature_whose_scalars_have_dims_of_one(tf, saved, tmp_path):
    tensors = [tensor("n", [1], "FP32")], [tensor("total", [1], "FP32"), {"name": "text"}]
    fields = {"backend": "tensorflow", "parameters": {"TF_SIGNATURE_DEF": "scalars"}}
    with testing.load(write(tmp_path, saved, model(*tensors, 0, **fields))) as loaded:
        answer = loaded.infer({"n": [2.0]})
    expected = own_answer(tf, saved, "scalars", n=2.0)
    assert answer["total"].tolist() == [pytest.approx(expected["total"])]
    assert answer["text"].tolist() == [expected["text"]]


def test_a_tag_chooses_the_graph_of_a_model_in_the_first_versions_format(tf, tmp_path):
    v1 = tf.compat.v1
    builder = v1.saved_model.Builder(str(tmp_path / "saved"))
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder("float32", [None, 3])
        factor = v1.Variable(3.0)
        session.run(factor.initializer)
        graphs = {"serve": x * factor, "other": x + factor}
        only = {
            tag: {"predict": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
            for tag, y in graphs.items()
        }
        builder.add_meta_graph_and_variables(session, ["serve"], only["serve"])
        builder.add_meta_graph(["other"], only["other"])
        expected = session.run(graphs["other"], {x: X})
    builder.save()
    fields = {"backend": "tensorflow", "parameters": {"TF_GRAPH_TAG": "other"}}
    with testing.load(write(tmp_path, tmp_path / "saved", fields)) as loaded:
        np.testing.assert_array_equal(loaded.infer({"x": X})["y"], expected)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"parameters": {"TF_SIGNATURE_DEF": "scalar"}}, ["no signature 'scalar'", "'scalars'"]),
        ({"parameters": {"TF_GRAPH_TAG": "train"}}, ["TF_GRAPH_TAG 'train'", "serve"]),
        ({"input": [tensor("x", [3], "FP32")]}, ["needs input 'word'"]),
        ({"output": [tensor("y", [2], "FP64")]}, ["'y' is FP32 in signature 'serving_default'"]),
        ({"output": [tensor("twise", [1], "BYTES")]}, ["no output 'twise'", "'twice'"]),
        ({"default_model_filename": "model.savedmodel/variables"}, ["not a SavedModel's folder"]),
    ],
)
def test_a_configuration_that_does_not_fit_is_named(saved, tmp_path, fields, words):
    with pytest.raises(testing.ConfigError) as caught:
        testing.load(write(tmp_path, saved, config(**fields)))
    says(caught, *words)
