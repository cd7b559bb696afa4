"""Runs `batchline run`, in this process where that will do, since a new one takes half a second."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path

from batchline.cli.main import main

from .commands import cli_runner


@dataclass
class Outcome:
    status: int
    said: str
    out: Path

    @property
    def lines(self):
        return read_lines(self.out)

    def column(self, name):
        return [line.get(name) for line in self.lines]


def read_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def read_rows(path):
    """Of JSON Lines, Parquet or CSV, as dictionaries."""
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))
    return read_lines(path)


def run_file(deployment, model, file, *flags, out="out.jsonl"):
    """`out` is a name beside the file, a whole path, or a URL."""
    out = out if "://" in str(out) else Path(file).parent / out
    arguments = ["run", model, file, "-o", out, "--redis", deployment.url, *flags]
    result = cli_runner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.stdout == ""
    return Outcome(result.exit_code, result.stderr, out)


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def saved(how, *arrays, **named):
    """The bytes that `how`, such as `np.save`, writes for these arrays."""
    how(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()
