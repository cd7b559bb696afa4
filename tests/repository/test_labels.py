import pytest

from batchline.core.errors import ConfigError
from batchline.repository.loading import load_repository
from support import says
from support.models import ensemble, model, step, tensor, write_model, write_repository


def labelled(root, content, filename="labels.txt"):
    write_model(root, "m", model(outputs=[tensor("Y", label_filename=filename)]))
    (root / "m" / "labels.txt").write_bytes(content)
    return root


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("last", ["", "\n", "\n \n\n"])
def test_each_line_is_a_label_however_the_file_was_saved(tmp_path, encoding, newline, last):
    text = f"caf\xe9\n\nblood\x0corange {last}".replace("\n", newline)
    repository = load_repository(labelled(tmp_path, text.encode(encoding)))
    assert repository.models["m"].labels == {"Y": ["caf\xe9", "", "blood\x0corange "]}
    assert repository.warnings == []


def test_an_ensemble_has_its_steps_labels_at_any_depth_unless_it_has_its_own(tmp_path):
    ensembles = {
        "inner": ensemble(step("m", "X", "hidden"), step("m", "hidden", "Z"), outputs=["Z"]),
        "outer": ensemble(step("inner", "X", {"Z": "Y"})),
        "own": ensemble(step("m", "X", "Y"), outputs=[tensor("Y", label_filename="own.txt")]),
    }
    write_repository(labelled(tmp_path, b"a\nb"), ensembles)
    (tmp_path / "own" / "own.txt").write_text("c")
    assert {name: c.labels for name, c in load_repository(tmp_path).models.items()} == {
        "m": {"Y": ["a", "b"]},
        "inner": {"Z": ["a", "b"]},
        "outer": {"Y": ["a", "b"]},
        "own": {"Y": ["c"]},
    }


@pytest.mark.parametrize(
    ("filename", "words"),
    [
        ("labels.txt", ["not UTF-8", "labels.txt:2"]),
        ("absent.txt", ["absent.txt is missing"]),
        ("1", ["is missing"]),
        ("../outside.txt", ["leaves the model's folder"]),
        ("{root}/outside.txt", ["leaves the model's folder"]),
    ],
)
def test_a_label_file_that_cannot_be_used_is_a_fault(tmp_path, filename, words):
    labelled(tmp_path, b"tea\ncaf\x81\n", filename.format(root=tmp_path))
    (tmp_path / "outside.txt").write_text("private")
    with pytest.raises(ConfigError) as caught:
        load_repository(tmp_path)
    says(caught, "model 'm'", *words)
