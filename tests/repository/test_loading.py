import json

import pytest

from batchline.core.errors import ConfigError
from batchline.repository import gpus
from batchline.repository.loading import load_repository
from support import says
from support.models import (
    ensemble,
    load,
    model,
    step,
    tensor,
    triton,
    write_model,
    write_repository,
)

PBTXT = """\
# Caf\xe9.
name: "m"
backend: "python"
max_batch_size: 4
input [ { name: "X" data_type: TYPE_STRING dims: [ 1 ] reshape { shape: [ ] } } ]
output [ { name: "Y" data_type: TYPE_FP32 dims: [ -1, 2 ] } ]
dynamic_batching { preferred_batch_size: [ 2 ] max_queue_delay_microseconds: 1500 }
parameters { key: "flavour" value { string_value: "3" } }
instance_group [ { count: 2 kind: KIND_CPU } ]
"""
YAML = """\
# Caf\xe9.
backend: python
max_batch_size: 4
input: [{name: X, data_type: BYTES, dims: [1], reshape: {shape: []}}]
output: [{name: Y, data_type: TYPE_FP32, dims: [-1, 2]}]
dynamic_batching: {preferred_batch_size: [2], max_queue_delay_microseconds: 1500}
parameters: {flavour: 3}
instance_group: [{count: 2, kind: CPU}]
"""
LEVELS = {"priority_levels": 2, "default_priority_level": 1}
ORDERED = {"preserve_ordering": True}


def delaying(**policy):
    return {"default_queue_policy": {"timeout_action": "DELAY", **policy}}


def read(root, encoding="utf-8", newline="\n", **files):
    (root / "m" / "1").mkdir(parents=True, exist_ok=True)
    for suffix, text in files.items():
        (root / "m" / f"config.{suffix}").write_text(text, encoding, newline=newline)
    return load_repository(root).models["m"]


def test_the_document_is_tritons_json_with_defaults_spelled_out(tmp_path):
    document = read(tmp_path, pbtxt=PBTXT).document
    assert document["input"][0] == {
        "name": "X",
        "data_type": "TYPE_STRING",
        "format": "FORMAT_NONE",
        "dims": [1],
        "reshape": {"shape": []},
        "is_shape_tensor": False,
        "allow_ragged_batch": False,
        "optional": False,
        "is_non_linear_format_io": False,
    }
    assert document["dynamic_batching"]["max_queue_delay_microseconds"] == 1500
    assert document["parameters"] == {"flavour": {"string_value": "3"}}
    assert document["default_model_filename"] == "model.py"


@pytest.mark.parametrize("files", [{"pbtxt": PBTXT}, {"yaml": YAML}], ids=["pbtxt", "yaml"])
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("latin-1", "\n"),
        ("utf-16", "\r\n"),
        ("utf-8", "\r"),
    ],
)
def test_both_formats_mean_the_same_however_they_were_saved(tmp_path, files, encoding, newline):
    clean = read(tmp_path / "clean", pbtxt=PBTXT)
    assert read(tmp_path / "saved", encoding, newline, **files).document == clean.document


LOOSE = {
    "backend": "python",
    "max_batch_size": 4,
    "input": {"name": "X", "data_type": "bytes", "dims": 1, "reshape": {"shape": []}},
    "output": [{"name": "Y", "data_type": "Type_FP32", "dims": [-1, 2]}],
    "dynamic_batching": {"preferred_batch_size": 2, "max_queue_delay_microseconds": 1500},
    "parameters": {"flavour": {"string_value": "3"}},
    "instance_group": {"count": 2, "kind": "kind_cpu"},
}


def test_yaml_may_have_an_enum_in_any_case_and_one_item_for_a_list(tmp_path):
    clean = read(tmp_path / "clean", pbtxt=PBTXT)
    assert read(tmp_path / "loose", yaml=json.dumps(LOOSE)).document == clean.document
    with pytest.raises(ConfigError, match="instance_group must be a list"):  # Merge, or replace?
        read(tmp_path / "clean", yaml="instance_group: {count: 3}")


@pytest.mark.parametrize("spelling", ["instance_group", "instanceGroup"])
def test_a_given_configuration_may_be_as_loose_as_yaml(tmp_path, spelling):
    def given(values):
        text = json.dumps(values).replace("instance_group", spelling)
        return load_repository(tmp_path, ["m"], {"m": text}).models["m"].document

    clean = read(tmp_path, pbtxt=PBTXT).document
    assert given(LOOSE) == clean
    policies = {"priority_queue_policy": {"1": {"timeout_action": "delay"}}}
    levels = {"priority_levels": 1, "default_priority_level": 1}
    batching = given(LOOSE | {"dynamic_batching": levels | policies})["dynamic_batching"]
    assert batching["priority_queue_policy"]["1"]["timeout_action"] == "DELAY"
    for wrong in ({"kind": "kind_tpu"}, "KIND_CPU", [[{}]], {"kinds": "CPU"}):
        with pytest.raises(ConfigError):
            given(LOOSE | {"instance_group": wrong})


def test_a_value_in_another_encoding_is_not_misread(tmp_path):
    with pytest.raises(ConfigError, match="not UTF-8"):
        read(tmp_path, "latin-1", pbtxt=PBTXT.replace('"3"', '"caf\x81"'))


@pytest.mark.parametrize("text", ["hi \N{GRINNING FACE}\N{ROCKET} \xe9", r"\ud83d\ude00"])
def test_a_string_may_be_escaped_as_json_writes_it(tmp_path, text):
    config = read(tmp_path, pbtxt=PBTXT.replace('"3"', json.dumps(text)))
    assert config.document["parameters"]["flavour"] == {"string_value": text}


def test_yaml_beside_pbtxt_overrides_field_by_field(tmp_path):
    override = """
        dynamic_batching: {max_queue_delay_microseconds: 0}
        instance_group: [{count: 3}]
        parameters: {size: large}
        batchline: {max_attempts: 5}
    """
    config = read(tmp_path, pbtxt=PBTXT, yaml=override)
    assert (config.batching.max_delay_s, config.batching.preferred_rows) == (0, {2})
    assert [group["count"] for group in config.document["instance_group"]] == [3]
    assert sorted(config.document["parameters"]) == ["flavour", "size"]
    assert config.max_attempts == 5


@pytest.mark.parametrize("text", ["no", "1.10", "01234", "12:30", "2020-01-01", "null", ""])
def test_a_parameter_reaches_the_model_as_it_was_written(tmp_path, text):
    config = read(tmp_path, pbtxt=PBTXT, yaml=f"parameters:\n  p: {text}")
    assert config.document["parameters"]["p"] == {"string_value": text}


def test_the_document_has_the_values_that_triton_fills_in():
    models = load(m=model(dynamic_batching={}), s=model(sequence_batching={"oldest": {}}))
    document, sequences = models["m"].document, models["s"].document["sequence_batching"]
    assert document["dynamic_batching"]["preferred_batch_size"] == [8]
    assert document["optimization"]["input_pinned_memory"] == {"enable": True}
    assert [(g["name"], g["kind"], g["gpus"]) for g in document["instance_group"]] == [
        ("m", "KIND_CPU", [])
    ]
    assert sequences["max_sequence_idle_microseconds"] == 1_000_000
    assert sequences["oldest"]["preferred_batch_size"] == [8]


def test_a_triton_style_model_may_declare_no_tensors(tmp_path):
    repository = load_repository(write_model(tmp_path, "m", model([], []), triton("pass")))
    assert repository.warnings == [
        "model 'm': the configuration declares no output, so responses have no tensors"
    ]


def test_a_bare_dynamic_batching_switches_it_on():
    models = load(bare=model(dynamic_batching=None), absent=model())
    assert (models["bare"].batching.merges, models["absent"].batching.merges) == (True, False)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, ["neither config.pbtxt nor config.yaml"]),
        ({"pbtxt": PBTXT + "max_batch: 3"}, ["config.pbtxt", "10:1", "max_batch"]),
        ({"yaml": YAML + "input: []"}, ["config.yaml:9:1", "'input' is given twice"]),
        ({"yaml": YAML + "a: [1"}, ["config.yaml:9"]),
        ({"yaml": "- 1"}, ["must be a mapping"]),
        ({"yml": YAML}, ["rename it to config.yaml"]),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_its_line(tmp_path, files, words):
    with pytest.raises(ConfigError) as caught:
        read(tmp_path, **files)
    says(caught, "model 'm'", *words)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dynamic_bathing": {}}, ["did you mean 'dynamic_batching'"]),
        ({"batchline": {"max_atempts": 2}}, ["did you mean 'max_attempts'"]),
        ({"batchline": {"max_attempts": 0}}, ["max_attempts must be"]),
        ({"batchline": {"result_ttl_seconds": "1h"}}, ["result_ttl_seconds", "'1h'"]),
        ({"max_batch_size": "many"}, ["max_batch_size must be an integer"]),
        ({"max_batch_size": 1.5}, ["max_batch_size must be an integer"]),
        ({"max_batch_size": -1}, ["max_batch_size is -1"]),
        ({"name": "other"}, ["'other'", "folder"]),
        ({"backend": "dali"}, ["'dali' is not supported"]),
        ({"inputs": [], "backend": "pytorch"}, ["declares no input"]),
        ({"outputs": []}, ["declares no output"]),
        ({"backend": "pytorch", "platform": "onnxruntime_onnx"}, ["is for backend 'onnxruntime'"]),
        ({"runtime": "model.py"}, ["does not support runtime"]),
        ({"inputs": ["X", "X"]}, ["input 'X' is declared 2 times"]),
        ({"inputs": [tensor(False)]}, ["input[0].name", "quotes"]),
        ({"inputs": [tensor("X", data_type="FP33")]}, ["input[0].data_type", "did you mean"]),
        ({"inputs": [{"name": "X", "dims": [1]}]}, ["input 'X' has no data_type"]),
        ({"inputs": [tensor("X", [])]}, ["input 'X' has no dims"]),
        ({"inputs": [tensor("X", [0])]}, ["input 'X' has [0]"]),
        ({"inputs": [tensor("X", [6], reshape={"shape": [4]})]}, ["cannot be reshaped"]),
        ({"outputs": [tensor("Y", [2, -1], reshape={"shape": [-1, 2]})]}, ["cannot be reshaped"]),
        ({"dynamic_batching": {"preferred_batch_size": [9]}}, ["preferred_batch_size 9"]),
        ({"dynamic_batching": {"priority_levels": 2}}, ["default_priority_level 0"]),
        ({"dynamic_batching": LEVELS | {"priority_queue_policy": {3: {}}}}, ["has level 3"]),
        ({"dynamic_batching": LEVELS | ORDERED}, ["preserve_ordering rules out"]),
        ({"dynamic_batching": ORDERED | delaying(default_timeout_microseconds=1)}, ["DELAY"]),
        ({"dynamic_batching": ORDERED | delaying(allow_timeout_override=True)}, ["DELAY"]),
        ({"dynamic_batching": {}, "sequence_batching": {}}, ["rule each other out"]),
        ({"version_policy": {"all": {}, "latest": {}}}, ["rule each other out"]),
        ({"parameters": {"key": "p", "value": {"string_value": "1"}}}, ["form of a config.pbtxt"]),
        ({"batchline": {"failed_max_bytes": 2**64}}, ["a number of bytes"]),
        ({"parameters": {"p": [1]}}, ["parameters.p", "must be text"]),
        ({"batchline": {"allowed_batch_sizes": [4, 2]}}, ["rising sizes"]),
        ({"batchline": {"allowed_batch_sizes": [2, 4]}}, ["is 4", "split_large_requests"]),
        ({"batchline": {"pad": {"x": 0}}}, ["batchline.pad", "did you mean 'X'"]),
        ({"batchline": {"pad": {"X": 0.5}}}, ["batchline.pad", "0.5"]),
        ({"batchline": {"pad": {"X": 0}}, "inputs": [tensor("X", [2])]}, ["needs a -1"]),
        ({"batchline": {"trim": {"Y": "X"}}}, ["'X' is not in batchline.pad"]),
        (
            {
                "batchline": {"pad": {"X": 0}, "trim": {"Y": "X"}},
                "outputs": [tensor("Y", [-1, -1])],
            },
            ["as many -1"],
        ),
        ({"batchline": {"when": {"a": "b"}}}, ["only for ensembles"]),
        ({"batchline": {"adaptive_batching": True}, "max_batch_size": 0}, ["above 0"]),
        ({"batchline": {"pad": {"X": 0}}, "sequence_batching": {}}, ["stateful"]),
        ({"response_cache": {"enable": True}, "sequence_batching": {}}, ["response_cache"]),
        ({"batch_input": [{"target_name": ["N"], "source_input": ["Q"]}]}, ["source_input"]),
        ({"sequence_batching": {"control_input": [{"name": "S", "control": [{}]}]}}, ["'S' needs"]),
        ({"default_model_filename": "../x.py"}, ["leaves the version folder"]),
        ({"version_policy": {"specific": {"versions": [2]}}}, ["asks for [2]", "are [1]"]),
        ({"instance_group": [{"passive": True}]}, ["does not support instance_group.passive"]),
        ({"model_repository_agents": {"agents": [{"name": "a"}]}}, ["does not support"]),
    ],
)
def test_a_faulty_configuration_names_its_field(fields, words):
    with pytest.raises(ConfigError) as caught:
        load(m=model(**fields))
    says(caught, "model 'm'", *words)


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ({}, (10,)),
        ({"latest": {"num_versions": 2}}, (9, 10)),
        ({"all": {}}, (2, 9, 10)),
        ({"specific": {"versions": [9, 2]}}, (2, 9)),
    ],
)
def test_version_policy_counts_numerically(tmp_path, policy, served):
    write_model(tmp_path, "m", model(version_policy=policy), versions=(2, 9, 10, "011", "old"))
    assert load_repository(tmp_path).models["m"].versions == served


def test_a_step_pins_version_0_of_a_model_in_another_repository(tmp_path):
    ours = write_model(tmp_path / "ours", "e", ensemble(step("m", "X", "Y", model_version=0)))
    every = model(version_policy={"all": {}})
    theirs = write_model(tmp_path / "theirs", "m", every, versions=(0, 1))
    assert load_repository([ours, theirs]).models["e"].steps[0].version == 0


def test_a_number_that_a_parameter_shares_stays_a_number_elsewhere(tmp_path):
    write_model(tmp_path, "m", model())
    with (tmp_path / "m/config.yaml").open("a") as file:
        file.write("parameters: {attempts: &n 7}\nbatchline: {max_attempts: *n}\n")
    config = load_repository(tmp_path).models["m"]
    assert config.max_attempts == 7
    assert config.document["parameters"] == {"attempts": {"string_value": "7"}}


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("class TritonPythonModel: ...", "KIND_GPU"),
        ("from impl import TritonPythonModel", "KIND_GPU"),
        ("import impl\nTritonPythonModel = impl.Model", "KIND_GPU"),
        ("import batchline\nclass Model(batchline.Model): ...", "KIND_CPU"),
    ],
)
def test_only_tritons_class_goes_to_a_gpu_unasked(tmp_path, monkeypatch, source, kind):
    monkeypatch.setattr(gpus, "usable_gpus", lambda backend="": gpus.Gpus(2))
    config = load_repository(write_model(tmp_path, "m", model(), source)).models["m"]
    assert [group["kind"] for group in config.document["instance_group"]] == [kind]


def test_every_faulty_model_is_reported_and_an_ensemble_is_not_blamed_for_its_step():
    with pytest.raises(ConfigError) as caught:
        load(a=model(inputs=["X", "X"]), b=model(name="c"), e=ensemble(step("a", "X", "Y")))
    assert [line.split(":")[0] for line in str(caught.value).splitlines()] == [
        "model 'a'",
        "model 'b'",
    ]


def test_what_has_no_effect_gets_a_warning(tmp_path):
    models = {
        "m": model(optimization={"graph": {"level": 1}}),
        "e": ensemble(step("m", "X", "Y"), step("m", "X", "unread")),
    }
    assert load_repository(write_repository(tmp_path, models)).warnings == [
        "model 'm': optimization is ignored in this release",
        "ensemble 'e': step 2 ('m') leads to no output, so it never runs",
    ]


@pytest.mark.parametrize(("settings", "count"), [({"sequence_batching": {}}, 1), ({}, 0)])
def test_a_queue_limit_above_a_stateful_step_gets_a_warning(tmp_path, settings, count):
    limited = ensemble(step("m", "X", "Y"), batchline={"max_enqueued_batches": 2})
    root = write_repository(tmp_path, {"m": model(**settings), "e": limited})
    warnings = load_repository(root).warnings
    assert ["gaps in a sequence" in warning for warning in warnings] == [True] * count


def test_a_stream_that_a_join_would_cut_short_gets_a_warning(tmp_path):
    count = step("count", "X", "a"), step("m", "a", "b")
    models = {
        "m": model(),
        "sum": model(["X", "Z"]),
        "count": model(model_transaction_policy={"decoupled": True}),
        "inner": ensemble(step("count", "X", "Y")),
        "whole": ensemble(*count, step("sum", {"X": "a", "Z": "b"}, "Y")),
        "cut": ensemble(*count, step("sum", {"X": "X", "Z": "b"}, "c"), step("m", "c", "Y")),
        "mixed": ensemble(step("inner", "X", "Y"), step("m", "X", "Z"), outputs=["Y", "Z"]),
    }
    cut, mixed = load_repository(write_repository(tmp_path, models)).warnings
    says(cut, "'cut'", "step 3 ('sum') joins the stream 'b' with 'X'", "dropped")
    says(mixed, "'mixed'", "the response joins the stream 'Y' with 'Z'")


def test_queue_settings_that_cannot_apply_do_not_keep_a_model_from_loading(tmp_path):
    models = {
        "flat": model(
            dynamic_batching={"priority_queue_policy": {0: {"max_queue_size": 1}, 1: {}}}
        ),
        "patient": model(dynamic_batching=ORDERED | delaying()),
        "stream": model(dynamic_batching=ORDERED, model_transaction_policy={"decoupled": True}),
    }
    repository = load_repository(write_repository(tmp_path, models))
    assert repository.warnings == [
        "model 'flat': priority_queue_policy is ignored without priority_levels",
        "model 'stream': preserve_ordering is ignored; each stream keeps only its own order",
    ]
    flat, patient, stream = (repository.models[name].queueing for name in models)
    assert not flat.has_policies
    assert (patient.preserves_order, stream.preserves_order) == (True, False)


def test_padding_that_nothing_trims_is_worth_a_warning(tmp_path):
    inputs, pad = [tensor("X", [-1])], {"pad": {"X": 0}}
    models = {
        "kept": model(inputs, [tensor("Y", [-1])], batchline=pad),
        "partly": model(
            inputs, [tensor("Y", [-1]), tensor("Z", [-1])], batchline=pad | {"trim": {"Z": "X"}}
        ),
        "pooled": model(inputs, [tensor("Y", [4])], batchline=pad),
        "trimmed": model(inputs, [tensor("Y", [-1])], batchline=pad | {"trim": {"Y": "X"}}),
    }
    assert load_repository(write_repository(tmp_path, models)).warnings == [
        f"model {n!r}: output 'Y' is not in batchline.trim, so a response keeps any padding in it"
        for n in ("kept", "partly")
    ]


def test_a_python_model_may_name_the_platform_of_what_it_wraps():
    document = load(m=model(platform="pytorch_libtorch"))["m"].document
    assert (document["backend"], document["default_model_filename"]) == ("python", "model.py")


def test_the_backend_follows_from_the_models_file(tmp_path):
    write_model(tmp_path, "m", model(backend=""))
    assert load_repository(tmp_path).models["m"].backend == "python"


def test_a_machine_needs_the_files_only_of_the_models_that_it_runs(tmp_path):
    write_repository(tmp_path, {"a": model(), "b": model(), "e": ensemble(step("a", "X", "Y"))})
    (tmp_path / "b" / "1" / "model.py").unlink()
    repository = load_repository(tmp_path)
    assert [config.name for config in repository.select(["e"])] == ["a"]
    repository.check_files(repository.select(["e"]))
    with pytest.raises(ConfigError, match=r"b/1/model\.py is missing"):
        repository.check_files(repository.select(["b"]))


def test_folders_that_are_not_repositories_are_explained(tmp_path):
    with pytest.raises(ConfigError, match="has no models"):
        load_repository(tmp_path)
    write_model(tmp_path, "a{b}", model())
    with pytest.raises(ConfigError, match="name is not allowed"):
        load_repository(tmp_path)
    with pytest.raises(ConfigError, match="is one model"):
        load_repository(tmp_path / "a{b}")
