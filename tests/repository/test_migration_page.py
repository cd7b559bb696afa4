"""Holds the tables of docs/triton.md to the schema and to what is refused or ignored."""

import re

from batchline.repository import support
from batchline.repository.backends import ALTERNATIVES, BUILT_IN, PLATFORMS
from batchline.repository.schema import ModelConfigProto
from support import ROOT

PAGE = (ROOT / "docs" / "triton.md").read_text()


def section(heading):
    return PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def statuses(heading):
    rows = re.findall(r"^\| (`.*?`) \| (\w+) \|", section(heading), re.MULTILINE)
    pairs = [(name, status) for names, status in rows for name in re.findall("`(.*?)`", names)]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def leaves(descriptor, prefix=""):
    for field in descriptor.fields:
        inner = field.message_type
        if inner and inner.fields and not inner.GetOptions().map_entry:
            yield from leaves(inner, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def is_within(field, section):
    return f"{field}.".startswith(f"{section}.")


def test_every_field_of_the_schema_has_a_row_and_every_row_a_field():
    rows, fields = statuses("Configuration fields"), list(leaves(ModelConfigProto.DESCRIPTOR))
    assert [field for field in fields if not any(is_within(field, row) for row in rows)] == []
    assert [row for row in rows if not any(is_within(field, row) for field in fields)] == [
        "parameters.EXECUTION_ENV_PATH"
    ]


def test_each_field_has_the_status_that_it_gets():
    rows = statuses("Configuration fields")
    assert {field: status for field, status in rows.items() if status != "supported"} == (
        dict.fromkeys(support.IGNORED, "ignored") | dict.fromkeys(support.REFUSED, "refused")
    )


def test_the_supported_backends_are_the_built_in_ones():
    rows = statuses("Backends")
    assert {name for name in rows if rows[name] == "supported"} == {*BUILT_IN, "ensemble"}
    assert [name for name in PLATFORMS if f"`{name}`" not in section("Backends")] == []


def test_each_other_backend_on_the_page_has_advice_in_its_error():
    rows = statuses("Backends")
    assert {name for name in rows if rows[name] != "supported"} == set(ALTERNATIVES)
