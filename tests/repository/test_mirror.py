"""Repositories in a bucket: what is fetched, when it shows, and what the commands make of it."""

import contextlib
import hashlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from batchline.core.errors import ConfigError
from batchline.repository import mirror as mirrors
from batchline.repository.cache import ModelCache
from batchline.repository.listings import model_listings
from batchline.repository.mirror import RepositoryMirror
from batchline.storage.store import ObjectInfo, Store
from support import eventually, lacking, says
from support.commands import call_cli
from support.gateway import Http
from support.models import ensemble, i32, model, native, step, tensor, write_repository
from support.proxy import Proxy

WEIGHED = native('return {"Y": inputs["X"] * int((self.directory / "weights.bin").read_text())}')
MODELS = {
    "a": (model(), WEIGHED),
    "b": (model(), WEIGHED),
    "apart": (model(), WEIGHED),
    "both": ensemble(step("a", "X", "middle"), step("b", "middle", "Y")),
}
WEIGHTS = {"a": b"2", "b": b"3", "apart": b"5"}


@pytest.fixture
def bucket(s3, tmp_path):
    store = Store(s3.prefix())
    root = write_repository(tmp_path / "original", MODELS)
    for path in filter(lambda path: path.is_file(), root.rglob("*")):
        store.write(path.relative_to(root).as_posix(), path.read_bytes())
    for name, weights in WEIGHTS.items():
        store.write(f"{name}/1/weights.bin", weights)
    return store


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def open_mirror(bucket, cache, monkeypatch):
    monkeypatch.setattr(mirrors, "_SETTLE_S", 0)
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(RepositoryMirror([bucket.url], cache)))


def weights_in(mirror):
    found = mirror.roots[0].glob("*/1/weights.bin")
    return {path.parent.parent.name: path.read_bytes() for path in found}


def cached_weights(cache):
    found = set()
    for path in cache.glob("*/*/objects/*"):
        with contextlib.suppress(FileNotFoundError):  # A worker may be removing it.
            found.add(path.read_bytes())
    return sorted(found & {b"2", b"3", b"5", b"7"})


@contextlib.contextmanager
def during_downloads(action):
    """`action` is given each object's name and its chunks, and returns the chunks."""
    chunks = Store.chunks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "chunks", lambda s, name, **o: action(name, chunks(s, name, **o)))
        yield


@pytest.mark.parametrize(
    ("names", "runs", "whole"),
    [
        (None, None, "a b apart"),
        (None, ["both"], "a b"),
        (["both"], ["b"], "b"),
        (["a"], None, "a"),
    ],
)
def test_only_the_models_that_run_are_fetched(open_mirror, cache, names, runs, whole):
    mirror = open_mirror()
    assert mirror.fetch(names, runs) == {}
    assert weights_in(mirror) == {name: WEIGHTS[name] for name in whole.split()}
    assert cached_weights(cache) == sorted(WEIGHTS[name] for name in whole.split())
    assert mirror.index() == {"a": [1], "b": [1], "apart": [1], "both": []}


def test_workers_that_share_a_cache_download_each_object_once(open_mirror, bucket):
    several, fetched = [open_mirror() for _ in range(3)], []
    with (
        during_downloads(lambda name, chunks: fetched.append(name) or chunks),
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(lambda mirror: mirror.fetch(None, None), several)) == [{}] * 3
        assert sorted(fetched) == sorted(found.name for found in bucket.list())
        fetched.clear()
        bucket.write("a/notes", b"new")
        several[0].fetch(None, None)
    assert fetched == ["a/notes"]
    assert [weights_in(mirror) for mirror in several] == [WEIGHTS] * 3


def test_what_was_replaced_stays_only_while_some_worker_uses_it(open_mirror, bucket, cache):
    one, other = open_mirror(), open_mirror()
    one.fetch(None, None)
    other.fetch(None, None)
    old = (one.roots[0] / "a").resolve()
    bucket.write("a/1/weights.bin", b"7")
    one.fetch(None, None)
    assert (weights_in(one)["a"], weights_in(other)["a"]) == (b"7", b"2")
    other.fetch(None, None, in_use=[old])
    assert (old / "1" / "weights.bin").read_bytes() == b"2"
    other.fetch(None, None)
    assert not old.exists()
    assert cached_weights(cache) == [b"3", b"5", b"7"]


def test_half_a_download_never_shows(open_mirror, bucket):
    mirror = open_mirror()
    mirror.fetch(None, None)
    bucket.write("apart/1/weights.bin", b"77")
    with during_downloads(lambda _, chunks: [next(chunks)[:1]]):
        says(mirror.fetch(None, None)["apart"], "1 of its 2 bytes")
    assert weights_in(mirror) == WEIGHTS
    assert mirror.fetch(None, None) == {}
    assert weights_in(mirror)["apart"] == b"77"


@pytest.mark.parametrize("later", ["a/1/weights.bin", "a/1/more.bin"])
def test_an_upload_under_way_holds_back_its_model_and_ensemble(open_mirror, bucket, later):
    mirror = open_mirror()
    mirror.fetch(None, None)
    for name in WEIGHTS:
        bucket.write(f"{name}/1/weights.bin", b"7")

    def upload_more(name, chunks):
        if name == "a/1/weights.bin":
            bucket.write(later, b"8")
        return chunks

    with during_downloads(upload_more):
        faults = mirror.fetch(None, None)
    assert weights_in(mirror) == WEIGHTS | {"apart": b"7"}
    says(faults["a"], "still changing")
    says(faults["b"], "together with 'a'")
    assert mirror.fetch(None, None) == {}
    assert weights_in(mirror)["b"] == b"7"


@pytest.mark.parametrize("name", ["../../../../x", "1/../../x", "/x", "1//x", "./x", "1/x\0"])
def test_an_objects_name_cannot_lead_out_of_the_cache(tmp_path, name):
    store = Store(str(tmp_path))
    listings = model_listings("", [ObjectInfo(n, 1, "e") for n in (f"m/{name}", f"../{name}")])
    assert list(listings) == ["m"]
    with pytest.raises(ValueError, match="no file can have"):
        ModelCache(store, tmp_path / "cache").hold("m", listings["m"], lambda: False, whole=True)
    assert list(tmp_path.iterdir()) == []


def test_the_marks_that_consoles_make_for_folders_are_folders():
    names = {"m": 0, "m/1": 0, "m/2": 0, "m/2/data": 0, "m/2/data/empty": 0, "m/config.yaml": 9}
    [listing] = model_listings("", [ObjectInfo(*item, "e") for item in names.items()]).values()
    assert listing.versions == [1, 2]
    assert [found.name for found in listing.files(whole=True)] == ["2/data/empty", "config.yaml"]


def mark_folder(s3, store, name):
    """As a console does. obstore would take the slash off the key."""
    key = store.url_of(name).removeprefix("s3://")
    keys = f"{s3.env['AWS_ACCESS_KEY_ID']}:{s3.env['AWS_SECRET_ACCESS_KEY']}"
    signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", keys]
    empty = ["-H", f"x-amz-content-sha256: {hashlib.sha256().hexdigest()}"]
    empty += ["-H", "Content-Length: 0"]
    url = f"{s3.env['AWS_ENDPOINT_URL']}/{key}/"
    curl = shutil.which("curl") or lacking("curl is not installed")
    subprocess.run([curl, "-fsS", "--noproxy", "*", "-X", "PUT", *signing, *empty, url], check=True)


def test_a_mark_with_nothing_below_it_becomes_an_empty_folder(open_mirror, bucket, s3):
    marked = ["a/warmup", "a/1/model.savedmodel/assets"]
    for name in marked:
        mark_folder(s3, bucket, name)
    bucket.write("a/1/empty", b"")
    mirror = open_mirror()
    assert mirror.fetch(["a"], None) == {}
    assert [list((mirror.roots[0] / name).iterdir()) for name in marked] == [[], []]
    assert (mirror.roots[0] / "a/1/empty").read_bytes() == b""


def test_one_models_folder_is_not_a_repository(bucket, cache):
    with (
        contextlib.closing(RepositoryMirror([bucket.url_of("a")], cache)) as mirror,
        pytest.raises(ConfigError, match="/a is one model"),
    ):
        mirror.fetch(None, None)


def test_check_names_faults_by_their_urls_and_fetches_no_weights(bucket, open_mirror, tmp_path):
    bucket.write("b/1/model.py", b"def (")
    bucket.write("graph/config.yaml", json.dumps(model(backend="onnxruntime")).encode())
    bucket.write("graph/1/model.onnx", b"weights")
    fetched = []
    with during_downloads(lambda name, chunks: fetched.append(name) or chunks):
        done = call_cli("check", bucket.url, cwd=tmp_path)
    assert done.returncode == 1
    says(done.stdout, "a (python): ready", f"{bucket.url}/b/1/model.py:1", "(onnxruntime): ready")
    assert [name for name in fetched if name.endswith((".bin", ".onnx"))] == []
    says(call_cli("check", f"{bucket.url}/none", cwd=tmp_path).stderr, f"{bucket.url}/none has no")
    says(call_cli("check", "s3://absent/models", cwd=tmp_path).stderr, "no such bucket")
    says(call_cli("check", "ftp://models", cwd=tmp_path).stderr, "s3://bucket/prefix")


def test_check_finds_no_fault_in_what_a_file_holds_unless_it_is_fetched(bucket, tmp_path):
    labels = {"a": ("1/labels.csv", b"cat"), "b": ("many.txt", b"cat\n" * 2**21 + b"dog")}
    for name, (filename, content) in (labels | {"apart": ("1/none.csv", b"")}).items():
        config = model(outputs=[tensor("Y", label_filename=filename)])
        bucket.write(f"{name}/config.yaml", json.dumps(config).encode())
        bucket.write(f"{name}/{filename}", content)
    reports = json.loads(call_cli("check", "--json", bucket.url, cwd=tmp_path).stdout)["models"]
    warnings = [warning["message"] for report in reports for warning in report["warnings"]]
    assert warnings == ["1/none.csv has no labels"]


def answer(site, name):
    return site.client.infer(name, {"X": i32([[1]])})["Y"].item()


def test_a_worker_follows_a_bucket_and_outlasts_it(site, bucket, cache, s3):
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.2", "--repository-cache", cache)
    with Proxy(s3.port) as proxy:
        tritons_spelling = bucket.url.replace("s3://", f"{proxy.url.replace('redis', 's3')}/")
        worker = site.worker("--model", "a", *flags, repository=tritons_spelling).ready()
        assert (answer(site, "a"), cached_weights(cache)) == (2, [b"2"])
        bucket.write("a/1/weights.bin", b"7")
        eventually(lambda: answer(site, "a") == 7)
        eventually(lambda: cached_weights(cache) == [b"7"], "the old weights to be removed")
        for found in list(bucket.list("apart")):
            bucket.delete(found.name)
        eventually(lambda: "unloading 'apart'" in worker.output)
    eventually(lambda: "cannot be reached" in worker.output)
    assert answer(site, "a") == 7
    assert worker.stop() == 0
    assert list(site.scratch.glob("batchline-bucket-*")) == []


def test_a_load_fetches_the_model_as_it_then_is(site, bucket, cache):
    flags = ("--model-control-mode=explicit", "--load-model=apart", "--repository-cache", cache)
    server = site.start(
        "serve", "--model-repository", bucket.url, "--redis", site.url, *flags, forked=True
    ).ready()
    http = Http(server)
    assert (answer(site, "apart"), cached_weights(cache)) == (5, [b"5"])
    assert {row["name"] for row in http.post("/v2/repository/index", {}).json} == set(MODELS)
    bucket.write("a/1/weights.bin", b"7")
    assert http.post("/v2/repository/models/both/load", {}).status == 200
    assert answer(site, "both") == 21
    says(http.post("/v2/repository/models/absent/load", {}).error, "no worker's repository")
