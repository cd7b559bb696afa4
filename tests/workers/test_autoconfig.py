import contextlib
import http.client
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from batchline.broker.fleet.registry import Catalog
from batchline.core.errors import ConfigError
from batchline.repository.loading import index
from batchline.repository.schema import from_document
from batchline.workers.backends.triton.pb_utils import ModelConfig
from batchline.workers.supervisor import instance_process
from batchline.workers.supervisor.autoconfig import open_repository
from support import says
from support.models import (
    config_of,
    ensemble,
    model,
    step,
    tensor,
    triton,
    write_model,
    write_repository,
)
from support.processes import WAIT_AT_GATE, free_port

BARE = {"backend": "python"}
X_AND_Y = """
config.add_input({"name": "X", "data_type": "TYPE_INT32", "dims": [-1]})
config.add_output({"name": "Y", "data_type": "TYPE_INT32", "dims": [-1]})
config.set_max_batch_size(8)
"""


def completing(*bodies):
    lines = "\n".join(bodies).replace("\n", "\n    ")
    return triton(f"@staticmethod\ndef auto_complete_config(config):\n    {lines}\n")


COMPLETES = completing(X_AND_Y, "return config")


def test_a_model_with_no_configuration_file_says_what_it_is(tmp_path):
    source = completing(
        X_AND_Y,
        "config.set_dynamic_batching()",
        "config.set_model_transaction_policy({'decoupled': True})",
        "config.as_dict()['instance_group'][0]['count'] = 5",
        "return config",
    )
    write_repository(tmp_path, {"m": (BARE, source), "e": ensemble(step("m", "X", "Y"))})
    (tmp_path / "m" / "config.yaml").unlink()
    with ThreadPoolExecutor(1) as thread:
        repository = thread.submit(open_repository, tmp_path).result()
    written = config_of(dynamic_batching={}, model_transaction_policy={"decoupled": True})
    assert repository.models["m"] == written
    assert repository.models["e"].decoupled
    assert "triton_python_backend_utils" not in sys.modules
    assert not [c for c in psutil.Process().children() if "instance.probe" in " ".join(c.cmdline())]


def test_an_inherited_method_is_found_and_our_own_fields_survive(tmp_path):
    source = "import base\nclass TritonPythonModel(base.TritonPythonModel): pass"
    write_model(tmp_path, "m", BARE | {"batchline": {"pad": {"X": 0}}}, source)
    (tmp_path / "m" / "1" / "base.py").write_text(COMPLETES)
    config = open_repository(tmp_path).models["m"]
    assert (list(config.inputs), config.pad) == (["X"], {"X": 0})


def test_what_is_not_taken_from_a_completed_configuration_need_not_be_valid(tmp_path):
    edits = "config.as_dict()['mine'] = 1", "config.as_dict()['parameters']['size'] = 'large'"
    write_model(tmp_path, "m", BARE, completing(X_AND_Y, *edits, "return config"))
    assert open_repository(tmp_path).models["m"] == config_of()


def test_a_model_that_completes_nothing_is_not_run(tmp_path):
    write_model(tmp_path, "m", model(), "# auto_complete_config\n1 / 0\n" + triton("pass"))
    assert list(open_repository(tmp_path).models) == ["m"]


def test_each_model_that_cannot_be_completed_is_reported(tmp_path):
    models = {
        "conflict": (model([tensor("X", [3])]), COMPLETES),
        "dies": (BARE, completing("os._exit(3)")),
        "forgets": (BARE, completing(X_AND_Y)),
        "invalid": (BARE, completing(X_AND_Y.replace("INT32", "INT33"), "return config")),
        "typo": (BARE, COMPLETES + ")"),
        "e": ensemble(step("dies", "X", "Y")),
    }
    with pytest.raises(ConfigError) as caught:
        open_repository(write_repository(tmp_path, models))
    conflict, dies, forgets, invalid, typo = f"\n{caught.value}".split("\nmodel '")[1:]
    says(conflict, "model.py", "input 'X' is configured with dims [3], but the model gives [-1]")
    says(dies, "exited with status 3")
    says(forgets, "must return the configuration", "NoneType")
    says(invalid, "TYPE_INT33")
    says(typo, "SyntaxError")
    assert "ensemble 'e'" not in str(caught.value)


def test_a_model_that_never_answers_can_be_given_up(tmp_path):
    started = tmp_path / "started"
    write_model(tmp_path, "m", BARE, completing(f"open({str(started)!r}, 'w'); time.sleep(600)"))
    with pytest.raises(ConfigError, match="it was stopped"):
        open_repository(tmp_path, give_up=started.exists)


def test_a_model_that_is_long_in_loading_is_named_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(instance_process, "_SLOW_LOAD_S", 0)
    write_model(tmp_path, "m", BARE, completing(X_AND_Y, "return config"))
    open_repository(tmp_path)
    [message] = caplog.messages
    says(message, "model 'm' version 1 is still loading")


X = {"name": "X", "data_type": "TYPE_INT32", "dims": [-1]}


@pytest.mark.parametrize(
    ("method", "arguments", "words"),
    [
        ("add_input", [X | {"data_type": "TYPE_FP32"}], ["data_type TYPE_INT32", "TYPE_FP32"]),
        ("add_input", [X | {"optional": True}], ["optional False"]),
        ("add_input", [X | {"reshape": {}}], ["cannot set 'reshape'"]),
        ("add_input", [{"name": "Z", "dims": [1]}], ["input 'Z' has no data_type"]),
        ("add_output", [X | {"optional": True}], ["cannot set 'optional'"]),
        ("add_output", [{}], ["an output has no name"]),
        ("set_max_batch_size", [4], ["configured as 8", "only 4"]),
        ("set_dynamic_batching", [], ["sequence_batching"]),
        ("set_model_transaction_policy", [{"decoupled": True}], ["decoupled False"]),
        ("set_model_transaction_policy", [{"coupled": True}], ["cannot set 'coupled'"]),
    ],
)
def test_a_model_cannot_contradict_its_configuration(method, arguments, words):
    document = config_of(sequence_batching={}, model_transaction_policy={}).document
    config = ModelConfig(json.dumps(document))
    with pytest.raises(ValueError, match=words[0]) as caught:
        getattr(config, method)(*arguments)
    says(caught, *words)
    assert config.as_dict() == document


def test_a_model_fills_in_a_tensor_that_is_only_named(tmp_path):
    write_model(tmp_path, "m", model([{"name": "X", "allow_ragged_batch": True}], []), COMPLETES)
    spec = open_repository(tmp_path).models["m"].inputs["X"]
    assert (spec.datatype, spec.dims, spec.ragged) == ("INT32", (-1,), True)


def test_only_the_named_models_and_their_steps_are_read(tmp_path):
    models = {
        "a": model(),
        "broken": model(max_batch_size="many"),
        "inner": ensemble(step("a", "X", "Y")),
        "outer": ensemble(step("inner", "X", "Y")),
    }
    write_repository(tmp_path, models)
    assert list(open_repository(tmp_path, ["outer"]).models) == ["a", "inner", "outer"]
    assert open_repository(tmp_path, []).models == {}
    assert index(tmp_path) == {"a": [1], "broken": [1], "inner": [], "outer": []}
    for name in ("oter", "../a", ""):
        with pytest.raises(ConfigError, match="has no model"):
            open_repository(tmp_path, [name])


def test_a_given_configuration_replaces_the_files(tmp_path):
    write_model(tmp_path, "m", model(max_batch_size="many"))
    given = {"max_batch_size": "3", "input": [X], "output": [X | {"name": "Y"}]}
    repository = open_repository(tmp_path, ["m"], {"m": json.dumps(given)})
    assert repository.models["m"] == config_of(max_batch_size=3)
    # What a client has read can be sent back as it is.
    again = open_repository(tmp_path, ["m"], {"m": json.dumps(repository.models["m"].document)})
    assert (again.models, again.warnings) == (repository.models, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "must be a JSON object"),
        ('{"max_batch": 1}', "max_batch"),
        ('{"input": 3}', "input"),
        ('{"dynamic_batching": 3}', "dynamic_batching"),
        ('{"batchline": 3}', "batchline must be a mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_given_configuration_names_its_fault(tmp_path, text, words):
    write_model(tmp_path, "m", model())
    with pytest.raises(ConfigError, match=words):
        open_repository(tmp_path, ["m"], {"m": text})


def test_what_cannot_be_completed_here_is_left_out_unless_it_is_needed(tmp_path):
    models = {
        "here": model(),
        "elsewhere": model(),
        "no_file": BARE,
        "no_folder": model(),
        "no_library": (BARE, "import not_installed_here\n" + COMPLETES),
        "no_package": model(backend="not_installed_here"),
        "inner": ensemble(step("no_file", "X", "Y")),
        "outer": ensemble(step("inner", "X", "Y")),
    }
    write_repository(tmp_path, models)
    (tmp_path / "elsewhere" / "1" / "model.py").unlink()
    (tmp_path / "no_file" / "1" / "model.py").unlink()
    shutil.rmtree(tmp_path / "no_folder" / "1")
    repository = open_repository(tmp_path, needed=["here"])
    assert list(repository.models) == ["elsewhere", "here"]
    inner, no_file, no_folder, no_library, no_package, outer = repository.warnings
    says(no_file, "model 'no_file'", "model.py is missing")
    says(no_folder, "no version folder")
    says(no_library, "not_installed_here")
    says(no_package, "backend 'not_installed_here'")
    says(inner, "ensemble 'inner'", "'no_file'")
    says(outer, "ensemble 'outer'")
    with pytest.raises(ConfigError, match=r"no_file/1/model\.py is missing"):
        open_repository(tmp_path, ["outer"], needed=["outer"])


def test_a_document_becomes_tritons_protobuf():
    policies = {"priority_levels": 2, "default_priority_level": 1, "priority_queue_policy": {2: {}}}
    config = config_of(
        dynamic_batching=policies, response_cache={"enable": True}, batchline={"max_attempts": 2}
    )
    message = from_document(config.document)
    assert (message.name, list(message.input[0].dims)) == ("m", [-1])
    assert list(message.dynamic_batching.priority_queue_policy) == [2]


def test_a_worker_is_live_while_a_model_completes_its_configuration(site, gate):
    source = triton(f"""
        @staticmethod
        def auto_complete_config(config):
            import pathlib
            parameters = {gate.parameters!r}
            exec({WAIT_AT_GATE!r})
            return config

        def execute(self, requests): ...
    """)
    site.write(m=(model(), source))
    worker = site.worker("--metrics-port", port := free_port())
    gate.entered()
    for probe, status in (("live", 200), ("ready", 400)):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", f"/v2/health/{probe}")
            assert connection.getresponse().status == status
    gate.open()
    worker.ready()


def test_a_worker_replaces_only_the_configurations_of_what_it_runs(site):
    def registered():
        return {name: c.max_batch_size for name, c in Catalog(site.broker).read().items()}

    site.write(a=model(max_batch_size=2), b=model(max_batch_size=2))
    site.worker("--model", "a").ready()
    assert registered() == {"a": 2, "b": 2}
    site.write(a=model(max_batch_size=4), b=model(max_batch_size=4))
    site.worker("--model", "b").ready()
    assert registered() == {"a": 2, "b": 4}
