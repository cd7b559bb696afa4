"""What can be told about a `model.py` by reading it. It is never run here."""

import ast
import warnings
from pathlib import Path

from .findings import FileFault, Place

_TRITONS_CLASS, _COMPLETER = "TritonPythonModel", "auto_complete_config"


def parse(model_file: Path) -> ast.Module | None:
    """None if it is absent or faulty. The process that loads it will say what is wrong."""
    try:
        return _parse(model_file)
    except (OSError, SyntaxError, ValueError):
        return None


def check_syntax(model_file: Path) -> None:
    """Raises `ValueError` or `OSError`."""
    try:
        _parse(model_file)
    except SyntaxError as error:
        raise FileFault(error.msg, Place(model_file, error.lineno, error.offset)) from None


def _parse(model_file: Path) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # They are for whoever runs it.
        return ast.parse(model_file.read_bytes())


def defines_stream(tree: ast.Module) -> bool:
    """Whether it has a `batchline.Model` with `stream`."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    methods = {
        node.name
        for owner in classes
        if owner.bases
        for node in owner.body
        if isinstance(node, ast.FunctionDef)
    }
    return "stream" in methods and "predict" not in methods and not defines_tritons_class(tree)


def defines_tritons_class(tree: ast.Module) -> bool:
    return any(isinstance(n, ast.ClassDef) and n.name == _TRITONS_CLASS for n in ast.walk(tree))


def may_complete_config(tree: ast.Module) -> bool:
    """Whether it has `auto_complete_config`, or a model class that could get it from elsewhere."""
    has_class = has_method = imports_all = False
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=name) if name == _TRITONS_CLASS:
                has_class = True
                if node.decorator_list or any(ast.unparse(b) != "object" for b in node.bases):
                    return True
            case ast.alias(name="*"):
                imports_all = True
            case ast.alias() if (node.asname or node.name) == _TRITONS_CLASS:
                return True
            case ast.Name(id=name, ctx=ast.Store()) if name == _TRITONS_CLASS:
                return True
            case ast.FunctionDef(name=name) | ast.Name(id=name) | ast.Attribute(attr=name):
                has_method |= name == _COMPLETER
    return has_method if has_class else imports_all
