"""What `batchline run` says when a file or a flag could be taken in more than one way."""

import io
import tracemalloc

import numpy as np
import pytest

from batchline.cli.bulk.columns import Columns
from batchline.cli.bulk.origins import LocalOrigin
from batchline.cli.bulk.rows import CannotRun
from batchline.cli.bulk.runner import parcels
from batchline.cli.bulk.sources import ReadOptions, open_source
from batchline.repository.text_files import encoding_of
from support import says
from support.bulk import save
from support.models import config_of, tensor

NUMBERS = config_of(inputs=[tensor("X", [1], "FP64")])
WORDS = config_of(inputs=[tensor("X", [1], "BYTES")])


def npy(values, how=np.save):
    how(file := io.BytesIO(), np.array(values))
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    """Each row's one value or its error, and the notes. A name with no suffix is a folder."""

    def read(name, content, config=NUMBERS, inputs=(), **flags):
        path = tmp_path / name
        if not path.suffix:
            path.mkdir()
        save(path if path.suffix else path / "a.jsonl", content)
        unset = {"format": None, "encoding": None, "decimal": None, "has_header": True}
        source = open_source(
            LocalOrigin(path), Columns(config, inputs), ReadOptions(**unset | flags)
        )
        rows = [parcel.rows[0] for parcel in parcels(source, source.records(), 0, 1)]
        return [row.error or row.inputs["X"].item() for row in rows], "\n".join(source.notes)

    return read


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.csv", 'id,X\n1,1.250\n2,2.500\n3,3.125\n4,"4,5"\n', ["line 2", "line 5 has '4,5'"]),
        ("t.txt", "1,250\n2,500\n4.5\n", ["line 1 has '1,250'", "line 3 has '4.5'"]),
        ("t.txt", "1.250\n2.500\n1.234,5\n", ["'1.250'", "'1.234,5'"]),
        ("t.txt", "1.250\n4,5\n", ["line 1 has '1.250'", "line 2 has '4,5'"]),
    ],
    ids=range(4),
)
def test_a_stray_mark_does_not_turn_decimals_into_thousands(read, name, content, words):
    with pytest.raises(CannotRun) as caught:
        read(name, content)
    says(caught, "disagree about the decimal mark", "--decimal", *words)


def test_a_disagreement_far_into_a_file_is_named_and_fails_its_rows(read):
    rows, notes = read("t.txt", "0.5\n" * 3000 + "4,5\n1,250\n")
    assert rows[:3000] == [0.5] * 3000
    says(rows[3000], "'4,5'", "--decimal")
    says(rows[3001], "'1,250'", "--decimal")
    says(notes, "disagree", "line 3001")


def test_a_file_that_shows_its_thousands_is_read_so_with_a_note(read):
    rows, notes = read("t.txt", "1.234,5\n2.000\n")
    assert rows == [1234.5, 2000]
    says(notes, "'2.000'", "thousands")


@pytest.mark.parametrize(
    ("name", "content"), [("t.jsonl", '"1,5"\n["1.250"]\n'), ("t.npy", npy(["1,5", "1.250"]))]
)
def test_the_decimal_flag_reaches_numbers_in_strings(read, name, content):
    assert read(name, content, decimal=",")[0] == [1.5, 1250]


@pytest.mark.parametrize(
    ("name", "content", "config", "flags", "flag"),
    [
        ("t.npy", npy([1]), NUMBERS, {"encoding": "utf-16"}, "--encoding"),
        ("t.npz", npy([1], np.savez), NUMBERS, {"has_header": False}, "--no-header"),
        ("t.jsonl", "1", NUMBERS, {"has_header": False}, "--no-header"),
        ("t.jsonl", "1", NUMBERS, {"decimal": ","}, "--decimal"),
        ("t.txt", "a", WORDS, {"has_header": False}, "--no-header"),
        ("t.csv", "X\na", WORDS, {"decimal": ","}, "--decimal"),
        ("folder", "a", WORDS, {"encoding": "utf-16"}, "--encoding"),
        ("folder", "a", WORDS, {"decimal": ","}, "--decimal"),
    ],
    ids=range(8),
)
def test_a_flag_with_nothing_to_act_on_is_named(read, name, content, config, flags, flag):
    says(read(name, content, config, **flags)[1], f"{flag} has no effect")


@pytest.mark.parametrize(
    ("content", "config", "inputs", "words"),
    [
        ("X, May\nid,x\n1,a\n", WORDS, [], ["the header is line 1", "line 2 also"]),
        ("X,May,\nid,x,n\n1,a,b\n", WORDS, [], ["the header is line 1", "line 2 also"]),
        ("0,1\n0,1\n", NUMBERS, ["X=1"], ["only numbers", "data"]),
        ("X\nx;id\na;1;\n", WORDS, [], ["the header is line 1", "line 2 also"]),
    ],
    ids=range(4),
)
def test_a_header_that_is_in_doubt_is_named(read, content, config, inputs, words):
    says(read("t.csv", content, config, inputs)[1], *words)


def test_rows_that_end_in_a_delimiter_which_the_header_lacks_are_read_with_a_note(read):
    rows, notes = read("t.csv", "id,X\n1,2,\n3,4,\n5,6\n")
    assert rows == [2, 4, 6]
    says(notes, "3 cells", "2 columns")


@pytest.mark.parametrize(
    "end",
    [
        "Total,,3",
        ",Grand total:,3",
        " TOTALS (2 items),,3",
        "Summe,,3",
        "Gesamtergebnis,,3",
        "Totales,,3",
        "総計,,3",
        "Sum,,3\n\nAs of May,,0",
    ],
)
def test_a_row_of_totals_is_named_and_still_read(read, end):
    rows, notes = read("t.csv", f"id,name,X\n1,a,1\n2,b,2\n{end}\n")
    assert rows[:3] == [1, 2, 3]
    says(notes, "line 4", "totals", "read as data")


@pytest.mark.parametrize(
    "content", ["X\nsum\ntotal\n", "X,n\nSummer,1\nTotally,2\n", "id,X,n\n1,Total,2\n"]
)
def test_text_is_not_taken_for_a_row_of_totals(read, content):
    assert read("t.csv", content, WORDS)[1] == ""


def test_a_stray_delimiter_after_an_input_is_harmless(read):
    assert read("t.csv", "id,X\n1,2\n3,4,\n5,6\n")[0] == [2, 4, 6]


def test_a_delimiter_unlike_the_formats_is_named(read):
    assert read("t.dat", "id,X\n1,2\n", format="tsv") == (
        [2],
        r"its cells are split at ',', not '\t'",
    )


@pytest.mark.parametrize(
    ("name", "mark"), [("t.csv", "|"), ("t.csv", ";"), ("t.csv", "\t"), ("t.tsv", ",")]
)
def test_a_delimiter_that_no_header_confirms_is_named_with_a_way_out(read, name, mark):
    content = f"a{mark}b\nc{mark}d\n"
    _, notes = read(name, content, WORDS, ["X=1"], has_header=False)
    says(notes, f"split at {mark!r}", "--format lines")
    assert read(name, content, WORDS, format="lines") == (content.encode().splitlines(), "")


def test_a_line_for_excel_settles_the_delimiter_of_a_table_with_no_header(read):
    assert read("t.csv", "sep=,\na|b,1\n", WORDS, ["X=1"], has_header=False) == ([b"a|b"], "")
    assert "--format" not in read("t.csv", "sep=|\na|b\n", WORDS, ["X=1"], has_header=False)[1]


@pytest.mark.parametrize(
    ("name", "content", "flags", "words"),
    [
        ("folder", "{}", {"format": "jsonl"}, "--format jsonl"),
        ("folder", "a", {"inputs": ["X=b"]}, "column 'b'"),
        ("t.txt", "a", {"inputs": ["X=b"]}, "column 'b'"),
        ("t.jsonl", '["a"]', {"inputs": ["X=b"]}, "column 'b'"),
        ("t.npy", npy(["a"]), {"inputs": ["X=b"]}, "column 'b'"),
        ("t.npz", npy(["a"], np.savez), {"inputs": ["X=b"]}, "column 'b'"),
    ],
    ids=range(6),
)
def test_a_flag_that_cannot_be_honoured_is_refused(read, name, content, flags, words):
    with pytest.raises(CannotRun, match=words):
        read(name, content, WORDS, **flags)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "texts",
    [
        ["crème brûlée", "“CAFÉ”"],
        ["a line that is plain", "CAFÉ\u2019S", "déjà là"],  # The middle one is valid UTF-8 too.
        ["5 € each"],
        ["\x1b[31mred\x1b[0m and so on, in colour", "é"],
    ],
    ids=range(4),
)
def test_text_is_read_in_the_encoding_that_it_was_saved_in(read, texts, encoding):
    rows, notes = read("t.txt", "\n".join(texts).encode(encoding), WORDS)
    assert rows == [text.encode() for text in texts]
    assert ("Windows-1252" in notes) == (encoding == "cp1252")


def test_a_damaged_row_does_not_change_how_the_others_are_read(read):
    rows, _ = read("t.txt", b"the first line is plain\ncaf\xe9\n" + "déjà\n".encode(), WORDS)
    says(rows[1], "line 2", "--encoding")
    assert rows[2] == "déjà".encode()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_one_accent_far_into_a_file_counts_and_the_file_is_not_held(tmp_path, encoding):
    encoding_of(save(tmp_path / "warm", "é".encode(encoding)))  # The library loads its tables.
    path = save(tmp_path / "t", (("a" * 999 + "\n") * 10_000 + "café\n").encode(encoding))
    tracemalloc.start()
    try:
        assert encoding_of(path) == encoding
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
