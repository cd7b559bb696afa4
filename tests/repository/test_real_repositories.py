"""Repositories as people have them: with files of their own, links, and a volume's leftovers."""

import os
import shutil

import pytest

from batchline.cli.init import write_starter
from batchline.core.errors import ConfigError
from batchline.repository.loading import index, load_repository
from batchline.repository.report import check_repository
from support import says
from support.models import DOUBLE

PBTXT = """\
backend: "python"
max_batch_size: 4
input { name: "X" data_type: TYPE_INT32 dims: 1 }
output { name: "Y" data_type: TYPE_INT32 dims: 1 }
"""
LABELLED = PBTXT.replace('"Y"', '"Y" label_filename: "labels.txt"')
CACHED = PBTXT + "response_cache { enable: true }"


def write(root, files=()):
    for name, content in ({"config.pbtxt": PBTXT, "1/model.py": DOUBLE} | dict(files)).items():
        (path := root / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def loaded(root):
    return load_repository(root).models["m"]


@pytest.mark.parametrize("name", ["config.yaml", "config.yml"])
@pytest.mark.parametrize(
    "text",
    [
        "audio:\n  rate: 8000\n",
        "encoder: !new:speechbrain.Encoder\n  size: !ref <size>\n",
        "rate: 1\nrate: 2\n---\nother: 3\n",
        "prompt: {{ text }\n",
        "- cat\n- dog\n",
    ],
)
def test_a_models_own_yaml_is_left_to_it(tmp_path, name, text):
    assert loaded(write(tmp_path / "own", {name: text})) == loaded(write(tmp_path / "plain"))
    [report] = check_repository(tmp_path / "own")
    assert report.status == "ready"
    says(report.notes[0].message, name, "the model's own")


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("max_batch_size: 9\nbeam: 5", "'max_batch_size'"),
        ("max_batch: 9", "'max_batch'"),
        ("openai: {model: small}\nbeam: 5", "'openai'"),
        ("tenants: [north, south]\nbeam: 5", "'tenants'"),
        ("tenant: north\nbeam: 5", "'tenant'"),
    ],
)
def test_a_yaml_that_might_be_ours_is_not_passed_over_in_silence(tmp_path, text, key):
    repository = load_repository(write(tmp_path, {"config.yaml": text}))
    assert repository.models["m"].max_batch_size == 4
    says(repository.warnings[0], "the model's own", key, "batchline:")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_batch_sise: 8", "did you mean 'max_batch_size'"),
        ("dynamic_bathing: {}\nbeam: 5", "did you mean 'dynamic_batching'"),
        ("bacthline: {max_attempts: 2}", "did you mean 'batchline'"),
        ("instance_group: [{count: 2}]\ntimeout: 5", "unknown field 'timeout'"),
        ("batchline:\nbeam: 5", "unknown field 'beam'"),
        ("max_attempts: 2", "unknown field 'max_attempts'"),
        ("max_batch_size: 9\ntenants: {north: {weight: 2}}", "unknown field 'tenants'"),
        ("max_batch_size:\xa08\nbatchline: {}", "no-break space.*config.yaml:1"),
        ("max_batch_size:8", "must be a mapping"),
        ("instance_group: [{count: 2}\n", "config.yaml:2"),
    ],
)
def test_a_mistake_in_our_yaml_is_still_a_fault(tmp_path, text, words):
    with pytest.raises(ConfigError, match=words):
        loaded(write(tmp_path, {"config.yaml": text}))


def test_check_says_that_a_yaml_is_ours(tmp_path):
    assert loaded(write(tmp_path, {"config.yaml": "max_batch_size: 9"})).max_batch_size == 9
    says(check_repository(tmp_path)[0].notes[0].message, "taken for Batchline's")


def test_a_yaml_beside_the_models_does_not_make_the_repository_one_model(tmp_path):
    (write(tmp_path) / "config.yaml").write_text("replicas: 2")
    assert index(tmp_path) == {"m": [1]}


def test_every_file_may_be_a_link(tmp_path):
    volume = write(tmp_path / "volume", {"config.pbtxt": LABELLED, "labels.txt": "low\nhigh\n"})
    shutil.copytree(volume, tmp_path / "repo" / "..2026_01_01", copy_function=os.symlink)
    (tmp_path / "repo" / "..data").symlink_to("..2026_01_01")
    (tmp_path / "repo" / "m").symlink_to("..data/m")
    assert loaded(tmp_path / "repo").labels == {"Y": ["low", "high"]}


@pytest.mark.parametrize("mode", [0o700, 0])
def test_a_volumes_own_folders_are_not_models(tmp_path, mode):
    write(tmp_path, {"config.pbtxt": CACHED})
    folders = [tmp_path / name for name in ("lost+found", "@eaDir", "m/lost+found")]
    for folder in folders:
        folder.mkdir(mode)
    try:
        assert (list(load_repository(tmp_path).models), index(tmp_path)) == (["m"], {"m": [1]})
    finally:
        for folder in folders:
            folder.rmdir()


def test_init_takes_a_new_volume_for_empty(tmp_path):
    (tmp_path / "lost+found").mkdir()
    write_starter(tmp_path)
    assert list(index(tmp_path)) == ["best", "classify", "softmax"]


def test_the_specific_versions_that_are_there_are_served(tmp_path):
    policy = "version_policy { specific { versions: [1, 2] } }"
    repository = load_repository(write(tmp_path, {"config.pbtxt": PBTXT + policy}))
    assert repository.models["m"].versions == (1,)
    says(repository.warnings[0], "[2]", "not there")


def test_the_caches_fingerprint_follows_links_and_survives_loops(tmp_path):
    root = write(tmp_path / "repo", {"config.pbtxt": CACHED, "a/w": "1", "b/w": "2"})
    (outside := tmp_path / "outside").mkdir()
    for name, target in {"up": "..", "here": ".", "knot": "knot", "out": outside}.items():
        (root / "m" / name).symlink_to(target)
    (outside / "back").symlink_to(root / "m")
    prints = [loaded(root).fingerprint]
    (outside / "weights").write_text("new")
    prints.append(loaded(root).fingerprint)
    for target in "ab":
        (root / "m" / "current").unlink(missing_ok=True)
        (root / "m" / "current").symlink_to(target)
        prints.append(loaded(root).fingerprint)
    assert len(set(prints)) == 4
    (root / "notes.txt").write_text("not the model's")
    assert loaded(root).fingerprint == prints[-1]


def test_the_caches_fingerprint_has_the_names_of_files_but_not_their_repository(tmp_path):
    alice, moved, bob = (
        loaded(write(tmp_path / root, {"config.pbtxt": CACHED, name: "face"})).fingerprint
        for root, name in [("a", "1/alice.npy"), ("b", "1/alice.npy"), ("c", "1/bob.npy")]
    )
    assert alice == moved != bob


@pytest.mark.parametrize(
    ("text", "encoding", "warns"),
    [
        ("a\ufffd\nb", "utf-8", False),
        ("café\n“CAFÉ”", "cp1252", True),
        ("a\nété", "utf-16-be", False),
    ],
)
def test_labels_are_read_as_they_were_saved(tmp_path, text, encoding, warns):
    write(tmp_path, {"config.pbtxt": LABELLED, "labels.txt": text.encode(encoding)})
    repository = load_repository(tmp_path)
    assert repository.models["m"].labels == {"Y": text.split("\n")}
    assert ["Windows-1252" in warning for warning in repository.warnings] == [True] * warns


@pytest.mark.parametrize(
    ("comment", "value", "encoding", "warns"),
    [("", "\ufffd", "utf-8", False), ("", "#café", "cp1252", True), ("é", "a", "cp1252", False)],
)
def test_a_value_is_read_as_it_was_saved(tmp_path, comment, value, encoding, warns):
    text = f'{PBTXT}parameters {{ key: "p" value {{ string_value: "{value}" }} }} # {comment}'
    repository = load_repository(write(tmp_path, {"config.pbtxt": text.encode(encoding)}))
    assert repository.models["m"].document["parameters"]["p"] == {"string_value": value}
    assert ["Windows-1252" in warning for warning in repository.warnings] == [True] * warns


def python_class(header, method):
    return f"import batchline\nclass {header}:\n    def {method}(self, inputs, request): ...\n"


STREAMS, PREDICTS = (python_class("Base(batchline.Model)", m) for m in ("stream", "predict"))


@pytest.mark.parametrize(
    ("source", "beside", "decoupled"),
    [
        (STREAMS + python_class("Net(torch.nn.Module)", "predict"), "", True),
        (STREAMS + python_class("M(Base)", "predict"), "", False),
        (PREDICTS + python_class("M(Base)", "stream"), "", True),
        (python_class("Mixin", "stream") + "class M(Mixin, batchline.Model): ...", "", True),
        ("from base import Base\n" + python_class("Camera(Thread)", "stream"), PREDICTS, False),
        ("from .base import Base\nclass M(Base): ...", STREAMS, True),
        ("import base\nclass M(base.Base): ...", "import model\n" + STREAMS, True),
        (
            "from batchline import Model as B\nif True:\n class M(B):\n  def stream(s): ...",
            "",
            True,
        ),
        ("from installed import Base\n" + python_class("M(Base)", "stream"), "", True),
        ("from installed import TritonPythonModel\n" + STREAMS, "", False),
    ],
    ids=range(10),
)
def test_only_the_class_that_is_served_makes_a_model_decoupled(tmp_path, source, beside, decoupled):
    write(tmp_path, {"1/model.py": source, "1/base.py": beside})
    assert loaded(tmp_path).decoupled is decoupled
