"""Awkward files that release 0.1.0 read right, and that must go on reading so."""

import pytest

from batchline.cli.bulk.decoding import TextFile
from batchline.cli.bulk.numbers import infer_notation
from batchline.repository.text_files import DAMAGED
from support import says


def lines_of(tmp_path, content):
    (path := tmp_path / "t.txt").write_bytes(content)
    return [line.removesuffix("\n") for _, line in TextFile(path, None).lines()]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("PAR1,PAR2\n1,2", "utf-8"),
        ("ID3,name\n1,café", "cp1252"),
        ("OTTO\nJürgen", "utf-8"),
        ("%PDF-1.7 is what such a file starts with", "utf-8"),
        ("a stray \0\n" + "plain\n" * 20 + "café", "cp1252"),
        ("stray\0" + "plain\n" * 1000 + "café", "utf-8"),
        ("a\nb", "utf-16-le"),
        ("a", "utf-16-be"),
        ("“a” is quoted", "utf-16-le"),
        ("上海は大きな都市で人口も多い\n한국어는 훌륭합니다\n上", "utf-16"),
    ],
    ids=range(10),
)
def test_text_is_read_however_it_starts(tmp_path, text, encoding):
    assert lines_of(tmp_path, text.encode(encoding)) == text.split("\n")


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(
    "damaged",
    ["déjà là, où l'été".encode("cp1252"), "déjà là, où l'été".encode()[:-1], b"\xe9 " * 5000],
    ids=["pasted", "cut short", "junk"],
)
def test_a_damaged_row_is_the_only_one_lost_though_it_has_the_most_accents(tmp_path, damaged, at):
    good = ["café", "naïve", "猫", "señor"]
    rows = [text.encode() for text in good]
    lines = lines_of(tmp_path, b"\n".join([*rows[:at], damaged, *rows[at:]]))
    assert DAMAGED in lines.pop(at)
    assert lines == good


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16-le", b"\0\xdc")])
def test_a_byte_order_mark_decides_whatever_damage_follows(tmp_path, encoding, damage):
    content = "\ufeffa\n".encode(encoding) + damage + "\nb".encode(encoding)
    assert lines_of(tmp_path, content) == ["a", DAMAGED, "b"]


@pytest.mark.parametrize(
    ("cells", "last"),
    [
        (["12.5", "1,234"], 1234),
        (["12,5", "0,75", "1.234"], 1234),
        (["0.5"] * 3000 + ["1,250"] * 2000, 1250),
    ],
    ids=range(3),
)
def test_thousands_among_numbers_that_show_the_decimal_mark_are_read_with_a_note(cells, last):
    notes = []
    notation = infer_notation((("here", cell) for cell in cells), notes, trust_points=True)
    assert notation.parse(cells[-1], whole=False) == last
    says(notes[-1], repr(cells[-1]), "thousands")
