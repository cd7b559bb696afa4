"""`batchline.openai`, and how a chat template gets from a model's folder to a prompt."""

import errno
import json
from pathlib import Path

import pytest

from batchline.core.chat_template import render_chat
from batchline.core.errors import ConfigError
from batchline.core.openai_task import openai_task
from batchline.repository import chat_templates
from batchline.repository.loading import load_repository
from support import says
from support.models import config_of, ensemble, model, step, tensor, write_model, write_repository

TEXT_IN, TEXT_OUT = (tensor(name, [1], "STRING") for name in ("text_input", "text_output"))
VECTOR = tensor("V", [4], "FP32")
TALKER = model([TEXT_IN], [TEXT_OUT])
HELLO = [{"role": "user", "content": "é<"}]


@pytest.mark.parametrize(
    ("section", "more", "words"),
    [
        ({"tsk": "generate"}, {}, "did you mean 'task'"),
        ({"task": "embedding"}, {}, "embeddings or generate"),
        ({"input": "text_inptu"}, {}, "did you mean 'text_input'"),
        ({}, {"outputs": [VECTOR]}, "needs `output`; the choices are V"),
        ({"output": "V"}, {}, "must be a STRING"),
        ({"task": "embeddings"}, {}, "vector of floats"),
        ({"input": "X"}, {"inputs": ["X"]}, "STRING with dims [1]"),
        ({}, {"inputs": [TEXT_IN, "X"]}, "input 'X' must be optional"),
        ({}, {"sequence_batching": {}}, "stateful"),
        ({"sampling_parameters": "seed"}, {}, "a list of names"),
        ({"sampling_parameters": ["seed", "n"]}, {}, "has 'n'"),
        ({"task": "embeddings", "output": "V", "sampling_parameters": []}, {}, "only for the task"),
        ({"batch_concurrency": 0}, {}, "1 or more"),
    ],
)
def test_a_section_that_does_not_fit_its_model_is_a_fault(section, more, words):
    tensors = {"inputs": [TEXT_IN], "outputs": [TEXT_OUT, VECTOR]}
    with pytest.raises(ConfigError) as caught:
        config_of(**tensors | more, batchline={"openai": section})
    says(caught, words, "config.yaml:")


def test_a_model_that_only_resembles_tritons_still_loads_but_has_no_task():
    assert openai_task(config_of(inputs=[TEXT_IN, "X"], outputs=[TEXT_OUT])) is None


def load_with(root, files, **models):
    write_repository(root, {"m": TALKER} | models)
    for name, content in files.items():
        (root / name).write_bytes(content if type(content) is bytes else content.encode())
    return load_repository(root)


def prompt_of(config):
    chat = config.document["derived"]["chat"]
    return render_chat(chat["template"], chat["tokens"], HELLO)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_templates_own_file_wins_however_it_was_saved(tmp_path, encoding, newline):
    template = "{% for m in messages %}\n«{{ m.content }}»{{ eos_token }}\n{% endfor %}\n"
    settings = json.dumps({"chat_template": "other", "eos_token": "</s>"}, indent=1)
    files = {"m/1/chat_template.jinja": template, "m/1/tokenizer_config.json": settings}
    saved = {name: text.replace("\n", newline).encode(encoding) for name, text in files.items()}
    repository = load_with(tmp_path, saved | {"m/chat_template.jinja": "older"})
    assert (prompt_of(repository.models["m"]), repository.warnings) == ("«é<»</s>\n", [])


def test_an_ensemble_takes_the_template_that_lies_with_a_step(tmp_path):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "yes"}]
    only = step("inner", {"T": "text_input"}, {"U": "text_output"})
    repository = load_with(
        tmp_path,
        {"inner/1/tokenizer_config.json": json.dumps({"chat_template": named})},
        inner=model([TEXT_IN | {"name": "T"}], [TEXT_OUT | {"name": "U"}]),
        outer=ensemble(only, inputs=[TEXT_IN], outputs=[TEXT_OUT]),
    )
    assert prompt_of(repository.models["outer"]) == "yes"
    assert "derived" not in repository.models["inner"].document


def test_an_ensembles_template_is_that_of_the_version_served_wherever_it_lies(tmp_path):
    pinned = TALKER | {"version_policy": {"specific": {"versions": [1]}}}
    theirs = write_model(tmp_path / "theirs", "m", pinned, versions=(1, 2))
    for version in "12":
        (theirs / "m" / version / "chat_template.jinja").write_text(f"version {version}")
    maps = {"text_input": "text_input"}, {"text_output": "text_output"}
    ensembles = {
        name: ensemble(step(part, *maps), inputs=[TEXT_IN], outputs=[TEXT_OUT])
        for name, part in [("inner", "m"), ("outer", "inner")]
    }
    models = load_repository([write_repository(tmp_path / "ours", ensembles), theirs]).models
    assert [prompt_of(config) for config in models.values()] == ["version 1"] * 3


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("chat_template.jinja", "a\n{% for %}", "line 2"),
        ("chat_template.jinja", " \n", "empty"),
        ("tokenizer_config.json", '{"chat_template": "a",}', "not valid JSON"),
        ("tokenizer_config.json", '{"chat_template": 1}', "must be a string"),
    ],
)
def test_a_template_that_cannot_be_used_warns_and_the_model_loads(tmp_path, name, content, words):
    repository = load_with(tmp_path, {f"m/{name}": content})
    [warning] = repository.warnings
    says(warning, name, words)
    says(repository.models["m"].document["derived"]["chat"]["fault"], name, words)


def deny(monkeypatch, owner, function, name):
    """A file's mode would not do, since it does not bind root."""
    allowed = getattr(owner, function)

    def call(path, *more, **options):
        if path.name == name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return allowed(path, *more, **options)

    monkeypatch.setattr(owner, function, call)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_template_that_cannot_be_read_warns_and_the_model_loads(tmp_path, monkeypatch, name):
    deny(monkeypatch, chat_templates, "open_text", name)
    repository = load_with(tmp_path, {f"m/{name}": "{}"})
    [warning] = repository.warnings
    says(warning, name, "Permission denied")
    says(repository.models["m"].document["derived"]["chat"]["fault"], name, "Permission denied")


def test_a_folder_that_cannot_be_searched_for_a_template_fails_only_its_model(
    tmp_path, monkeypatch
):
    deny(monkeypatch, Path, "is_file", "tokenizer_config.json")
    write_repository(tmp_path, {"m": TALKER, "other": model()})
    repository = load_repository(tmp_path, tolerant=True)
    assert list(repository.models) == ["other"]
    says(repository.faults["m"], "m/1/tokenizer_config.json", "Permission denied")


def test_a_template_has_what_hugging_faces_can_count_on():
    template = (
        "{% for m in messages * 2 %}{%- generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%%') }}{{ tools is none }}"
    )
    assert render_chat(template, {}, HELLO) == '{"role": "user", "content": "é<"}%True'


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 'ab' * 2000000 }}", "repeats a value"),
        ("{{ 9 ** 99999 }}", "too large"),
        ("{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "makes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_within_bounds(template, words):
    with pytest.raises(ValueError, match=words):
        render_chat(template, {}, HELLO)
