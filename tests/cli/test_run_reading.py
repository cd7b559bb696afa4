"""What `batchline run` makes of a file, with no server."""

import json

import numpy as np
import pytest

from batchline.cli.bulk.columns import Columns
from batchline.cli.bulk.origins import LocalOrigin
from batchline.cli.bulk.rows import CannotRun
from batchline.cli.bulk.runner import parcels
from batchline.cli.bulk.sources import ReadOptions, open_source
from support import says
from support.bulk import save, saved
from support.models import config_of, tensor

TEXT, PRICE = tensor("TEXT", [1], "BYTES"), tensor("PRICE", [1], "FP64")
SHOP, WORDS = config_of(inputs=[TEXT, PRICE]), config_of(inputs=[TEXT])
PRICES = config_of(inputs=[PRICE])
VECTORS = config_of(inputs=[tensor("X", [-1], "FP32")])

CLEAN = 'id,TEXT,PRICE\n1,café,1.5\n2,"a, b",-1234.25\n'
CLEAN_ROWS = [{"TEXT": ["café".encode()], "PRICE": [1.5]}, {"TEXT": [b"a, b"], "PRICE": [-1234.25]}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, config=SHOP, inputs=(), **flags):
        path = tmp_path / name if content is None else save(tmp_path / name, content)
        unset = {"format": None, "encoding": None, "decimal": None, "has_header": True}
        source = open_source(
            LocalOrigin(path), Columns(config, inputs), ReadOptions(**unset | flags)
        )
        rows = [parcel.rows[0] for parcel in parcels(source, source.records(), 0, 1)]
        return [row.error or {n: a.tolist() for n, a in row.inputs.items()} for row in rows]

    return read


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "ctrl-z": CLEAN + "\x1a",
    "ctrl-z on the last line": CLEAN.rstrip() + "\x1a",
    "a title": "Prices, as of May\n\n" + CLEAN,
    "a padded title": "Prices,,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "another case": CLEAN.replace("TEXT,PRICE", " Text , price"),
    "a joined file": 'id,TEXT,PRICE\n1,café,1.5\n\ufeffid,TEXT,PRICE\n2,"a, b",-1234.25\n',
    "a joined file in another case": CLEAN.replace("\n2,", "\nID,Text, price,\n2,"),
    "a joined file with an uneven header": CLEAN.replace("\n2,", "\nid,TEXT,PRICE\n2,").replace(
        ",PRICE", ", PRICE"
    ),
    "joined files with a title": "Prices, May\nin euros\n\n"
    + CLEAN.replace("\n2,", "\nPrices, May,\nin euros\n\nid,TEXT,PRICE\n2,"),
    "joined files with a line for Excel": "sep=;\nTEXT;PRICE\ncafé;1,5\n"
    "sep=;\nTEXT;PRICE\na, b;-1234,25\n",
    "a title above only the first joined file": "Prices\n"
    + CLEAN.replace("\n2,", "\nid,TEXT,PRICE\n2,"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "spaces after commas": 'id, TEXT, PRICE\n1, café, 1.5\n2, "a, b", -1234.25\n',
    "semicolons": "id;TEXT;PRICE\n1;café;1,5\n2;a, b;-1234,25\n",
    "semicolons and points": "sep=;\nid;TEXT;PRICE\n1;café;1.5\n2;a, b;-1234.25\n",
    "points for thousands": "id;TEXT;PRICE\n1;café;1,5\n2;a, b;-1.234,25\n",
    "spaces for thousands": "id;TEXT;PRICE\n1;café;1,5\n2;a, b;\u22121\u202f234,25\n",
    "commas for thousands": 'id,TEXT,PRICE\n1,café,15E-1\n2,"a, b","-1,234.25"\n',
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "tabs": "PRICE\tTEXT\n1.5\tcafé\n-1234.25\ta, b\n",
}


@pytest.mark.parametrize("how", SAME_AS_CLEAN)
def test_a_table_as_people_save_it_reads_like_a_clean_one(read, how):
    assert read("t.csv", SAME_AS_CLEAN[how]) == CLEAN_ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("TEXT;PRICE\na;1,234\nb;7\n", ["line 2", "'1,234'", "--decimal"]),
        ("TEXT;PRICE\na;7\nb;1.234\n", ["line 3", "'1.234'", "--decimal"]),
        ("TEXT,PRIZE\na,1\n", ["no column 'PRICE'", "did you mean 'PRIZE'", "--input"]),
        ("a,1\nb,2\n", ["no column 'TEXT'", "--no-header"]),
        ("TEXT,price,Price\na,1,2\n", ["line 1", "columns 2 and 3", "'PRICE'"]),
        ("\n\n", ["is empty"]),
        ("TEXT,PRICE\na,1\nprice,text\n2,3\n", ["line 3", "another order", "line 1"]),
        (b"PK\3\4 and so on", ["workbook"]),
    ],
)
def test_a_table_that_is_in_doubt_is_refused_with_the_cause(read, content, words):
    with pytest.raises(CannotRun) as caught:
        read("t.csv", content)
    says(caught, "t.csv", *words)


@pytest.mark.parametrize(("decimal", "price"), [(",", 1.234), (".", 1234)])
def test_the_decimal_mark_can_be_given(read, decimal, price):
    assert read("t.csv", "x;PRICE\na;1,234\n", PRICES, decimal=decimal) == [{"PRICE": [price]}]


def test_a_later_number_settles_the_decimal_mark(read):
    assert read("t.csv", "PRICE\n1,234\n0,5\n", PRICES) == [{"PRICE": [1.234]}, {"PRICE": [0.5]}]


def test_thousands_are_not_assumed_in_a_file_that_has_both_marks(read):
    rows = read("t.csv", "PRICE\n1,5\n2,5\n3.5\n1.234\n", PRICES)
    assert rows[:2] == [{"PRICE": [1.5]}, {"PRICE": [2.5]}]
    says(rows[2], "line 4", "'3.5'", "--decimal")
    says(rows[3], "line 5", "'1.234'", "--decimal")


def test_bad_rows_fail_alone_with_their_line_numbers(read):
    lines = ["TEXT,PRICE", '"two\nlines",1', "", "é,x", "b,", "c,d,3", '"open,4', "\udcff,5", "e,6"]
    rows = read("t.csv", "\n".join(lines).encode(errors="surrogateescape"))
    assert rows[0] == {"TEXT": [b"two\nlines"], "PRICE": [1]}
    says(rows[1], "line 5:", "'PRICE'", "'x'")
    says(rows[2], "line 6:", "'PRICE' has no value")
    says(rows[3], "line 7:", "3 cells")
    says(rows[4], "line 8:", "quote")
    says(rows[5], "line 9:", "--encoding")
    assert rows[6:] == [{"TEXT": [b"e"], "PRICE": [6]}]


@pytest.mark.parametrize(("top", "end"), [("", ""), (",", ","), ("", ",")])
def test_a_bare_comma_in_text_fails_its_row_though_the_last_column_is_empty(read, top, end):
    rows = f"1,good,{end}\n2,good, but broke,{end}\n3,bad,x{end}\n"
    first, split, last = read("t.csv", f"id,text,note{top}\n{rows}", WORDS)
    assert (first, last) == ({"TEXT": [b"good"]}, {"TEXT": [b"bad"]})
    says(split, "line 3", "cells", "in quotes")


@pytest.mark.parametrize("flags", [{}, {"decimal": "."}])
def test_all_rows_decide_whether_an_empty_cell_at_the_end_is_usual(read, flags):
    joined = read("t.csv", "TEXT,note\n" + "a,x\n" * 200 + "b,y,\n" * 300, WORDS, **flags)
    assert joined == [{"TEXT": [b"a"]}] * 200 + [{"TEXT": [b"b"]}] * 300
    content = "TEXT,note\n" + "b,y,\n" * 200 + "a,x\n" * 300 + "hello, world,\n"
    says(read("u.csv", content, WORDS, **flags)[-1], "line 502", "in quotes")


def test_a_numbered_row_below_a_short_header_fails_though_its_last_value_is_missing(read):
    rows = read("t.csv", '"a","b","c"\n"1",10,20,\n"2",11,21,31\n', VECTORS, ["X=a..b"])
    says(rows[0], "line 2", "4 cells", "3 columns")


@pytest.mark.parametrize("stray", ['"Hi" she said', '"a 5" disk"', '"open'])
@pytest.mark.parametrize(("top", "row"), [("TEXT", "{}"), ("id,TEXT", "1,{}"), ("TEXT;n", "{};1")])
def test_a_stray_quote_costs_one_line_and_says_how_the_next_are_read(read, top, row, stray):
    texts = [*["fine"] * 900, 'a 5" disk', 'a screen of 15"']
    broken, *others = read("t.csv", "\n".join([top, *map(row.format, [stray, *texts])]), WORDS)
    says(broken, "line 2:", "quote", "the cell's end expected", "more lines", "taken for rows")
    assert others == [{"TEXT": [text.encode()]} for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("t.csv", 'text\nwell, yes\n"a, b"\ntext\n[1]\n', [b"well, yes", b"a, b", b"text", b"[1]"]),
        ("t.csv", "Reviews, May\nid,text\n1, a\n", [b" a"]),
        ("t.csv", "Text\n\nid,text\n1,a\n2,b\n", [b"a", b"b"]),
        ("t.csv", "Text,May\nid,text,n\n1,a,x\n2,b,y\n", [b"a", b"b"]),
        ("t.csv", "kind,TEXT,\na,text,x\nb,c,y\n", [b"text", b"c"]),
        ("t.csv", "TEXT,\ntext,\nTEXT,\nb,\n", [b"text", b"b"]),
        ("t.csv", "Text, May\nid;text\n1;a\n2;b\n", [b"a", b"b"]),
        ("t.csv", ",text\n0,text\n1,b\n", [b"text", b"b"]),
        ("t.csv", ",kind,text\na,text,b\nc,image,d\n", [b"b", b"d"]),
        ("t.csv", "kind,TEXT\na,b,\nc,text,\nd,e,\n", [b"b", b"text", b"e"]),
        ("t.csv", "TEXT,tags\na,image|text\nb,red|blue\n", [b"a", b"b"]),
        ("t.csv", ",,Text\nid,text,2020\n1,a,5\n", [b"a"]),
        ("t.csv", '"id, old",text\n1, a\n', [b" a"]),
        ("t.tsv", 'text\n"Hi" she said\na\tb\n', [b'"Hi" she said', b"a\tb"]),
        ("t.tsv", 'text\tsize\n"open\t1\nb\t5"\n', [b'"open', b"b"]),
        ("t.tsv", 'text\tid\n"open\t1\n\n\t\na 5"\t2\n', [b'"open', b'a 5"']),
        ("t.tsv", 'id\ttext\n1\t"a\nb"\t\n', [b"a\nb"]),
        ("t.tsv", 'id\ttext\tn\n1\t"a\nb"\t2\n', [b"a\nb"]),
        ("t.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"a\tb"\n', [b'"Hi" she said', b"a\tb"]),
        ("t.tsv", 'id\ttext\n1\t"open\n2\ta 5"\n', [b'"open', b'a 5"']),
        ("t.txt", "\ufeff a\r\n\r\nb,\u2028c\r\n", [b" a", "b,\u2028c".encode()]),
        ("t.jsonl", '{"Text": "a"}\n\n"b"\n{"TEXT": {"base64": "/w=="}}', [b"a", b"b", b"\xff"]),
        ("t.npy", saved(np.save, np.array(["a", "é"])), [b"a", "é".encode()]),
    ],
)
def test_text_arrives_as_it_was_written(read, name, content, texts):
    assert read(name, content, WORDS) == [{"TEXT": [text]} for text in texts]


@pytest.mark.parametrize("wanted", ["a,b,", "a, ,b", "a..", "..b"])
def test_a_list_or_a_range_of_columns_cannot_leave_a_name_out(read, wanted):
    with pytest.raises(CannotRun) as caught:
        read("t.csv", ",a,b\n0,10,20\n", VECTORS, [f"X={wanted}"])
    says(caught, repr(wanted), "lacks a column's name")


def test_a_row_of_numbers_is_not_taken_for_a_repeated_header(read):
    rows = read("t.csv", "0,1\n1,0\n0,1\n1,1\n", VECTORS, ["X=0..1"])
    assert rows == [{"X": [1, 0]}, {"X": [0, 1]}, {"X": [1, 1]}]


def test_a_numbered_row_below_a_header_that_is_one_cell_short_is_not_the_header(read):
    first, second = read("t.tsv", "text\ttype\n1\thello\ttext\n2\tb\ttext\n", WORDS)
    says(first, "line 2", "3 cells", "2 columns")
    says(second, "line 3", "3 cells", "2 columns")


def test_a_row_that_is_the_header_in_another_order_can_be_read_as_the_refusal_says(read):
    rows = "image,hello\ntext,type\n"
    with pytest.raises(CannotRun) as caught:
        read("t.csv", f"type,text\n{rows}", WORDS)
    says(caught, "if it is data, add one more title at the end of line 1")
    assert read("t.csv", f"type,text,more\n{rows}", WORDS) == [
        {"TEXT": [b"hello"]},
        {"TEXT": [b"type"]},
    ]


@pytest.mark.parametrize("top", ["sep=;\n", "\ufeffsep=;\r\n", '"sep=;"\n', "SEP=;;\n"])
def test_excels_line_that_names_the_delimiter_is_not_a_row(read, top):
    rows = read("t.csv", f"{top}1,5;2\n3,5\n", VECTORS, has_header=False)
    assert rows == [{"X": [1.5, 2]}, {"X": [3.5]}]
    assert read("t.csv", f"{top}1,5;2\n{top}3,5\n", VECTORS, has_header=False) == rows


def test_a_header_that_looks_like_data_is_refused_with_its_line(read):
    with pytest.raises(CannotRun) as caught:
        read("t.csv", "Report\ntext,\na,\ntext,\n", WORDS)
    says(caught, "line 2", "delete what is above")


def test_a_lone_column_of_numbers_may_repeat_its_header(read):
    assert read("t.csv", "PRICE\n1\nPRICE\n2\n", PRICES) == [{"PRICE": [1]}, {"PRICE": [2]}]


@pytest.mark.parametrize(
    ("datatype", "dims", "content", "expected"),
    [
        ("FP32", [-1], "1\n2\n3,4,5\n", [[1], [2], [3, 4, 5]]),
        ("FP32", [-1], "1;2\n3;4\n5;6;7,5\n", [[1, 2], [3, 4], [5, 6, 7.5]]),
        ("FP32", [2], "1,2,\n3,4,\n", [[1, 2], [3, 4]]),
        ("BYTES", [1], "a,\nb,\n", [[b"a"], [b"b"]]),
        ("BYTES", [2], "a,b\nc,\n", [[b"a", b"b"], [b"c", b""]]),
        ("BYTES", [-1], "a,,c\nd,,\ne\n", [[b"a", b"", b"c"], [b"d"], [b"e"]]),
        ("BYTES", [-1, 2], "a,b,c,\nd,e,,\n", [[[b"a", b"b"], [b"c", b""]], [[b"d", b"e"]]]),
    ],
    ids=range(7),
)
def test_a_row_is_as_long_as_its_filled_cells(read, datatype, dims, content, expected):
    config = config_of(inputs=[tensor("X", dims, datatype)])
    assert read("t.csv", content, config, has_header=False) == [{"X": x} for x in expected]


@pytest.mark.parametrize("cell", ["1\xa0234", "1\u202f234", "1'234", "1\u2019234"])
def test_a_mark_that_can_only_set_thousands_apart_needs_no_decimals_beside_it(read, cell):
    whole, list_of_two = read("t.csv", f"X\n{cell}\n101 202\n", VECTORS)
    assert whole == {"X": [1234]}
    says(list_of_two, "line 3", "not a number")


@pytest.mark.parametrize("decimal", [None, "."])
def test_a_space_is_not_taken_for_thousands_where_a_cell_may_hold_several_numbers(read, decimal):
    rows = read("t.txt", "1 100.5\n101 202 303\n 0.5 \n", VECTORS, decimal=decimal)
    says(rows[0], "line 1", "'1 100.5'", "one number or several", "JSON list")
    says(rows[1], "line 2", "one number or several")
    assert rows[2] == {"X": [0.5]}
    assert read("t.txt", "1 100.5\n", PRICES, decimal=decimal) == [{"PRICE": [1100.5]}]
    rows = read("t.csv", "a,b\n1 100.5,2\n", VECTORS, ["X=a,b"], decimal=decimal)
    assert rows == [{"X": [1100.5, 2]}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
def test_an_encoding_that_needs_a_byte_order_mark_is_refused_without_one(read, encoding):
    assert read("t.txt", "a".encode(encoding), WORDS, encoding=encoding) == [{"TEXT": [b"a"]}]
    with pytest.raises(CannotRun) as caught:
        read("t.txt", "hello".encode(f"{encoding}-le"), WORDS, encoding=encoding)
    says(caught, "no byte order mark", f"--encoding {encoding}-le")


def test_another_encoding_can_be_given(read):
    rows = read("t.txt", "猫\n".encode("shift_jis"), WORDS, encoding="shift_jis")
    assert rows == [{"TEXT": ["猫".encode()]}]


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("t.csv", 'X\n"[1, 2, 3]"\n[4]\n', {}),
        ("t.csv", "a,b,c\n1,2,3\n4,,\n", {"inputs": ["X=a..c"]}),
        ("t.csv", "c,b,a\n3,2,1\n,,4\n", {"inputs": ["X=a,b,c"]}),
        ("t.csv", '"a,b"\n"[1, 2, 3]"\n4\n', {"inputs": ["X=a,b"]}),
        ("t.csv", "1,2,3\n4,,\n", {"has_header": False}),
        ("t.csv", "1,0;2,0;3,0\n4,0;;\n", {"has_header": False}),
        ("t.csv", "x,1,2,3\ny,4,,\n", {"has_header": False, "inputs": ["X=2..4"]}),
        ("t.jsonl", '{"v": [1, 2, "3"]}\n{"w": 0, "v": 4}\n', {"inputs": ["X=v"]}),
        ("t.jsonl", "[1, 2, 3]\n[[4]]\n", {}),
        ("t.dat", "[1, 2, 3]\n4\n", {"format": "lines"}),
    ],
)
def test_an_input_can_have_many_elements_and_rows_of_unequal_length(read, name, content, flags):
    assert read(name, content, VECTORS, **flags) == [{"X": [1, 2, 3]}, {"X": [4]}]


@pytest.mark.parametrize(
    ("datatype", "dims", "cell", "expected"),
    [
        ("INT64", [1], "9007199254740993.0", [9007199254740993]),
        ("INT32", [1], "1E+03", [1000]),
        ("INT32", [1], "1.5", "takes integers"),
        ("UINT8", [1], "256", "outside UINT8"),
        ("FP32", [1], "1e60", "too large"),
        ("FP64", [1], "1e600", "too large"),
        ("FP32", [1], "-inf", [-np.inf]),
        ("FP32", [1], "1_0", "not a number"),
        ("BOOL", [1], "TRUE", [True]),
        ("BOOL", [1], "0", [False]),
        ("INT32", [2, 2], "[1, 2, 3, 4]", [[1, 2], [3, 4]]),
        ("INT32", [-1, 2], "[1, 2]", [[1, 2]]),
        ("INT32", [2, 2], "[[1, 2, 3, 4]]", "must have shape [2, 2]"),
        ("INT32", [3], "7", "one value"),
        ("INT32", [-1], "[1, 2", "not a JSON list"),
        ("INT32", [-1], "[" * 5000 + "]" * 5000, "nests too deeply"),
        ("BYTES", [-1], '["a", "b"]', [b"a", b"b"]),
        ("BYTES", [-1], "[sic]", [b"[sic]"]),
        ("BYTES", [-1], "['tis] true", [b"['tis] true"]),
        ("BYTES", [-1], '["Hello" plays]', [b'["Hello" plays]']),
        ("BYTES", [-1], "[...]", [b"[...]"]),
        ("BYTES", [-1], str(["a, b", "it's", "é\n\\"]), [b"a, b", b"it's", "é\n\\".encode()]),
        ("BYTES", [-1], str(np.array(["a b", "it's"])), [b"a b", b"it's"]),
        ("BYTES", [-1], "[np.str_('a'), np.str_('b)')]", [b"a", b"b)"]),
        ("BYTES", [-1], r"[b'a', np.bytes_(b'\xff')]", [b"a", b"\xff"]),
        ("BYTES", [-1], str(np.array([b"a", b"b"])), [b"a", b"b"]),
        ("BYTES", [2, 1], str([["a"], ["b"]]), [[b"a"], [b"b"]]),
        ("BYTES", [1], "['a', 'b']", [b"['a', 'b']"]),
        ("BYTES", [-1], str(np.array(["a"] * 2000)), "looks like a list"),
        ("BYTES", [-1], str(["a", None]), "looks like a list"),
        ("BYTES", [-1], "['a', <NA>]", "looks like a list"),
        ("BYTES", [-1], "['a', np.float64(nan)]", "looks like a list"),
        ("BYTES", [-1], "[nan]", "looks like a list"),
        ("BYTES", [-1], "[None, None]", "looks like a list"),
        ("BYTES", [-1], "['a', -1.5]", "BYTES takes text"),
        ("BYTES", [-1], "[1-3]", [b"[1-3]"]),
        ("BYTES", [-1], r"['\x']", "looks like a list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_cell_becomes_the_declared_datatype_or_fails(read, datatype, dims, cell, expected):
    [row] = read("t.txt", cell, config_of(inputs=[tensor("X", dims, datatype)]))
    if isinstance(expected, str):
        says(row, "line 1", "'X'", expected)
    else:
        assert row == {"X": expected}


def test_an_optional_input_may_lack_its_column_or_its_value(read):
    config = config_of(inputs=[TEXT, PRICE | {"optional": True}])
    assert read("t.csv", "TEXT\na\n", config) == [{"TEXT": [b"a"]}]
    assert read("t.csv", "TEXT,PRICE\na,\n", config) == [{"TEXT": [b"a"]}]


def test_a_bad_line_of_json_fails_alone(read):
    rows = read("t.jsonl", '{"TEXT": \n{"TEXT": "a"}\n{"text": 1}\n{"other": "b"}\n', WORDS)
    says(rows[0], "line 1", "not JSON")
    assert rows[1] == {"TEXT": [b"a"]}
    says(rows[2], "line 3", "takes text")
    says(rows[3], "line 4", "no column 'TEXT'")


def test_a_member_that_an_object_leaves_out_is_like_a_null(read):
    config = config_of(inputs=[TEXT, PRICE | {"optional": True}])
    content = '{"text": "a", "to": {"pay": 1}}\n{"text": "b"}\n{"text": "c", "to": null}\n'
    rows = read("t.jsonl", content, config, ["PRICE=to.pay"])
    assert rows == [{"TEXT": [b"a"], "PRICE": [1]}, {"TEXT": [b"b"]}, {"TEXT": [b"c"]}]
    rows = read("t.jsonl", '{"a": 1, "b": 2}\n{"A": 3}\n{"b": 4}\n', VECTORS, ["X=a,b"])
    assert rows[:2] == [{"X": [1, 2]}, {"X": [3]}]
    says(rows[2], "line 3", "lacks one of its values")


@pytest.mark.parametrize("names", ["acbd", "acd", "abcxd"])
def test_a_range_of_members_must_mean_the_same_in_every_object(read, names):
    lines = (json.dumps(dict.fromkeys(keys, 1)) for keys in ("abcd", names, "xABCD"))
    first, other, alike = read("t.jsonl", "\n".join(lines), VECTORS, ["X=a..d"])
    assert first == alike == {"X": [1, 1, 1, 1]}
    says(other, "line 2", "a..d", "line 1", "name each column")


@pytest.mark.parametrize("objects", [["az", "abz"], ["az", "az", "az", "abz", "abz"]])
def test_a_range_of_members_is_that_of_the_complete_objects(read, objects):
    lines = (json.dumps(dict.fromkeys(keys, 1)) for keys in objects)
    short, *_, complete = read("t.jsonl", "\n".join(lines), VECTORS, ["X=a..z"])
    assert complete == {"X": [1, 1, 1]}
    says(short, "line 1", "a..z", f"line {objects.index('abz') + 1}")


def test_a_member_that_may_be_misspelt_is_not_taken_for_a_null(read):
    rows = read("t.jsonl", '{"a": 1, "b": 2}\n{"a": 1, "B2": 2}\n', VECTORS, ["X=a,b"])
    says(rows[1], "line 2", "no column 'b'", "B2")


@pytest.mark.parametrize("member", ['"too": {"pay": 2}', '"to": {"pya": 2}', '"to": {"Pay": 2}'])
def test_an_optional_input_that_may_be_misspelt_is_not_dropped(read, member):
    config = config_of(inputs=[TEXT, PRICE | {"optional": True}])
    content = f'{{"text": "a", "to": {{"pay": 1}}}}\n{{"text": "b", {member}}}\n'
    says(read("t.jsonl", content, config, ["PRICE=to.pay"])[1], "line 2", "no column 'to.pay'")


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    ("name", "content", "inputs"),
    [
        ("t.npy", saved(np.save, GRID), []),
        ("t.npy", saved(np.save, GRID.astype(">f8")), []),
        ("t.npy", saved(np.save, np.asfortranarray(GRID)), []),
        ("t.npy", saved(np.save, np.rec.fromarrays(GRID.T, names="a,b,c")), ["X=a..c"]),
        ("t.npz", saved(np.savez, GRID), []),
        ("t.npz", saved(np.savez_compressed, x=np.asfortranarray(GRID), other=np.float32(1)), []),
        ("t.npz", saved(np.savez, a=GRID[:, 0], b=GRID[:, 1], c=GRID[:, 2]), ["X=a,b,c"]),
    ],
    ids=range(7),
)
def test_arrays_are_read_however_they_were_saved(read, name, content, inputs):
    assert read(name, content, VECTORS, inputs) == [{"X": [0, 1, 2]}, {"X": [3, 4, 5]}]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_an_arrays_fields_may_be_named_in_any_script(read):
    content = saved(np.save, np.rec.fromarrays(GRID.T, names="é,цена,値"))
    assert read("t.npy", content, VECTORS, ["X=値,цена,é"]) == [{"X": [2, 1, 0]}, {"X": [5, 4, 3]}]


def test_an_arrays_value_that_would_change_fails_its_row(read):
    rows = read("t.npy", saved(np.save, np.array([[1.0], [1.5], [2**40]])), config_of())
    assert rows[0] == {"X": [1]}
    says(rows[1], "index 1", "1.5", "INT32")
    says(rows[2], "index 2", "INT32")


@pytest.mark.parametrize(
    ("name", "content", "config", "word"),
    [
        ("t.npy", saved(np.save, np.array([{}])), VECTORS, "pickled"),
        ("t.npy", saved(np.save, GRID)[:-1], VECTORS, "cut short"),
        ("t.npy", saved(np.save, GRID) * 2, VECTORS, "more than one array"),
        ("t.npy", b"1,2,3\n4,5,6\n", VECTORS, "not a .npy"),
        ("t.npy", saved(np.save, GRID), SHOP, "takes TEXT, PRICE"),
        ("t.npz", saved(np.savez, GRID)[:-9], VECTORS, "not a .npz"),
        ("t.npz", saved(np.savez, TEXT=["a"], PRICE=[1, 2]), SHOP, "'PRICE' has 2"),
        ("t.jsonl", '{"sentence": "a"}\n', WORDS, "--input TEXT=COLUMN"),
        ("t.jsonl", '[\n{\n"TEXT": "a"\n}\n]\n', WORDS, "whole on one line"),
        ("t.csv", "id,kind,body\n1,text,a\n2,image,b\n", WORDS, "no column 'TEXT'"),
        ("t.csv", "kind,body\ntext,a\ntext,b\n", WORDS, "no column 'TEXT'"),
        ("t.txt", "", WORDS, "empty"),
        ("t.xlsx", "PK", WORDS, "--format"),
        ("t.docx", "PK", WORDS, "--format"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(read, name, content, config, word):
    with pytest.raises(CannotRun) as caught:
        read(name, content, config)
    says(caught, name, word)
