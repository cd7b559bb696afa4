"""A run that release 0.1.0 began carries on, unless that release counted other rows."""

import json

import pytest

from support import says
from support.bulk import run_file, save
from support.models import model

MODELS = {"m": model()}

ALIKE = {
    "plain": ("t.csv", "id,X\n1,1\n\n2,2\n3,3\n"),
    "a title": ("t.csv", "X\nid,X\n1,1\n2,2\n"),
    "an exact repeat": ("t.csv", "id, X\n1, 1\nid, X\n2, 2\n"),
    "a header of numbers": ("t.csv", "0,1\n1,1\n2,2\n", "--input", "X=1"),
    "no header": ("t.csv", "1\n2\n3\n", "--no-header"),
    "a cell of two lines": ("t.tsv", 'id\tX\n"a\nb"\t1\n"c\t2\n'),
    "lines": ("t.txt", "1\n2\n"),
}
UNLIKE = {
    "a repeat in another case": ("t.csv", "id,X\n1,1\n2,2\nid,x\n3,3\n4,4\n"),
    "a repeat of numbers": ("t.csv", "0,1\n1,1\n0,1\n2,2\n", "--input", "X=1"),
    "a repeat of one title": ("t.csv", "X\n1\nX\n2\n"),
    "a repeat with spaces": ("t.csv", "id, X,\n1, 1,\nid, X,\n2, 2,\n"),
    "a title of two cells": ("t.csv", "X,May\nid,X,n\n1,1,1\n2,2,2\n"),
    "stray quotes": ("t.tsv", 'id\tX\tn\n"a\t1\tb\nc\t2\t5"\nd\t3\te\n'),
    "an empty line between stray quotes": ("t.tsv", 'id\tX\n"a\t1\n\n5"\t2\n'),
    "a repeated title": ("t.csv", "May\nid,X\n1,1\nMay\nid,X\n2,2\n"),
    "a line for Excel": ("t.csv", "sep=;\n1\n2\n", "--no-header"),
}


def stop_after_one_row(out, *, as_old_release):
    save(out, out.read_text().splitlines(keepends=True)[0])
    if as_old_release:
        path = out.with_name(f".{out.name}.run")
        record = json.loads(path.read_text())
        save(
            path, json.dumps({key: record[key] for key in ("the input", "the model", "the flags")})
        )


@pytest.mark.parametrize("how", ALIKE | UNLIKE)
@pytest.mark.parametrize("as_old_release", [False, True])
def test_a_run_carries_on_only_with_the_rows_that_it_counted(served, tmp_path, how, as_old_release):
    name, content, *flags = (ALIKE | UNLIKE)[how]
    file = save(tmp_path / name, content)
    out = run_file(served, "m", file, *flags).out
    whole = out.read_text()
    stop_after_one_row(out, as_old_release=as_old_release)
    part, done = out.read_text(), run_file(served, "m", file, *flags)
    if as_old_release and how in UNLIKE:
        assert (done.status, out.read_text()) == (1, part)
        says(done.said, "release 0.1.0", "counted", "--overwrite")
    else:
        assert (done.status, out.read_text()) == (0, whole)
