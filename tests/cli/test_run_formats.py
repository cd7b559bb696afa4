"""What `batchline run` makes of Parquet, workbooks, JSON arrays and gzip, with no server."""

import datetime
import decimal
import gzip
import importlib.util
import io
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

from batchline.cli.bulk import json_rows, parquet_limits
from batchline.cli.bulk.kept import as_json
from batchline.cli.bulk.rows import CannotRun
from support import says
from support.bulk_sources import VECTORS, WORDS, inputs_of, parquet
from support.bulk_sources import source as source
from support.models import config_of, tensor

ROWS = [{"id": "007", "text": "café", "price": 1.5}, {"id": "b", "text": "12", "price": -1234.25}]
CSV = "id,text,price\n007,café,1.5\nb,12,-1234.25\n"
LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


ONE, TWO = (parquet(pa.Table.from_pylist([row])) for row in ROWS)
SAME = {
    "parquet": ("t.parquet", parquet(pa.Table.from_pylist(ROWS), row_group_size=1)),
    "spark's folder": (
        "t",
        {"t/p0.parquet": ONE, "t/p1.parquet": TWO, "t/_SUCCESS": "", "t/.c": ""},
    ),
    "a glob": ("t/**/*.parquet", {"t/a.parquet": ONE, "t/b/c.parquet": TWO, "t/README.md": "-"}),
    "pandas' name for it": (
        "t.parquet.gzip",
        parquet(pa.Table.from_pylist(ROWS), compression="gzip"),
    ),
    "gzipped csv": ("t.CSV.gz", gzip.compress(CSV.encode("utf-16"))),
    "gzip in two members": (
        "t.csv.gz",
        b"".join(gzip.compress(c.encode()) for c in (CSV[:9], CSV[9:])),
    ),
    "gzip that a browser undid": ("t.csv.gz", CSV),
    "gzipped lines": ("t.jsonl.gz", gzip.compress(LINES.encode())),
    "an array": ("t.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
    "a gzipped array": ("t.json.gz", gzip.compress(json.dumps(ROWS).encode())),
    "lines named .json": ("t.json", LINES),
    "a workbook": ("t.xlsx", workbook(Empty=[], Data=CELLS, Notes=[["x"]])),
    "a workbook as typed": (
        "t.xlsx",
        workbook(
            Data=[
                ["Prices"],
                [],
                [None, "Id", " Text ", "PRICE"],
                [None, "007", "café", "1,5"],
                [],
                [None, "b", 12, -1234.25],
            ]
        ),
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_each_format_gives_the_same_rows_and_ids(source, case):
    opened = source(*SAME[case], keep=["id"])
    expected = [[["café".encode()], [1.5]], [[b"12"], [-1234.25]]]
    assert (inputs_of(opened), opened.count()) == (expected, 2)
    assert list(opened.kept_from(0)) == [["007"], ["b"]]
    assert (inputs_of(opened, 1), list(opened.kept_from(1))) == (expected[1:], [["b"]])


NESTED = [
    {"doc": {"id": 1, "turns": [{"say": "a"}, {"say": "b"}]}},
    {"doc": {"id": 2, "turns": []}},
    {"doc": None},
]


@pytest.mark.parametrize("path", ["doc.turns.1.say", "doc.turns[-1].say"])
@pytest.mark.parametrize(
    "file",
    [("t.json", json.dumps(NESTED)), ("t.pq", parquet(pa.Table.from_pylist(NESTED)))],
    ids="jp",
)
def test_a_nested_member_feeds_an_input_or_is_kept(source, file, path):
    opened = source(*file, WORDS, [f"TEXT={path}"], ["doc.id"])
    good, *bad = inputs_of(opened)
    assert good == [[b"b"]]
    assert [error.partition(": input 'TEXT'")[0] for error in bad] == ["index 1", "index 2"]
    assert list(opened.kept_from(0)) == [[1], [2], [None]]


def test_parquet_is_taken_up_at_any_row(source, monkeypatch):
    monkeypatch.setattr(parquet_limits, "_BATCH_ROWS", 2)
    numbers = np.arange(7)
    files = {
        f"t/part={part}/0.parquet": parquet(
            {"a": numbers + 7 * part, "b": numbers}, row_group_size=3
        )
        for part in range(2)
    }
    opened = source("t", files, VECTORS, ["X=a..b"], ["part"])
    for first in range(15):
        assert inputs_of(opened, first) == [[[n, n % 7]] for n in range(first, 14)]
        assert list(opened.kept_from(first)) == [[str(n // 7)] for n in range(first, 14)]


def test_an_array_may_be_cut_into_chunks_anywhere(source, monkeypatch):
    items = [123456789, [1, -20], "[3]", 4.0e1, {"X": [5], "odd": '\\"],[\n😀' * 9}, 6]
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", size)
        found = inputs_of(source("t.json", json.dumps(items), VECTORS))
        assert found == [[[123456789]], [[1, -20]], [[3]], [[40]], [[5]], [[6]]]


def test_a_sheet_is_chosen_by_name_or_columns_and_its_rows_are_numbered_as_shown(source):
    content = workbook(Cover=[["text"], ["no"]], Data=[[], [], ["X"], [1], ["two"]])
    says(source("t.xlsx", content, WORDS).notes[0], "'Cover' is read", "'Data'", "--sheet")
    assert inputs_of(source("t.xlsx", content, WORDS, ["TEXT=X"], sheet="data"))[0] == [[b"1"]]
    good, bad = inputs_of(source("t.xlsx", content, VECTORS))
    assert (good, bad[:6]) == ([[1]], "row 5:")


def test_with_no_header_a_sheets_columns_are_numbered_from_a_as_in_its_csv(source):
    sheet = workbook(Data=[[], [None, 1, 2, 3]])
    for file in [("t.xlsx", sheet), ("t.csv", ",,,\n,1,2,3\n")]:
        assert inputs_of(source(*file, VECTORS, ["X=2..3"], has_header=False)) == [[[1, 2]]]
    assert inputs_of(source("t.xlsx", sheet, VECTORS, has_header=False)) == [[[1, 2, 3]]]
    keeping = source("t.xlsx", sheet, VECTORS, keep=["2"], has_header=False)
    assert (inputs_of(keeping), list(keeping.kept_from(0))) == ([[[1, 2, 3]]], [[1]])


@pytest.mark.parametrize("total", [3, "=SUM(B2:B3)"])
def test_a_sheets_row_of_totals_is_named_and_still_read(source, total):
    sheet = workbook(Data=[["id", "X"], [1, 1], [2, 2], ["Total", total]])
    opened = source("t.xlsx", sheet, VECTORS)
    assert opened.count() == 3
    [note] = opened.notes
    says(note, "row 4", "'Total'", "read as data")


def test_a_short_row_above_a_repeated_header_is_data(source):
    content = "Report,May\nid,X,note\n1,1,a\n2,2,\nid,X,note\n3,3,c\n"
    assert inputs_of(source("t.csv", content, VECTORS)) == [[[1]], [[2]], [[3]]]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_row_that_may_be_the_title_of_a_joined_table_fails(source, name):
    lines = ["Report May", "X,id", "1", "2,a", "2025", "X,id", "3"]
    is_csv = name == "t.csv"
    content = "\n".join(lines) if is_csv else workbook(Data=[line.split(",") for line in lines])
    one, two, title, three = inputs_of(source(name, content, VECTORS, keep=["id"]))
    assert [one, two, three] == [[[1]], [[2]], [[3]]]
    says(title, " 5: ", "may be a title")


def test_a_row_that_begins_as_the_title_does_fails_above_a_repeated_header(source):
    content = "Report,2024\nid,X,note\n1,1,a\nReport,2025\nid,X,note\n3,3,c\n"
    one, title, three = inputs_of(source("t.csv", content, VECTORS))
    assert [one, three] == [[[1]], [[3]]]
    says(title, "line 4", "may be a title")


def test_a_sheet_may_repeat_a_header_that_has_years(source):
    header = ["name", 2020, 2021]
    content = workbook(Data=[header, ["a", 1, 2], header, ["b", 3, 4]])
    assert inputs_of(source("t.xlsx", content, VECTORS, ["X=2020..2021"])) == [[[1, 2]], [[3, 4]]]


def test_a_range_of_columns_must_mean_the_same_in_every_part(source):
    files = {f"t/{names}.pq": parquet({n: [1] for n in names}) for names in ("abcd", "acbd")}
    with pytest.raises(CannotRun) as caught:
        source("t", files, VECTORS, ["X=a..d"])
    says(caught, "acbd.pq", "a..d", "abcd.pq", "name each column")
    assert inputs_of(source("t", files, VECTORS, ["X=a,b,c,d"])) == [[[1, 1, 1, 1]]] * 2


@pytest.mark.parametrize("glob", ["t/**/*.pq", "t/*/*.pq"])
def test_a_glob_reads_a_folder_once_however_many_links_lead_to_it(source, tmp_path, glob):
    (tmp_path / "t").mkdir()
    for link, target in {"latest": "year=1", "year=2": "../far", "z": "../far"}.items():
        (tmp_path / "t" / link).symlink_to(target)
    opened = source(glob, {"t/year=1/p.pq": ONE, "far/p.pq": TWO}, keep=["id,year"])
    assert list(opened.kept_from(0)) == [["007", "1"], ["b", "2"]]


@pytest.mark.parametrize("image", ["a.jpg", "_DSC0001.JPG"])
def test_images_beside_a_parquet_file_are_each_a_row(source, image):
    opened = source("t", {f"t/{image}": "pixels", "t/metadata.parquet": ONE}, WORDS)
    assert inputs_of(opened) == [[[b"pixels"]], [[ONE]]]
    says(opened.notes[0], "sent whole", "metadata.parquet")


def test_parts_may_differ_in_encoding_lack_a_kept_column_or_be_empty(source):
    files = {
        "t/0.pq": parquet({}),
        "t/1.pq": parquet({"text": ["a"], "kind": pa.array(["u"]).dictionary_encode()}),
        "t/2.pq": parquet({"text": np.zeros(0), "kind": np.zeros(0)}),
        "t/3.pq": parquet({"late": [7], "kind": pa.array(["v"], pa.large_string()), "text": ["b"]}),
    }
    opened = source("t", files, WORDS, keep=["kind,late"])
    assert inputs_of(opened) == [[[b"a"]], [[b"b"]]]
    assert list(opened.kept_from(0)) == [["u", None], ["v", 7]]
    says(opened.notes[0], "'late' is null", "1.pq")
    assert list(source("t", files, WORDS, keep=["late"]).kept_from(0)) == [[None], [7]]


def test_sparks_last_day_does_not_wrap_around(source):
    table = {"text": ["a"], "until": [datetime.datetime(9999, 12, 31)]}
    content = parquet(table, use_deprecated_int96_timestamps=True, store_schema=False)
    opened = source("t.parquet", content, WORDS, keep=["until"])
    assert list(opened.kept_from(0)) == [["9999-12-31 00:00:00.000000"]]


def test_kept_times_and_decimals_are_plain_text_at_any_depth(source):
    time, shown = pa.timestamp("ns"), "1970-01-01 00:00:00.000000001"
    kept = {
        "list": pa.array([[{"at": 1}]], pa.list_(pa.struct({"at": time}))),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), time)),
        "cost": pa.array([decimal.Decimal(0)], pa.decimal128(20, 8)),
    }
    opened = source("t.parquet", parquet({"text": ["a"], **kept}), WORDS, keep=list(kept))
    assert as_json(next(opened.kept_from(0))) == [[{"at": shown}], [["k", shown]], "0.00000000"]


def test_an_error_or_an_unsaved_formula_in_a_sheet_fails_only_a_row_that_needs_it(source):
    rows = [["text", "id"], ["#N/A", 1], ["a", "#REF!"], ["#DIV/0!"], ["=1+1"]]
    content = workbook(Cover=[["x"]], Data=[[], *([None, *row] for row in rows)])
    opened = source("t.xlsx", content, WORDS, keep=["id"])
    missing, good, alone, formula = inputs_of(opened)
    assert (missing, good) == ("row 3: input 'TEXT' holds the error '#N/A'", [[b"a"]])
    says(alone, "row 5", "#DIV/0!")
    says(formula, "row 6", "'=1+1'", "no saved value")
    assert list(opened.kept_from(0)) == [[1], ["#REF!"], [None], [None]]


@pytest.mark.parametrize("row", [[1, 2, "=1+2"], ["=1+2", 1, 2]])
def test_an_outer_column_of_unsaved_formulas_is_not_lost(source, row):
    [found] = inputs_of(source("t.xlsx", workbook(Data=[row]), VECTORS, has_header=False))
    says(found, "row 1", "'=1+2'", "no saved value")


def test_a_long_id_in_a_sheet_keeps_the_digits_that_were_stored_and_is_named(source):
    plain = zipfile.ZipFile(io.BytesIO(workbook(Data=[["text", "id"], ["a", 424242]])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name).replace(b">424242<", b">%d<" % (2**60 + 1)))
    opened = source("t.xlsx", file.getvalue(), WORDS, keep=["id"])
    assert list(opened.kept_from(0)) == [[2**60 + 1]]
    says(opened.notes[0], "row 2: 'id'", "15 digits")


def zip_bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(65 * 2**20))
    return file.getvalue()


def stray_cell(place, value="x"):
    book = openpyxl.Workbook()
    book.active["A1"], book.active[place] = "text", value
    book.save(file := io.BytesIO())
    return file.getvalue()


def deep_struct():
    value = "a"
    for _ in range(101):
        value = {"a": value}
    return parquet({"text": [value]}, store_schema=False)


def repeated_entry():
    texts = pa.DictionaryArray.from_arrays(np.zeros(300, np.int32), ["a" * 2**20])
    return parquet({"text": pa.ListArray.from_arrays([0, 300], texts)}, store_schema=False)


REFUSED = {
    "one long text, many times in a row": ("t.parquet", repeated_entry, {}, "268,435,456 bytes"),
    "a gzip bomb": ("t.csv.gz", lambda: gzip.compress(bytes(2**20)) * 65, {}, "200 times"),
    "gzip cut short": ("t.csv.gz", gzip.compress(CSV.encode())[:-5], {}, "cut short"),
    "a zip bomb": ("t.xlsx", zip_bomb, {}, "200 times"),
    "a cell in the far corner": ("t.xlsx", lambda: stray_cell("XFD1048576"), {}, "2 GiB"),
    "a cell that is just too far": ("t.xlsx", lambda: stray_cell("CL1000000"), {}, "2 GiB"),
    "a formula that is too far": ("t.xlsx", lambda: stray_cell("XFD5000", "=1"), {}, "2 GiB"),
    "no such sheet": ("t.xlsx", workbook(Data=CELLS), {"sheet": "Dat"}, "are 'Data'"),
    "an empty sheet": ("t.xlsx", workbook(Data=CELLS, B=[]), {"sheet": "B"}, "sheet 'B' is empty"),
    "a table named .txt": ("t.txt", "id\tbody\n", {"inputs": ["TEXT=body"]}, "--format tsv"),
    "a deep array": ("t.json", "[" * 100_000, {}, "100 levels"),
    "a deep line": ("t.jsonl", "[" * 101 + "]" * 101, {}, "100 levels"),
    "a deep struct": ("t.parquet", deep_struct, {}, "deep"),
    "an array cut short": ("t.json", '[\n"a",\n"b"', {}, "line 3: the array is cut short"),
    "a stray comma": ("t.json", '["a",\n]', {}, "line 2: it is not JSON"),
    "arrays on lines": ("t.json", '["a"]\n["b"]', {}, "--format jsonl"),
    "an object": ("t.json", json.dumps({"rows": ROWS}, indent=1), {}, "neither an array"),
    "parquet cut short": ("t.parquet", ONE[:-3], {}, "as Parquet"),
    "a part that differs": ("t", {"t/a.pq": ONE, "t/b.pq": parquet({"z": [1]})}, {}, "b.pq: there"),
    "a mixed folder": ("t", {"t/a.pq": ONE, "t/b.csv": CSV}, {"keep": ["id"]}, "such as b.csv"),
    "an iceberg table": ("t", {"t/a.pq": ONE, "t/metadata/v1.metadata.json": "{}"}, {}, "Iceberg"),
    "pandas' columns": ("t.json", '{"text":{"0":"a","1":"b"}}', {}, "orient='records'"),
    "an id that another part's floats cannot hold": (
        "t",
        {f"t/{n}.pq": parquet({"text": ["a"], "id": [n]}) for n in (2**60 + 1, 0.5)},
        {"keep": ["id"]},
        "does not fit the double",
    ),
    "a delta table": ("t", {"t/a.parquet": ONE, "t/_delta_log/0.json": "{}"}, {}, "Delta"),
    "a glob of tables": ("*.csv", {"a.csv": CSV}, {}, "only Parquet"),
    "a glob of nothing": ("*.parquet", {}, {}, "no file matches"),
    "no such column": ("t.parquet", ONE, {"keep": ["ids"]}, "did you mean 'id'"),
    "no such member": ("t.jsonl", LINES, {"keep": ["ids"]}, "did you mean 'id'"),
    "no columns": ("t.txt", "a", {"keep": ["id"]}, "a row has none"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_serve_is_refused_before_any_row(source, case):
    name, content, flags, words = REFUSED[case]
    with pytest.raises(CannotRun) as caught:
        source(name, content() if callable(content) else content, WORDS, **flags)
    says(caught, name, words)


def test_long_lists_of_words_are_no_bomb(source):
    rows = [[]] + [[f"word {row} {n}" for n in range(3000)] for row in range(9)]
    opened = source(
        "t.parquet", parquet({"X": rows}), config_of(inputs=[tensor("X", [-1], "BYTES")])
    )
    assert inputs_of(opened) == [[[word.encode() for word in row]] for row in rows]


def test_a_parquet_bomb_is_refused_from_its_footer(source, monkeypatch):
    monkeypatch.setattr(parquet_limits, "_FREE_BYTES", 2**20)
    zeros = pa.FixedSizeListArray.from_arrays(np.zeros(2**20, np.int32), 2**20)
    with pytest.raises(CannotRun, match=r"'X\.list\.element' expands"):
        source("t.parquet", parquet({"X": zeros}), VECTORS)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("t.parquet", "pyarrow", "[parquet]"), ("t.xlsx", "python_calamine", "[xlsx]")],
)
def test_a_missing_extra_is_named(source, monkeypatch, name, module, extra):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == module else find(n))
    with pytest.raises(CannotRun) as caught:
        source(name, "-")
    says(caught, f"pip install 'batchline{extra}'")


@pytest.mark.parametrize("name", ["t.parquet", "t.json", "t.jsonl.gz"])
def test_a_file_is_never_held_whole(source, name):
    count, width = 6000, 8000
    data = np.random.default_rng(0).bytes(count * width // 2).hex()
    texts = [data[start : start + width] for start in range(0, len(data), width)]
    content = {
        "t.parquet": lambda: parquet({"text": texts}, write_batch_size=64),
        "t.json": lambda: '["' + '","'.join(texts) + '"]',
        "t.jsonl.gz": lambda: gzip.compress(('"' + '"\n"'.join(texts) + '"').encode(), 0),
    }[name]()
    opened, before, arrows_peak = source(name, content, WORDS), pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in opened.records():
            arrows_peak = max(arrows_peak, pa.total_allocated_bytes() - before)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert opened.count() == count
    assert peak + arrows_peak < count * width * 0.7
