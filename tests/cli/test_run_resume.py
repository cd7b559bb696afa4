"""`batchline run` carries on after whatever stopped it, and spoils no other file."""

import json
import signal
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from batchline.cli.bulk.npz_output import write_npz
from batchline.cli.bulk.rows import Row
from batchline.cli.bulk.spool import Spool
from support import eventually, says
from support.bulk import read_rows, run_file, save
from support.models import model, native, write_repository

ROWS, HELD = 100, 40
OUTS = ["out.jsonl", "out.npz", "out.parquet", "out.csv"]
EXPECTED = [[2 * n] for n in range(ROWS)]

# It logs each row, and holds one for as long as the file `hold` is in its folder.
SOURCE = native(
    f"""
    x = inputs["X"].item()
    with open(self.directory / "log", "a") as log:
        print(x, file=log)
    while x == {HELD} and (self.directory / "hold").exists():
        time.sleep(0.005)
    return {{"Y": inputs["X"] * 2}}
    """
)
MODELS = {"m": (model(), SOURCE), "other": model()}


class Held:
    """A run, in a process of its own, that has written every row before the one that is held."""

    def __init__(self, deployment, file, out):
        folder = deployment.repository / "m" / "1"
        self._hold, self.log = save(folder / "hold", ""), save(folder / "log", "")
        arguments = ("run", "m", file, "-o", out, "--redis", deployment.url)
        # One at a time, so that a row is sent only once the one before it is written.
        self.role = deployment.start(*arguments, "--concurrency", 1, forked=True)
        eventually(lambda: HELD in self.seen(), "the run to reach the held row")

    def seen(self):
        return list(map(int, self.log.read_text().split()))

    def release(self):
        self._hold.unlink()


@pytest.fixture
def file(tmp_path):
    return save(tmp_path / "in.csv", "X,Z\n" + "".join(f"{n},1\n" for n in range(ROWS)))


def results(out):
    if out.suffix == ".npz":
        return np.load(out)["Y"].tolist()
    rows = read_rows(out)
    assert [int(row["row"]) for row in rows] == list(range(ROWS))
    return [json.loads(row["Y"]) if out.suffix == ".csv" else row["Y"] for row in rows]


@pytest.mark.parametrize(
    ("number", "status", "name"),
    [
        (signal.SIGINT, 130, "out.jsonl"),
        (signal.SIGTERM, 143, "out.npz"),
        (signal.SIGKILL, -9, "out.jsonl"),
        (signal.SIGKILL, -9, "out.npz"),
        (signal.SIGKILL, -9, "out.parquet"),
        (signal.SIGKILL, -9, "out.csv"),
    ],
)
def test_a_stopped_run_carries_on_where_it_was(served, file, number, status, name):
    held = Held(served, file, file.parent / name)
    says(run_file(served, "m", file, "--overwrite", out=name).said, "another run is writing")
    held.role.signal_all(number)
    assert held.role.wait() == status
    assert "Traceback" not in held.role.output
    if number != signal.SIGKILL:
        says(held.role.output, "without --overwrite")
    held.release()
    done = run_file(served, "m", file, out=name)
    assert (done.status, results(done.out)) == (0, EXPECTED)
    assert sorted(held.seen()) == sorted([*range(ROWS), HELD])
    says(done.said, f"has {HELD} rows")


def test_a_file_of_lines_may_have_been_cut_anywhere(served, tmp_path):
    file = save(tmp_path / "in.txt", "1\né\n3\n")
    out = run_file(served, "other", file).out
    whole = out.read_bytes()
    for size in range(len(whole)):
        save(out, whole[:size] + b"\0" * (size % 3))
        assert run_file(served, "other", file).status == 3
        assert out.read_bytes() == whole


def to_npz(spool, out):
    with out.open("wb") as file:
        write_npz(file, spool, SimpleNamespace(source=SimpleNamespace(kept_names=[]), outputs={}))


def test_a_spool_may_have_been_cut_anywhere(tmp_path):
    out, spool = tmp_path / "out.npz", tmp_path / "out.npz.partial"

    def carry_on():
        with spool.open("a+b") as file:
            writer = Spool(file)
            for number in range(writer.tally.rows, 3):
                writer.write(Row(number, "", None, outputs={"Y": np.array([number])}))
            to_npz(writer, out)
        assert np.load(out)["Y"].tolist() == [[0], [1], [2]]
        return spool.read_bytes()

    whole = carry_on()
    for size in range(len(whole)):
        save(spool, whole[:size] + b"\0" * 20 * (size % 2))
        assert carry_on() == whole


def test_a_npz_is_never_held_whole(tmp_path):
    writer = Spool(file := (tmp_path / "spool").open("a+b"))
    tracemalloc.start()
    try:
        for number in range(400):
            writer.write(Row(number, "", None, outputs={"Y": np.full(10_000, number)}))
        to_npz(writer, tmp_path / "out.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        file.close()
    array = np.load(tmp_path / "out.npz")["Y"]
    assert array[:, -1].tolist() == list(range(400))
    assert peak < array.nbytes / 4


@pytest.mark.parametrize("name", OUTS)
def test_a_finished_run_is_not_done_again(served, tmp_path, name):
    file = save(tmp_path / "in.txt", "1\nx\n")
    before = run_file(served, "m", file, out=name).out.read_bytes()
    log = save(served.repository / "m" / "1" / "log", "")
    done = run_file(served, "m", file, out=name)
    assert (done.status, done.out.read_bytes(), log.read_text()) == (3, before, "")
    says(done.said, "complete already: 2 rows, of which 1 failed")
    done.out.unlink()
    assert (run_file(served, "m", file, out=name).status, log.read_text()) == (3, "1\n")


@pytest.mark.parametrize("name", OUTS)
@pytest.mark.parametrize("what", ["the input", "the model", "the flags"])
def test_another_runs_output_is_only_replaced_on_request(served, file, name, what):
    before = run_file(served, "m", file, out=name).out.read_bytes()
    if what == "the input":
        save(file, file.read_text().replace("\n7,", "\n8,"))
    arguments = ["other" if what == "the model" else "m", file]
    arguments += ["--input", "X=Z"] if what == "the flags" else []
    done = run_file(served, *arguments, out=name)
    assert (done.status, done.out.read_bytes()) == (1, before)
    says(done.said, f"and {what} changed since", "--overwrite")
    assert run_file(served, *arguments, "--overwrite", out=name).status == 0
    assert results(done.out)[7] == {"the input": [16], "the model": [14], "the flags": [2]}[what]


@pytest.mark.parametrize("name", OUTS)
@pytest.mark.parametrize("content", ["mine", '{"row": 1}\n'])
@pytest.mark.parametrize("had_run", [False, True])
def test_a_foreign_file_is_left_alone(served, file, name, content, had_run):
    if had_run:
        run_file(served, "other", file, out=name)
    save(file.parent / name, content)
    done = run_file(served, "other", file, out=name)
    assert (done.status, done.out.read_text()) == (1, content)
    says(done.said, name, "--overwrite")


def test_an_input_that_changes_under_the_run_is_noticed(served, file):
    held = Held(served, file, file.parent / "out.jsonl")
    with file.open("a") as more:
        more.write("5,5\n")
    held.release()
    assert held.role.wait() == 1
    says(held.role.output, "changed during the run")


def test_a_new_version_of_the_model_stops_the_run(site, file):
    site.write(**MODELS)
    site.worker("--model", "m").ready()
    held = Held(site, file, file.parent / "out.jsonl")
    newer = site.directory / "newer"
    write_repository(newer, {"m": (model(), SOURCE, (2,))})
    site.worker(repository=newer)
    assert held.role.wait() == 4
    says(held.role.output, f"stopped after {HELD} rows", "new version")


def test_a_redis_that_comes_back_empty_is_waited_for_but_not_for_ever(deploy, own_redis, file):
    server = own_redis()
    site = deploy(server)
    site.write(m=MODELS["m"])
    site.worker().ready()
    out = file.parent / "out.jsonl"
    held = Held(site, file, out)
    hasty = site.start(
        "run", "m", file, "-o", "hasty.jsonl", "--redis", site.url, "--patience", 0, forked=True
    )
    eventually((site.directory / "hasty.jsonl").exists, "the second run to start")
    server.stop()
    assert hasty.wait() == 4
    says(hasty.output, "stopped after 0 rows", "cannot use Redis")
    eventually(lambda: "waiting for up to 300 s" in held.role.output, "the outage to be noticed")
    assert server.start()
    held.release()
    assert (held.role.wait(), results(out)) == (0, EXPECTED)
