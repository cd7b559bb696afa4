"""Batches, through OpenAI's own client."""

import asyncio
import codecs
import json

import openai
import pytest

from batchline.broker.connection.address import Address
from batchline.broker.connection.async_client import AsyncRedisClient
from batchline.broker.fleet.membership import Fleet, Member
from batchline.broker.fleet.view import FleetView
from batchline.broker.openai import batches, files
from batchline.core.errors import InvalidRequest
from batchline.gateway.openai.batch_lines import InputCheck, InputLine, split_lines
from batchline.gateway.openai.batch_share import TURN_S, BatchTurn, queue_share
from support import eventually, says
from support.models import ensemble, load, model, native, step
from support.openai_api import (
    SHOUT,
    batch_when,
    client_of,
    embedder,
    jsonl,
    lines_of,
    start_batch,
    vector_of,
)
from support.openai_gateway import FLAGS as FLAGS
from support.openai_gateway import TOKEN_HOLDER
from support.openai_gateway import api as api

LEVELS = {"priority_levels": 2, "default_priority_level": 1}
MODELS = {
    "embed": embedder(max_batch_size=4, dynamic_batching={}),
    "ranked": embedder(max_batch_size=1, dynamic_batching=LEVELS),
    "narrow": embedder(dynamic_batching={"default_queue_policy": {"max_queue_size": 1}}),
    "shout": SHOUT,
    **TOKEN_HOLDER,
}
GOOD = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings"}
GOOD["body"] = {"model": "embed", "input": "a"}


def embedding(texts, name="embed"):
    return jsonl({"model": name, "input": text} for text in texts)


def held_at(gate):
    return f"gate {gate.parameters['gate']}"


def vectors(lines):
    return {
        line["custom_id"]: [each["embedding"] for each in line["response"]["body"]["data"]]
        for line in lines
    }


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def test_each_line_is_answered_in_order_and_a_bad_one_fails_alone(served, api):
    bodies = [{"model": "embed", "input": f"text {n}"} for n in range(300)]
    bodies[1]["input"] = many = [f"part {n}" for n in range(11)]
    bodies[2]["dimensions"], bodies[3]["input"] = 2, "raise"
    started = start_batch(api, jsonl(bodies), metadata={"run": "é"})
    assert (started.status, started.output_file_id) == ("validating", None)
    assert started.expires_at == started.created_at + 24 * 3600

    batch = batch_when(api, started)
    assert (batch.status, counts(batch), batch.errors) == ("completed", (300, 298, 2), None)
    assert (batch.metadata, batch.model, batch.usage) == ({"run": "é"}, "embed", None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    expected = {f"line-{n}": [vector_of(f"text {n}")] for n in range(300) if n not in (2, 3)}
    expected["line-1"] = list(map(vector_of, many))
    outputs = lines_of(api, batch.output_file_id)
    assert list(vectors(outputs).items()) == list(expected.items())
    assert {(line["response"]["status_code"], line["error"]) for line in outputs} == {(200, None)}

    refused, raised = lines_of(api, batch.error_file_id)
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("line-2", 400)
    assert refused["response"]["body"]["error"]["param"] == "dimensions"
    assert (raised["custom_id"], raised["response"]["status_code"]) == ("line-3", 500)
    assert api.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert served.client.job_set("embed", batch.id).progress().succeeded == 300
    with pytest.raises(openai.ConflictError, match="completed"):
        api.batches.cancel(batch.id)


def test_a_batch_chats_with_a_model_that_streams(api):
    asked = {"model": "shout", "messages": [{"role": "user", "content": "hi there"}]}
    content = jsonl([asked | {"max_tokens": 2}, asked | {"stream": True}], "/v1/chat/completions")
    batch = batch_when(api, start_batch(api, content, "/v1/chat/completions"))
    [answer], [refused] = lines_of(api, batch.output_file_id), lines_of(api, batch.error_file_id)
    chat = openai.types.chat.ChatCompletion.model_validate(answer["response"]["body"])
    [choice] = chat.choices
    assert (choice.message.content, choice.finish_reason) == ("<S>[USER] HI", "length")
    assert chat.usage.completion_tokens == 2
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (4, 2)
    assert openai.types.BatchUsage.model_validate(batch.usage.to_dict()).total_tokens == 6
    assert refused["response"]["body"]["error"]["param"] == "stream"


def test_a_file_as_an_editor_saves_it_gives_the_same_answers(api):
    first, second = embedding(["a", "b"]).splitlines()
    content = codecs.BOM_UTF8 + b"\r\n" + first + b" \r\n\r\n\t" + second
    batch = batch_when(api, start_batch(api, content))
    expected = {"line-0": [vector_of("a")], "line-1": [vector_of("b")]}
    assert (vectors(lines_of(api, batch.output_file_id)), batch.error_file_id) == (expected, None)


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_lines_and_their_numbers_do_not_depend_on_where_chunks_end(size):
    async def chunks():
        content = b"\n a\r\n\r\n\nb c\nd\n\n"
        for start in range(0, len(content), size):
            yield content[start : start + size]

    async def lines():
        return [line async for line in split_lines(chunks())]

    assert asyncio.run(lines()) == [(2, b"a"), (5, b"b c"), (6, b"d")]


def test_a_line_that_is_too_long_is_not_held_whole():
    async def chunks():
        for chunk in (b"{}", *[b" " * 10] * 1000, b"x\nnext"):
            yield chunk

    async def lines():
        return [line async for line in split_lines(chunks(), 25)]

    long, following = asyncio.run(lines())
    assert 25 < len(long.text) < 50
    assert following == (2, b"next")


def test_a_file_with_faulty_lines_fails_whole_and_each_is_named(served, api):
    faulty = [
        (b"{nonsense", "invalid_json_line", None),
        (b"[1]", "invalid_json_line", None),
        ('{"custom_id": "é"}'.encode("cp1252"), "invalid_json_line", None),
        (b"{}" + b" " * 100_000 + b"x", "invalid_request", None),
        ({"custom_id": None}, "missing_required_parameter", "custom_id"),
        ({"custom_id": 7}, "invalid_value", "custom_id"),
        ({"custom_id": "a"}, "duplicate_custom_id", "custom_id"),
        ({"method": "GET"}, "invalid_value", "method"),
        ({"url": "/v1/completions"}, "url_mismatch", "url"),
        ({"body": {}}, "missing_required_parameter", "body.model"),
        ({"body": {"model": "ranked"}}, "model_mismatch", "body.model"),
        ({"max_tokens": 1}, "unsupported_parameter", "max_tokens"),
    ]
    lines = [
        line if type(line) is bytes else json.dumps(GOOD | {"custom_id": str(n)} | line).encode()
        for n, (line, _, _) in enumerate(faulty)
    ]
    batch = batch_when(api, start_batch(api, b"\n".join([json.dumps(GOOD).encode(), b"", *lines])))
    assert (batch.status, counts(batch), batch.output_file_id) == ("failed", (0, 0, 0), None)
    found = [(error.line, error.code, error.param) for error in batch.errors.data]
    assert found == [(n, code, param) for n, (_, code, param) in enumerate(faulty, start=3)]
    assert served.redis.keys(f"*:set:{batch.id}*") == []


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (b" \n\n", "empty_file", "no requests"),
        (json.dumps(GOOD).encode("utf-16"), "invalid_json_line", "UTF-16"),
        (embedding(["a"], "embd"), "model_not_found", "did you mean 'embed'"),
        (embedding(["a"], "shout"), "invalid_value", "its task is generate"),
        (embedding([["a"] * 2000] * 26), "too_many_tasks", "50,000"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_file_that_cannot_run_says_why(api, content, code, words):
    batch = batch_when(api, start_batch(api, content))
    [error] = batch.errors.data
    assert (batch.status, error.code, batch.failed_at is None) == ("failed", code, False)
    says(error.message, words)


def test_a_file_is_read_no_further_than_its_hundredth_fault():
    check = InputCheck("/v1/embeddings", 1000)
    assert [check.check(InputLine(n, b"x")) for n in range(1, 101)] == [True] * 99 + [False]


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"endpoint": "/v1/responses"}, "endpoint"),
        ({"completion_window": "25h"}, "completion_window"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"output_expires_after": {"seconds": 3600}}, "output_expires_after.anchor"),
    ],
)
def test_a_bad_batch_is_refused_by_name(api, arguments, param):
    with pytest.raises(openai.BadRequestError) as caught:
        start_batch(api, embedding(["a"]), **arguments)
    assert caught.value.param == param


def test_a_caller_waits_behind_two_batches_of_the_models_at_most(served, api, gate):
    def unfinished():
        return int(served.redis.hget(served.keys("embed").load, "requests") or 0)

    batch = start_batch(api, embedding([held_at(gate), *["a"] * 99]))
    gate.entered()
    eventually(lambda: unfinished() == 8)
    api.files.delete(batch.input_file_id)  # The batch still reads it.
    assert served.client.job_set("embed", batch.id).progress().total == 8
    gate.open()
    assert counts(batch_when(api, batch)) == (100, 100, 0)
    assert served.redis.keys(f"*:file:{batch.input_file_id}*") == []


@pytest.mark.parametrize(
    ("name", "configured", "rows"),
    [
        ("merging", None, 48),
        ("lone", None, 6),
        ("streaming", None, 18),
        ("both", None, 18),
        ("lone", 5, 15),
    ],
)
def test_the_share_of_batches_follows_from_a_model_and_its_instances(name, configured, rows):
    configs = load(
        merging=model(dynamic_batching={}),
        lone=model(max_batch_size=0),
        streaming=(model(), native("yield inputs", "stream(self, inputs, request)")),
        both=ensemble(step("merging", "X", "M"), step("streaming", "M", "Y")),
    )
    instances = {
        f"{each}-{n}": {"model": each, "version": 1, "ready": True}
        for each in ("merging", "lone", "streaming")
        for n in range(3)
    }
    view = FleetView(configs, Fleet((Member("worker", instances),)))
    assert queue_share(view, configs[name], configured) == rows


def test_many_batches_together_keep_to_the_share(served, api, gate):
    def begin(**options):
        batch = start_batch(api, embedding([held_at(gate)] * 2, "ranked"), **options)
        return batch_when(api, batch, lambda latest: latest.in_progress_at)

    made = [begin() for _ in range(5)]
    gate.entered()
    batch_when(api, begin(completion_window="1s"))  # By its end, each has had time to submit.
    submitted = [served.client.job_set("ranked", batch.id).progress().total for batch in made]
    assert submitted[2:] == [0, 0, 0]
    gate.open()
    assert [counts(batch_when(api, batch)) for batch in made] == [(2, 2, 0)] * 5
    assert served.redis.keys(f"{{{served.namespace}:openai}}:turns:*") == []


def test_a_turn_ends_only_while_another_batch_waits():
    turn = BatchTurn()

    def rows(sharers, ahead, now_s):
        return turn.rows(16, 8, batches.LeaseStatus("in_progress", 1, sharers, ahead), now_s)

    assert [rows(1, 0, 0), rows(2, 1, 100), rows(3, 1, 200)] == [16, 8, 8]
    assert (rows(3, 1, 200 + TURN_S), turn.is_over) == (0, True)
    assert (rows(3, 2, 300), turn.is_over) == (0, False)
    assert rows(3, 1, 400) == 8


def test_a_short_window_ends_by_itself(api, gate):
    batch = batch_when(api, start_batch(api, embedding([held_at(gate)]), completion_window="1s"))
    assert (batch.status, counts(batch)) == ("expired", (1, 0, 1))


def test_a_batch_has_the_lowest_priority(served, api, gate):
    batch = start_batch(api, embedding([held_at(gate)], "ranked"))
    gate.entered()
    assert served.redis.xlen(served.keys("ranked").queue(None, 2)) == 1
    gate.open()
    assert counts(batch_when(api, batch)) == (1, 1, 0)


def test_a_full_queue_holds_a_batch_back_and_fails_no_line(api):
    assert counts(batch_when(api, start_batch(api, embedding("abc", "narrow")))) == (3, 3, 0)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_stopped_keeps_its_answers_and_lists_the_rest(served, api, gate, ending):
    content = embedding(["a", "b", held_at(gate), *["c"] * 1500], "ranked")
    batch = start_batch(api, content)
    gate.entered()
    if ending == "cancelled":
        assert api.batches.cancel(batch.id).status == "cancelling"
    else:
        [record] = served.redis.keys(f"*:batch:{batch.id}")
        served.redis.hset(record, "expires_at", batch.created_at)
    batch = batch_when(api, batch)
    assert (batch.status, counts(batch)) == (ending, (1503, 2, 1501))
    assert getattr(batch, f"{ending}_at") >= batch.created_at
    assert list(vectors(lines_of(api, batch.output_file_id))) == ["line-0", "line-1"]
    rest = lines_of(api, batch.error_file_id)
    assert [line["custom_id"] for line in rest] == [f"line-{n}" for n in range(2, 1503)]
    assert {(line["response"], line["error"]["code"]) for line in rest} == {
        (None, f"batch_{ending}")
    }
    assert served.client.job_set("ranked", batch.id).progress().cancelled == 2


def test_a_tenant_sees_only_its_own_and_its_lines_carry_its_name(served, api):
    with client_of(served.role, "of-acme") as acme, client_of(served.role, "of-other") as other:
        made = [batch_when(acme, start_batch(acme, embedding("a"))) for _ in range(3)]
        ids = [batch.id for batch in reversed(made)]
        assert [batch.id for batch in acme.batches.list(limit=2)] == ids
        assert [batch.id for batch in api.batches.list(limit=3).data] == ids
        inputs = acme.files.list(purpose="batch", order="asc", limit=1)
        assert [file.id for file in inputs] == [batch.input_file_id for batch in made]
        assert len(acme.files.list().data) == 6
        assert [job.tenant for job in served.client.jobs("embed", job_set=ids[0])] == ["acme"]

        assert other.batches.list().data == other.files.list().data == []
        batch = made[0]
        asked = {"endpoint": "/v1/embeddings", "completion_window": "24h"}
        for call in (
            lambda: other.batches.retrieve(batch.id),
            lambda: other.batches.cancel(batch.id),
            lambda: other.files.content(batch.output_file_id),
            lambda: other.files.delete(batch.input_file_id),
            lambda: other.batches.create(input_file_id=batch.input_file_id, **asked),
        ):
            with pytest.raises(openai.NotFoundError):
                call()


def with_records(site, test):
    """Runs the test on the records of a namespace that has no gateway."""

    async def run():
        broker = AsyncRedisClient(Address.parse(site.url))
        stored_files, stored_batches = files.FileRecords(broker), batches.BatchRecords(broker)

        async def upload(tenant, size=1):
            async with stored_files.upload(tenant, size) as file:
                await file.write(b"x" * size)
            return await stored_files.publish(file, "f", "batch", 3600)

        async def create(tenant, file):
            about = {"endpoint": "", "completion_window": "", "metadata": "null"}
            return await stored_batches.create(
                tenant, file.id, **about, window_s=60, output_ttl_s=3600
            )

        try:
            await test(stored_files, stored_batches, upload, create)
        finally:
            await broker.close()

    asyncio.run(run())


def test_each_tenant_has_its_own_limits(site, monkeypatch):
    monkeypatch.setattr(files, "MAX_STORED_BYTES", 10)
    monkeypatch.setattr(batches, "MAX_RUNNING", 1)

    async def test(stored_files, _, upload, create):
        first = await upload("a", 6)
        with pytest.raises(InvalidRequest, match="10 bytes in all"):
            await upload("a", 5)
        await create("b", others := await upload("b", 10))
        with pytest.raises(InvalidRequest, match="1 unfinished batches"):
            await create("b", others)
        await stored_files.delete(first.id)
        await create("a", await upload("a", 10))

    with_records(site, test)


def test_a_batch_whose_turn_ends_goes_behind_the_others_of_its_model(site):
    async def test(_, records, upload, create):
        claimed = []
        for name in ("m", "m", "other"):
            await create("", await upload(""))
            claimed.append(await records.claim())
            await records.start(claimed[-1], name, 1)
        assert [(await records.renew(each))[2:] for each in claimed] == [(2, 0), (2, 1), (1, 0)]
        assert (await records.renew(claimed[0], ends_turn=True)).ahead == 1
        assert (await records.renew(claimed[1])).ahead == 0

    with_records(site, test)


def test_neither_a_repeat_nor_a_gateway_that_was_presumed_dead_records_a_line_twice(site):
    async def test(stored_files, records, upload, create):
        await create("", await upload(""))
        stalled = await records.claim()
        assert await records.claim() is None
        await records.start(stalled, "m", 2)
        for _ in range(2):
            await records.record(stalled, 0, [b"first\n"], [], [(3, 4)])
        await records.finish(stalled, "completed")  # Which a line short, it is not.
        await records.release(stalled)

        successor = await records.claim()
        assert (successor.status, successor.completed) == ("in_progress", 1)
        assert (successor.metered, successor.input_tokens, successor.output_tokens) == (1, 3, 4)
        with pytest.raises(batches.LeaseLost):
            await records.record(stalled, 1, [b"late\n"], [])
        await records.record(successor, 1, [b"second\n"], [])
        await records.finish(successor, "completed")
        output = await stored_files.get(successor.output_file_id)
        assert [chunk async for chunk in stored_files.read(output)] == [b"first\n", b"second\n"]

    with_records(site, test)
    assert -1 not in map(site.redis.ttl, site.redis.keys(f"{{{site.namespace}:openai}}*"))


def test_a_batch_can_be_cancelled_while_redis_is_full(deploy, own_redis, gate):
    site = deploy(own_redis())
    with client_of(site.serve("--gateway=1", embed=embedder(max_batch_size=1))) as api:
        batch = start_batch(api, embedding([held_at(gate), "a", "b"]))
        gate.entered()
        site.redis.config_set("maxmemory", 1)
        api.batches.cancel(batch.id)
        assert batch_when(api, batch).status == "cancelled"
