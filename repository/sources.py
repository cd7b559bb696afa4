"""What can be told about a `model.py` by reading it. It is never run here."""

import ast
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from .findings import FileFault, Place

_TRITONS_CLASS = "TritonPythonModel"
_COMPLETER = "auto_complete_config"

#: A class, followed by those that it inherits from.
_Lineage: TypeAlias = list[ast.ClassDef]
#: A module's classes, by the names that it knows them by, such as `Base` or `batchline.Model`.
_Classes: TypeAlias = dict[str, _Lineage]
#: Markers in a lineage: for `batchline.Model`, and for a class whose source is elsewhere.
_MODEL, _UNSEEN = (ast.ClassDef(name, [], [], [], []) for name in ("Model", "Unseen"))


def parse(model_file: Path) -> ast.Module | None:
    """None if the file is absent or faulty. The process that loads it will say what is wrong."""
    try:
        return check_syntax(model_file)
    except (OSError, ValueError):
        return None


def check_syntax(model_file: Path) -> ast.Module:
    """Parse the file. Raises `ValueError` or `OSError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Warnings are for whoever runs the file.
            return ast.parse(model_file.read_bytes())
    except SyntaxError as error:
        raise FileFault(error.msg, Place(model_file, error.lineno, error.offset)) from None


def serves_stream(model_file: Path, model_directory: Path) -> bool:
    """Whether the class that will be served answers with `stream` or `step`, not `predict`."""
    names = _classes_in(model_file, (model_file.parent, model_directory), {})
    if _TRITONS_CLASS in names:
        return False
    subclasses = [each for name, each in names.items() if "." not in name and len(each) > 1]
    # If no class is seen to lead to `batchline.Model`, one does so through an installed package.
    models = [c for c in subclasses if _MODEL in c] or [c for c in subclasses if _UNSEEN in c]
    bases = {base for lineage in models for base in lineage[1:]}
    most_derived = [lineage for lineage in models if lineage[0] not in bases]
    return set(filter(None, map(_way_to_answer, most_derived))) == {"stream"}


def _way_to_answer(lineage: _Lineage) -> str | None:
    """Whether a class answers by "predict" or by "stream". None if its source does not show.

    The nearest class with either method decides. One with both counts as "predict", which leaves
    it to the configuration to say that the model is decoupled. `step` alone counts as "stream".
    """
    has_step = False
    for owner in lineage:
        methods = {node.name for node in owner.body if isinstance(node, ast.FunctionDef)}
        if found := [name for name in ("predict", "stream") if name in methods]:
            return found[0]
        has_step |= "step" in methods
    # Beside either of those, or unless the class is seen to derive from `batchline.Model`, `step`
    # may be just a helper.
    return "stream" if has_step and _MODEL in lineage else None


def _classes_in(file: Path, search: Sequence[Path], read: dict[Path, _Classes]) -> _Classes:
    """The classes that a file defines or imports, following imports into the `search` folders.

    `read` has the result for each file so far, so that an import cycle ends.
    """
    if file in read:
        return read[file]
    names = read[file] = {}

    def imported(module: str) -> _Classes:
        if module.partition(".")[0] == "batchline":
            return {"Model": [_MODEL]}
        stem = module.replace(".", "/")
        places = (file.parent, *search)
        paths = (place / name for place in places for name in (f"{stem}.py", f"{stem}/__init__.py"))
        path = next(filter(Path.is_file, paths), None) if module else None
        return _classes_in(path, search, read) if path else {}

    for node in _statements(parse(file) or ast.Pass()):
        match node:
            case ast.Import():
                for alias in node.names:
                    theirs = imported(alias.name).items()
                    names |= {f"{alias.asname or alias.name}.{n}": c for n, c in theirs}
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                names |= imported(node.module or "")
            case ast.ImportFrom():
                found = imported(node.module or "")
                names |= {a.asname or a.name: found.get(a.name, [_UNSEEN]) for a in node.names}
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Attribute()):
                names[name] = names.get(ast.unparse(node.value), [_UNSEEN])
            case ast.ClassDef():
                parents = (names.get(ast.unparse(base), [_UNSEEN]) for base in node.bases)
                names[node.name] = [node, *dict.fromkeys(itertools.chain(*parents))]
    return names


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that run on import, including those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(child)


def has_tritons_class(tree: ast.Module) -> bool:
    return any(_name_bound_by(node) == _TRITONS_CLASS for node in ast.walk(tree))


def _name_bound_by(node: ast.AST) -> str | None:
    """The name that a class statement, an import or an assignment binds."""
    match node:
        case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return name
        case ast.alias():
            return node.asname or node.name
    return None


def may_complete_config(tree: ast.Module) -> bool:
    """Whether the file has `auto_complete_config`, or a model class that could inherit it."""
    has_class = has_method = imports_all = False
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) if name == _TRITONS_CLASS:
                has_class = True
                if node.decorator_list or any(ast.unparse(b) != "object" for b in node.bases):
                    return True
            case ast.alias(name="*"):
                imports_all = True
            case _ if _name_bound_by(node) == _TRITONS_CLASS:
                return True
            case ast.FunctionDef(name=name) | ast.Name(id=name) | ast.Attribute(attr=name):
                has_method |= name == _COMPLETER
    return has_method if has_class else imports_all
