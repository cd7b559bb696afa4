"""What import-linter cannot hold: that names are distinct, and that the map of the code is true."""

import ast
import re
from collections import Counter

from support import ROOT

FOLDERS = [path.parent for path in ROOT.glob("*/__init__.py")]


def classes(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name():
    files = [path for f in FOLDERS for path in f.rglob("*.py") if "starter" not in path.parts]
    names = Counter(node.name for path in files for node in classes(path))
    assert "QueueSession" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_each_stage_of_a_request_starts_in_a_file_that_its_row_names():
    rows = re.findall(r"^\| \d+ \|.*", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert rows
    for row in rows:
        methods = {
            f"{node.name}.{getattr(member, 'name', '')}"
            for link in re.findall(r"\]\(\.\./(\S+\.py)\)", row)
            for node in classes(ROOT / link)
            for member in node.body
        }
        starts = re.findall(r"`(\w+\.\w+)`", row.split("|")[-2])
        assert starts, row
        assert methods >= set(starts), row
