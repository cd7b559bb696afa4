"""`batchline run` writing Parquet and CSV, keeping columns, and using buckets and the web."""

import contextlib
import datetime
import decimal
import functools
import gzip
import hashlib
import http.server
import importlib
import importlib.util
import json
import signal
import threading
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchline.cli.bulk import destinations, parquet_limits, parquet_output, patience
from batchline.storage.store import Store, StoreAway
from support import eventually, lacking, says
from support.bulk import read_rows, run_file, save
from support.models import model, native, tensor
from support.proxy import Proxy

HELD = 40
ECHO = native('return {"Y": inputs["X"]}')
SHAPES = {
    "VECTOR": ([3], "FP32", "np.float32([n, 0.5, -1])"),
    "HALVES": ([-1], "FP16", "np.float16([n, 1])"),
    "CLASS": ([1], "INT64", "np.int64([n])"),
    "BOXES": ([-1, 2], "INT32", "np.full((n, 2), n, np.int32)"),
    "FLAGS": ([2, -1], "BOOL", "np.full((2, n), n == 1)"),
    "LABEL": ([1], "BYTES", "np.array([f'é{n}'.encode()], object)"),
    "RAW": ([-1], "BYTES", "np.array([b'\\xff'] * n, object)"),
}
MODELS = {
    "shapes": (
        model(outputs=[tensor(name, *spec[:2]) for name, spec in SHAPES.items()]),
        native(
            'n = inputs["X"].item()\nreturn {'
            + ", ".join(f"{name!r}: {spec[2]}[None]" for name, spec in SHAPES.items())
            + "}"
        ),
    ),
    "echo": (model([tensor("X", [1], "BYTES")], [tensor("Y", [1], "BYTES")]), ECHO),
    "twice": model(),
    "wide": model(outputs=[tensor("Y", [4096], "FP32")]),
    "sparse": (
        model(max_batch_size=0),
        native('if inputs["X"].item(): yield {"Y": inputs["X"]}', "stream(self, inputs, request)"),
    ),
    "double": (
        model(),
        native(
            f"""
            while inputs["X"].item() == {HELD} and (self.directory / "hold").exists():
                (self.directory / "holding").touch()
                time.sleep(0.005)
            return {{"Y": inputs["X"] * 2}}
            """
        ),
    ),
}


def library(name):
    return (
        importlib.import_module(name) if importlib.util.find_spec(name) else lacking(f"no {name}")
    )


@pytest.fixture(scope="module")
def shapes(served, tmp_path_factory):
    file = save(tmp_path_factory.mktemp("shapes") / "in.csv", "id,X\n007,1\n\nb,bad\nc,2\n")
    return functools.cache(lambda out: run_file(served, "shapes", file, "--keep=id", out=out).out)


def test_each_output_gets_the_plainest_parquet_type_that_holds_it(shapes):
    table = pq.ParquetFile(shapes("out.parquet")).read()
    assert dict(zip(table.schema.names, table.schema.types, strict=True)) == {
        "row": pa.int64(),
        "id": pa.string(),
        "VECTOR": pa.list_(pa.float32(), 3),
        "HALVES": pa.list_(pa.float32(), 2),
        "CLASS": pa.int64(),
        "BOXES": pa.list_(pa.list_(pa.int32(), 2)),
        "FLAGS": pa.list_(pa.list_(pa.bool_()), 2),
        "LABEL": pa.string(),
        "RAW": pa.list_(pa.binary()),
        "error": pa.string(),
    }
    one, bad, two = (list(row.values()) for row in table.to_pylist())
    assert one == [0, "007", [1, 0.5, -1], [1, 1], 1, [[1, 1]], [[True]] * 2, "é1", [b"\xff"], None]
    assert np.isnan(bad[2] + bad[3]).all()
    assert bad[:2] + bad[4:-1] == [1, "b", None, None, [[], []], None, None]
    assert two[:7] == [2, "c", [2, 0.5, -1], [2, 1], 2, [[2, 2]] * 2, [[False] * 2] * 2]
    says(bad[-1], "line 4", "'bad'")


def test_pandas_polars_and_duckdb_read_the_vectors_as_they_are(shapes):
    pandas, polars, duckdb = map(library, ("pandas", "polars", "duckdb"))
    out, expected = shapes("out.parquet"), [[1, 0.5, -1], [np.nan] * 3, [2, 0.5, -1]]
    assert np.array_equal(np.stack(pandas.read_parquet(out)["VECTOR"]), expected, equal_nan=True)
    vectors = polars.read_parquet(out)["VECTOR"]
    assert vectors.dtype == polars.Array(polars.Float32, 3)
    assert np.array_equal(vectors.to_numpy(), expected, equal_nan=True)
    query = f"select id, list_dot_product(VECTOR, VECTOR) from '{out}' where error is null"
    assert duckdb.sql(query).fetchall() == [("007", 2.25), ("c", 5.25)]
    out = shapes("out.csv")
    for frame in (pandas.read_csv(out), polars.read_csv(out), duckdb.read_csv(str(out)).df()):
        assert (list(frame["row"]), list(frame["id"])) == ([0, 1, 2], ["007", "b", "c"])


def test_a_vector_that_is_no_result_is_null_or_is_warned_of(served, tmp_path):
    lacking_one = run_file(served, "sparse", save(tmp_path / "a.txt", "1\n0"), out="a.parquet")
    assert [(row["Y"], row["error"]) for row in read_rows(lacking_one.out)] == [
        ([[1]], None),
        (None, None),
    ]
    failed = run_file(served, "sparse", save(tmp_path / "b.txt", "1\nbad"), out="b.parquet")
    says(failed.said, "failed row's Y", "where error is null")
    assert "NaN" not in lacking_one.said


def test_the_filler_of_failed_rows_counts_towards_a_row_group(served, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_output, "_GROUP_BYTES", 2**16)
    done = run_file(served, "wide", save(tmp_path / "in.txt", "x\n" * 40), out="out.parquet")
    footer = pq.read_metadata(done.out)
    rows = [footer.row_group(at).num_rows for at in range(footer.num_row_groups)]
    assert sum(rows) == 40
    assert max(rows) * 4096 * 4 <= 2**16


def test_what_a_reader_would_mistake_in_a_csv_is_named_once(served, tmp_path):
    file = save(tmp_path / "in.csv", f"id,y,X\n007,0,{'9' * 16}\n008,10,a\n")
    done = run_file(served, "echo", file, "--keep=id,y", out="out.csv")
    assert [row["id"] for row in read_rows(done.out)] == ["007", "008"]
    says(done.said, "'id' has values such as \"007\"", "'Y' has values", "'y' and 'Y' are one name")
    assert done.said.count("import it as text") == 2


def test_a_csv_has_a_cell_for_each_output(shapes):
    header, one, bad, _ = shapes("out.csv").read_text("utf-8").splitlines()
    assert header == f"\ufeffrow,id,{','.join(SHAPES)},error"
    assert one.startswith('0,"007","[1.0, 0.5, -1.0]","[1.0, 1.0]",1,"[[1, 1]]","[[true], [true]]"')
    assert bad.startswith('1,"b",,,,,,,,"line 4: ')


def test_text_in_a_csv_cannot_become_a_formula(served, tmp_path):
    formulas = ["=1+1", "+49 30", "-x", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "-1+2"]
    texts = ["-12.5", 'a "b",\r\n=c', "a=b"]
    file = save(tmp_path / "in.json", json.dumps([{"X": t, "-k": t} for t in formulas + texts]))
    rows = read_rows(run_file(served, "echo", file, "--keep=-k", out="out.csv").out)
    expected = [f"'{text}" for text in formulas] + texts
    assert [row["Y"] for row in rows] == [row["'-k"] for row in rows] == expected


@pytest.mark.parametrize("text", ["a;=1+1;", "a\n@b"])
def test_a_formula_that_another_delimiter_would_set_free_is_named(served, tmp_path, text):
    file = save(tmp_path / "in.json", json.dumps([{"X": text, "k": "a; b=1"}] * 2))
    done = run_file(served, "echo", file, "--keep=k", out="out.csv")
    assert [row["Y"] for row in read_rows(done.out)] == [text, text]
    says(done.said, "column 'Y'", "formula", "semicolons")
    assert done.said.count("hold a formula") == 1


def test_a_csv_may_have_been_cut_anywhere(served, tmp_path):
    file = save(tmp_path / "in.jsonl", '"é\\r\\n1,\\""\n5\n"c"\n')
    out = run_file(served, "echo", file, out="out.csv").out
    whole = out.read_bytes()
    for size in [*range(40), *range(len(whole) - 12, len(whole) + 1)]:
        save(out, whole[:size] + b"\0" * (size % 3))
        says(run_file(served, "echo", file, out="out.csv").said, "3 rows, of which 1 failed")
        assert out.read_bytes() == whole


def test_kept_parquet_columns_keep_their_types_across_row_groups(served, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_limits, "_BATCH_ROWS", 4)
    monkeypatch.setattr(parquet_output, "_GROUP_BYTES", 3500)
    numbers = range(30)
    kept = {
        "id": pa.array([2**63 + n for n in numbers], pa.uint64()),
        "at": pa.array([10**18 + n for n in numbers], pa.timestamp("ns", "UTC")),
        "cost": pa.array([decimal.Decimal(n) / 4 for n in numbers], pa.decimal128(6, 2)),
        "meta": pa.array([{"tags": ["a"] * n} if n % 3 else None for n in numbers]),
    }
    pq.write_table(pa.table({"X": numbers, **kept}), file := tmp_path / "in.parquet", 7)
    done = run_file(served, "double", file, "--keep", ",".join(kept), out="out.parquet")
    parquet = pq.ParquetFile(done.out)
    assert parquet.num_row_groups > 3
    assert parquet.read(list(kept)).equals(pa.table(kept))
    assert parquet.read()["Y"].to_pylist() == [[2 * n] for n in numbers]
    assert run_file(served, "double", file, "--keep", ",".join(kept)).lines[1] == {
        "row": 1,
        "id": 2**63 + 1,
        "at": "2001-09-09 01:46:40.000000001Z",
        "cost": "0.25",
        "meta": {"tags": ["a"]},
        "Y": [2],
    }


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_parquet_is_read_as_each_library_writes_it(served, tmp_path, writer):
    module, kept = library(writer), []
    (folder := tmp_path / "in").mkdir()
    for part, kind in enumerate("ab"):
        rows = {"doc": [{"x": [part, 1]}], "kind": [kind], "on": [datetime.date(2024, 1, 1 + part)]}
        path = folder / f"{part}.parquet"
        if writer == "pandas":
            module.DataFrame(rows).astype({"kind": "category"}).to_parquet(path)
        elif writer == "polars":
            module.DataFrame(rows, schema_overrides={"kind": module.Categorical}).write_parquet(
                path
            )
        else:
            module.from_arrow(pa.table(rows)).write_parquet(str(path))
        kept.append([kind, rows["on"][0], [2 * part, 2]])
    done = run_file(served, "twice", folder, "--input=X=doc.x", "--keep=kind,on", out="out.parquet")
    assert [[row["kind"], row["on"], row["Y"]] for row in read_rows(done.out)] == kept


def test_kept_categories_may_be_more_than_one_files_indices_can_count(served, tmp_path):
    (folder := tmp_path / "in").mkdir()
    names = [f"city {n}" for n in range(200)]
    for part, some in enumerate([names[:100], names[100:]]):
        city = pa.DictionaryArray.from_arrays(np.arange(100, dtype=np.int8), some)
        near = pa.ListArray.from_arrays(list(range(101)), city)
        pq.write_table(
            pa.table({"X": [1] * 100, "city": city, "near": near}), folder / f"{part}.pq"
        )
    done = run_file(served, "twice", folder, "--keep=city,near", out="out.parquet")
    kept = pq.ParquetFile(done.out).read(["city", "near"])
    assert kept.to_pydict() == {"city": names, "near": [[name] for name in names]}
    assert kept["city"].type == kept["near"].type.value_type == pa.string()


def test_kept_json_gets_a_type_that_loses_nothing(served, tmp_path):
    rows = [
        {"X": 1, "n": 2**60 + 1, "f": 1, "mixed": 2**60 + 1, "meta": {"a": 1, "error": 2}},
        {"X": 2, "n": 2, "f": 0.5, "mixed": 0.5, "late": True},
    ]
    file = save(tmp_path / "in.json", json.dumps(rows))
    flags = ("--keep", "n,f,mixed", "--keep", "meta,flag=late")
    kept = {
        "n": [2**60 + 1, 2],
        "f": [1.0, 0.5],
        "mixed": [str(2**60 + 1), "0.5"],
        "meta": ['{"a": 1, "error": 2}', None],
        "flag": [None, True],
    }
    out = run_file(served, "double", file, *flags, out="out.parquet").out
    assert pq.ParquetFile(out).read(list(kept)).to_pydict() == kept
    arrays = np.load(run_file(served, "double", file, *flags, out="out.npz").out)
    assert (arrays["n"].tolist(), arrays["flag"].tolist()) == (kept["n"], ["", "true"])
    for _ in range(2):  # A kept member named "error" is not taken for a failure.
        assert run_file(served, "double", file, *flags).status == 0
    says(run_file(served, "double", file, "--keep=n").said, "the flags changed")
    says(run_file(served, "double", file, "--keep=row=n").said, "column 'row' already")


def test_a_npz_has_every_output_though_every_row_failed(served, tmp_path):
    done = run_file(served, "shapes", save(tmp_path / "in.txt", "x\ny\n"), out="out.npz")
    arrays = np.load(done.out)
    assert set(arrays) == {"row", "error_row", "error", *SHAPES}
    assert np.array_equal(arrays["VECTOR"], np.full((2, 3), np.nan), equal_nan=True)
    assert (arrays["CLASS"].tolist(), arrays["LABEL"].tolist()) == ([[0]] * 2, [[b""]] * 2)
    assert (arrays["BOXES"].shape, arrays["BOXES"].dtype) == ((2, 0, 2), np.int32)


def test_no_rows_make_an_empty_table(served, tmp_path):
    done = run_file(served, "shapes", save(tmp_path / "in.json", "[]"), out="out.parquet")
    table = pq.ParquetFile(done.out).read()
    assert (done.status, len(table), table["VECTOR"].type) == (0, 0, pa.list_(pa.float32(), 3))


def test_an_output_cannot_join_its_own_glob(served, tmp_path):
    pq.write_table(pa.table({"X": [1]}), tmp_path / "in-1.parquet")
    says(run_file(served, "double", tmp_path / "*.parquet", out="out.parquet").said, "inside it")
    assert run_file(served, "double", tmp_path / "in-*.parquet", out="out.parquet").status == 0


def test_a_npz_that_the_first_release_finished_is_still_finished(served, tmp_path):
    file = save(tmp_path / "in.txt", "1\n")
    out = run_file(served, "double", file, out="out.npz").out
    record = json.loads((path := tmp_path / ".out.npz.run").read_text())
    digests = {what: record[what] for what in ("the input", "the model", "the flags")}
    flags = '[{}, [], {"decimal": null, "encoding": null, "format": null, "has_header": true}]'
    assert digests["the flags"] == hashlib.sha256(flags.encode()).hexdigest()[:32]
    path.write_text(json.dumps(digests))
    with zipfile.ZipFile(out, "a") as archive:
        archive.comment = json.dumps(["".join(digests.values()), 1, 0]).encode()
    says(run_file(served, "double", file, out="out.npz").said, "complete already")


def test_a_file_is_read_from_the_web_and_its_signature_is_not_shown(served, tmp_path):
    save(tmp_path / "in.csv.gz", gzip.compress(b"X\n1\n2\n"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        handler.func.log_message, logged = lambda *_: None, handler.func.log_message
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url, out = f"http://127.0.0.1:{server.server_port}", tmp_path / "out.jsonl"
            done = run_file(served, "double", f"{url}/in.csv.gz?sig=secret", out=out)
            missing = run_file(served, "double", f"{url}/no.csv?sig=secret", out=out)
        finally:
            handler.func.log_message = logged
            server.shutdown()
    assert done.column("Y") == [[2], [4]]
    says(missing.said, "no.csv cannot be downloaded", "404")
    assert "secret" not in missing.said


@pytest.fixture
def bucket(s3):
    """It has a hundred rows, in two files of the folder `in`."""
    store = Store(s3.prefix())
    for part in range(2):
        numbers = range(50 * part, 50 * part + 50)
        table = pa.table({"id": [f"d{n}" for n in numbers], "X": numbers})
        pq.write_table(table, file := pa.BufferOutputStream())
        store.write(f"in/{part}.parquet", file.getvalue().to_pybytes())
    return store


def run_bucket(served, bucket, *flags, file="in", out="out.parquet"):
    return run_file(
        served, "double", bucket.url_of(file), "--keep=id", *flags, out=bucket.url_of(out)
    )


def check_complete(bucket, tmp_path, name="out.parquet"):
    rows = read_rows(save(tmp_path / name, bytes(bucket.read(name))))
    assert [(row["id"], str(row["Y"])) for row in rows] == [
        (f"d{n}", f"[{2 * n}]") for n in range(100)
    ]
    assert {f.name for f in bucket.list()} == {"in/0.parquet", "in/1.parquet", name, f".{name}.run"}


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_stopped_run_carries_on_from_the_bucket_alone(served, bucket, tmp_path, name):
    folder = served.repository / "double" / "1"
    (folder / "holding").unlink(missing_ok=True)
    hold = save(folder / "hold", "")
    arguments = ("run", "double", bucket.url_of("in"), "--keep=id", "-o", bucket.url_of(name))
    role = served.start(*arguments, "--redis", served.url, "--concurrency=1", forked=True)
    eventually((folder / "holding").exists)
    role.signal_all(signal.SIGTERM)
    assert role.wait() == 143
    hold.unlink()
    says(run_bucket(served, bucket, file="in/*.parquet", out=name).said, f"has {HELD} rows")
    check_complete(bucket, tmp_path, name)
    says(run_bucket(served, bucket, out=name).said, "complete already: 100 rows")


def test_a_signal_is_heard_while_the_bucket_is_away(served, bucket, s3):
    folder = served.repository / "double" / "1"
    (folder / "holding").unlink(missing_ok=True)
    hold = save(folder / "hold", "")
    with Proxy(s3.port) as proxy:
        url = bucket.url.replace("s3://", f"{proxy.url.replace('redis', 's3')}/")
        arguments = ("run", "double", f"{url}/in", "-o", f"{url}/out.csv", "--redis", served.url)
        role = served.start(*arguments, "--concurrency=1", forked=True)
        eventually((folder / "holding").exists)
    hold.unlink()
    eventually(lambda: "waiting for up to" in role.output)
    role.signal_all(signal.SIGTERM)
    assert role.wait() == 143
    assert "Traceback" not in role.output


class Killed(BaseException):
    pass


@contextlib.contextmanager
def before_each_change(action):
    """Of any bucket. `action` is given the call's name and the object's."""

    def wrapped(method):
        return lambda store, name, *more: (
            action(method.__name__, name),
            method(store, name, *more),
        )[1]

    with pytest.MonkeyPatch.context() as patch:
        for method in (Store.write, Store.create, Store.delete):
            patch.setattr(Store, method.__name__, wrapped(method))
        patch.setattr(destinations, "_PIECE_BYTES", 1500)
        patch.setattr(destinations, "_PIECE_AGE_S", 1000)
        yield


def test_a_run_may_end_between_any_two_changes_to_the_bucket(served, bucket, tmp_path):
    left = 0

    def count_down(*_):
        nonlocal left
        if (left := left - 1) < 0:
            raise Killed

    for changes in range(100):
        left = changes
        with before_each_change(count_down), contextlib.suppress(Killed):
            run_bucket(served, bucket, "--concurrency=50")
        assert run_bucket(served, bucket).status == 0
        check_complete(bucket, tmp_path)
        bucket.delete("out.parquet")
        if left >= 0:
            break
    assert 7 < changes < 99


def test_a_bucket_that_is_away_is_waited_for_but_not_for_ever(
    served, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(patience, "_PAUSE_S", 0)
    outages = iter([True, True, False, True])

    def away(call, _):
        if call == "create" and next(outages, False):
            raise StoreAway("it cannot be reached")

    with before_each_change(away):
        hasty = run_bucket(served, bucket, "--patience=0")
        patient = run_bucket(served, bucket)
    assert (hasty.status, patient.status) == (4, 0)
    says(patient.said, "waiting for up to 300 s", "carrying on")
    check_complete(bucket, tmp_path)


def test_other_peoples_objects_and_runs_are_left_alone(served, bucket):
    bucket.write("out.parquet", b"mine")
    says(run_bucket(served, bucket).said, "did not write it")
    assert bytes(bucket.read("out.parquet")) == b"mine"
    says(run_bucket(served, bucket, out="in/out.parquet").said, "inside it")
    says(run_bucket(served, bucket, file="none.csv").said, "none.csv: there is no such object")
    write = Store.write

    def start_another(call, _):
        if call == "create":
            write(bucket, ".out.parquet.run", b"{}")

    with before_each_change(start_another):
        says(run_bucket(served, bucket, "--overwrite").said, "another run is writing")
    assert "out.parquet" not in [found.name for found in bucket.list()]


def test_an_object_that_is_replaced_under_the_run_stops_it(served, bucket):
    write, other = Store.write, bytes(bucket.read("in/0.parquet"))
    with before_each_change(lambda *_: write(bucket, "in/1.parquet", other)):
        done = run_bucket(served, bucket)
    assert done.status == 1
    says(done.said, "in/1.parquet", "changed")


@pytest.mark.parametrize(
    ("file", "ids"), [("t", "ab"), ("t/p=1/[a].pq", "a"), ("t/p=1/[bc].pq", "b")]
)
def test_hadoops_marks_are_skipped_and_brackets_are_first_a_name(served, s3, tmp_path, file, ids):
    store = Store(s3.prefix())
    store.write("t/p=1_$folder$", b"")
    for name, value in {"[a]": "a", "b": "b"}.items():
        pq.write_table(pa.table({"X": [value]}), content := pa.BufferOutputStream())
        store.write(f"t/p=1/{name}.pq", content.getvalue().to_pybytes())
    done = run_file(served, "echo", f"{store.url}/{file}", out=tmp_path / "out.jsonl")
    assert done.column("Y") == [[value] for value in ids]


def test_each_object_of_a_folder_is_a_row(served, s3, tmp_path):
    store = Store(s3.prefix())
    for name in ("b c/é.txt", "a.txt", ".hidden"):
        store.write(name, name.encode())
    done = run_file(served, "echo", store.url, out=tmp_path / "out.parquet")
    assert [(row["file"], row["Y"]) for row in read_rows(done.out)] == [
        (name, name) for name in ("a.txt", "b c/é.txt")
    ]
