"""The OpenAI API's files: how they are uploaded, read back and deleted."""

import asyncio
import io
import json
import random

import openai
import pytest

from batchline.broker.openai import files
from batchline.gateway.openai.multipart import FormReader, read_text
from support import eventually, says
from support.gateway import Http
from support.openai_gateway import FLAGS as FLAGS
from support.openai_gateway import TOKEN_HOLDER
from support.openai_gateway import api as api

MODELS = TOKEN_HOLDER


def test_a_file_comes_back_as_it_went_in_until_it_is_deleted(served, api):
    content = b"\r\n--" + random.Random(0).randbytes(1_300_000) + b"\r\n"
    expiry = {"anchor": "created_at", "seconds": 3600}
    file = api.files.create(file=("naïve 1.jsonl", content), purpose="batch", expires_after=expiry)
    assert (file.filename, file.bytes, file.purpose) == ("naïve 1.jsonl", len(content), "batch")
    assert file.expires_at == file.created_at + 3600
    assert api.files.retrieve(file.id) == file
    assert api.files.content(file.id).content == content
    keys = served.redis.keys(f"*{file.id}*")
    assert [0 < served.redis.ttl(key) <= 3600 for key in keys] == [True, True]

    assert api.files.delete(file.id).deleted
    assert served.redis.keys(f"*{file.id}*") == []
    for call in (api.files.retrieve, api.files.content, api.files.delete):
        with pytest.raises(openai.NotFoundError, match="there is no file"):
            call(file.id)


def test_a_bad_upload_is_refused(served, api):
    with pytest.raises(openai.BadRequestError, match="'purpose' must be 'batch'"):
        api.files.create(file=("a", b"a"), purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="empty"):
        api.files.create(file=("a", b""), purpose="batch")
    part = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    for kind, body, words in [
        ("application/json", b"{}", "must be multipart/form-data"),
        ("multipart/form-data; boundary=b", part, "cut short"),
        ("multipart/form-data; boundary=b", part + b"--b--", "'file' is required"),
        ("multipart/form-data; boundary=b", part * 2 + b"--b--", "'purpose' twice"),
    ]:
        headers = {"Content-Type": kind, "Authorization": "Bearer of-acme"}
        reply = Http(served.role).post("/v1/files", body, headers)
        assert reply.status == 400
        says(reply.error["message"], words)


FORM = {
    "Content-Type": "multipart/form-data; boundary=b",
    "Authorization": "Bearer of-the-operator",
}
FILE_START = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
FORM_END = b'\r\n--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n--b--\r\n'


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_a_form_does_not_depend_on_where_its_pieces_end(size):
    body = io.BytesIO(FILE_START + b"\r\n--\r\n\r\n" + FORM_END)

    async def read():
        return body.read(size)

    async def parts():
        form = FormReader(FORM["Content-Type"], read)
        return [(*part[:2], await read_text(part.content, 99, "")) async for part in form.parts()]

    assert asyncio.run(parts()) == [("file", "f", "\r\n--\r\n\r\n"), ("purpose", None, "batch")]


@pytest.mark.parametrize("ending", ["whole", "hung up", "bad purpose"])
def test_an_upload_reaches_redis_as_it_comes_and_stays_only_if_it_ends_well(served, api, ending):
    def stored():
        return set(served.redis.keys(f"{{{served.namespace}:openai}}:file:*:data")) - before

    before = set()
    before, listed, content = stored(), api.files.list().data, b"x" * (3 * files.CHUNK_BYTES)
    end = FORM_END.replace(b"batch", b"other") if ending == "bad purpose" else FORM_END
    headers = FORM | {"Content-Length": len(FILE_START + content + end)}
    with Http(served.role).begin("POST", "/v1/files", FILE_START + content, headers) as connection:
        [key] = eventually(stored)
        eventually(lambda: served.redis.hlen(key) == 2)
        assert api.files.list().data == listed
        if ending != "hung up":
            connection.send(end)
            answer = json.load(connection.getresponse())
    if ending == "whole":
        assert api.files.content(answer["id"]).content == content
    else:
        assert ending == "hung up" or answer["error"]["param"] == "purpose"
        eventually(lambda: not stored())


def test_an_upload_may_come_in_chunks_and_one_too_large_is_refused_before_it_comes(served, api):
    http, pieces = Http(served.role), [b"%07d" % n * 9000 for n in range(20)]
    reply = http.post("/v1/files", iter([FILE_START, *pieces, FORM_END]), FORM)
    assert api.files.content(reply.json["id"]).content == b"".join(pieces)
    for more, status in [
        ({"Content-Length": 201 * 2**20}, 413),
        ({"Content-Length": 2**30}, 413),
        ({"Content-Encoding": "gzip"}, 415),
    ]:
        reply = http.post("/v1/files", FILE_START, FORM | more)
        assert (reply.status, reply.error["type"]) == (status, "invalid_request_error")
