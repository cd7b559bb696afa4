"""What a payload store must allow, and what its users must allow each other."""

import http.server
import os
import stat
import threading

import pytest

from batchline.broker.queue.payload_keeper import PayloadKeeper
from batchline.core.stored import PayloadStore
from batchline.storage.store import Store
from support.payloads import THRESHOLD


class EmptyBucket(http.server.BaseHTTPRequestHandler):
    """Takes writes and deletions, and answers each read with its server's `missing_status`."""

    def do_PUT(self):
        self._answer(200)

    def do_DELETE(self):
        self._answer(204)

    def do_POST(self):
        deleted = b"<DeleteResult><Deleted><Key>probe</Key></Deleted></DeleteResult>"
        self._answer(200, deleted)

    def do_GET(self):
        self._answer(self.server.missing_status)

    def _answer(self, status, body=b""):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def bucket_server(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyBucket) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("status", "warnings"), [(403, 1), (404, 0)])
def test_a_worker_warns_of_a_bucket_that_denies_reading_a_missing_object(
    site, bucket_server, caplog, status, warnings
):
    bucket_server.missing_status = status
    url = f"s3://127.0.0.1:{bucket_server.server_port}/bucket"
    PayloadKeeper(site.broker, PayloadStore(url, THRESHOLD)).open()
    logged = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert ["s3:ListBucket" in message for message in logged] == [True] * warnings


@pytest.fixture
def strict_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


def modes_after_a_write(site, folder):
    """Of the namespace's folder, a model's folder, and an object."""
    keeper = PayloadKeeper(site.broker, PayloadStore(f"file://{folder}", THRESHOLD))
    keeper.open()
    Store(keeper.own.url).write("m/object", b"data")
    paths = [folder / site.namespace / name for name in ("", "m", "m/object")]
    return [stat.S_IMODE(path.stat().st_mode) for path in paths]


@pytest.mark.parametrize(
    ("given", "folders", "files"),
    [(0o777, 0o777, 0o644), (0o1777, 0o777, 0o644), (0o2770, 0o2770, 0o640), (0o755, 0o755, 0o600)],
    ids=oct,
)
def test_all_who_may_write_to_a_folder_may_read_and_delete_its_objects(
    site, tmp_path, strict_umask, given, folders, files
):
    (folder := tmp_path / "store").mkdir()
    folder.chmod(given)
    assert modes_after_a_write(site, folder) == [folders, folders, files]


def test_a_store_that_a_worker_makes_in_a_public_folder_is_not_public(site, tmp_path, strict_umask):
    (public := tmp_path / "public").mkdir()
    public.chmod(0o1777)
    assert modes_after_a_write(site, public / "store") == [0o700, 0o700, 0o600]
