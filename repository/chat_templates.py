"""Finds the chat template of each model that generates text, and puts it in its configuration."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.config import Document
from ..core.openai_task import GENERATE, openai_task
from .findings import FileFault, Place
from .model_folder import ModelFolder
from .text_files import DAMAGED, encoding_of, open_text

_TEMPLATE = "chat_template.jinja"
_TOKENIZER = "tokenizer_config.json"
#: Every role reads the registered configuration, of which the template becomes a part.
_MAX_TEMPLATE_CHARACTERS = 2**18


def add_chat_templates(folders: Mapping[str, ModelFolder]) -> None:
    """A template that cannot be used is only a warning, since the model serves all but chat."""
    for folder in filter(_generates, folders.values()):
        candidates = _template_folders(folders, folder, version=None, seen=set())
        try:
            chat = next(filter(None, map(_read_chat, candidates)), None)
        except FileFault as fault:
            problem = f"the chat template in {fault.place.file.name} cannot be used: {fault}"
            folder.warn(fault.place, problem)
            chat = {"fault": problem}
        except OSError as error:  # A folder cannot be entered.
            folder.fault("", str(error))
            continue
        if chat:
            folder.document.setdefault("derived", {})["chat"] = chat


def _generates(folder: ModelFolder) -> bool:
    with contextlib.suppress(ValueError):  # The fault is among the folder's findings.
        task = folder.config and openai_task(folder.config)
        return task is not None and task.name == GENERATE
    return False


def _template_folders(
    folders: Mapping[str, ModelFolder], folder: ModelFolder, version: int | None, seen: set[str]
) -> Iterator[Path]:
    """Where a template may lie, best first. An ensemble's is often with its tokenizer."""
    seen.add(folder.name)
    yield folder.directory / str(folder.versions[-1] if version is None else version)
    yield folder.directory
    for step in folder.config.steps if folder.config else ():
        if step.model in folders and step.model not in seen:
            yield from _template_folders(folders, folders[step.model], step.version, seen)


def _read_chat(folder: Path) -> Document | None:
    """The template in this folder with its special tokens, if it has one. Raises `FileFault`."""
    path = folder / _TOKENIZER
    settings = _read_settings(path) if path.is_file() else {}
    template = settings.get("chat_template")
    if (folder / _TEMPLATE).is_file():
        path = folder / _TEMPLATE
        template = _read(path)
    if template is None:
        return None
    from ..core.chat_template import compile_template  # Only models that chat pay for Jinja.

    try:
        compile_template(source := _source(template))
    except ValueError as error:
        raise FileFault(str(error), Place(path)) from None
    return {"template": source, "tokens": _special_tokens(settings)}


def _source(template: object) -> str:
    if isinstance(template, list):  # Named templates, of which the others are for tools.
        named = (each for each in template if isinstance(each, dict))
        template = next((t.get("template") for t in named if t.get("name") == "default"), None)
    if not isinstance(template, str):
        raise ValueError("it must be a string, or a list with one that is named 'default'")
    if not template.strip():
        raise ValueError("it is empty")
    if len(template) > _MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"it has more than {_MAX_TEMPLATE_CHARACTERS:,} characters")
    return template


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(_read(path))
    except json.JSONDecodeError as error:
        place = Place(path, error.lineno, error.colno)
        raise FileFault(f"it is not valid JSON: {error.msg}", place) from None
    except RecursionError:
        raise FileFault("it nests too deeply", Place(path)) from None
    if not isinstance(settings, dict):
        raise FileFault("it is not a JSON object", Place(path))
    return settings


def _read(path: Path) -> str:
    try:
        with open_text(path, encoding_of(path)) as file:
            text = file.read()
    except OSError as error:
        raise FileFault(str(error), Place(path)) from None
    if DAMAGED in text:
        raise FileFault("it is not UTF-8; save the file as UTF-8", Place(path))
    return text
