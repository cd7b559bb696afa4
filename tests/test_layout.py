"""What import-linter cannot hold: that names are distinct, and that the map of the code is true."""

import ast
import re
from collections import Counter

from support import ROOT

FOLDERS = [path.parent for path in ROOT.glob("*/__init__.py")]


def classes(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]


def functions(path):
    """The names of a file's functions, and of its methods as `Class.method`."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{getattr(member, 'name', '')}" for member in node.body)
        elif isinstance(node, ast.FunctionDef):
            yield node.name


def test_no_two_classes_share_a_name():
    files = [path for f in FOLDERS for path in f.rglob("*.py") if "starter" not in path.parts]
    names = Counter(node.name for path in files for node in classes(path))
    assert "QueueSession" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_each_stage_of_a_way_starts_in_a_file_that_its_row_names():
    rows = re.findall(r"^\| \d+ \|.*", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert rows
    for row in rows:
        links = re.findall(r"\]\(\.\./(\S+\.py)\)", row)
        starts = re.findall(r"`([\w.]+)`", row.split("|")[-2])
        assert starts, row
        assert {name for link in links for name in functions(ROOT / link)} >= set(starts), row
