"""Batches on a real worker, run in the test's own process so that their clocks can be quick."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import pytest

import batchline
from batchline.broker.fleet.loader import ModelLoader
from batchline.broker.keys import job_key
from batchline.broker.openai.batches import BatchRecords
from batchline.broker.openai.files import FileRecords
from batchline.client.internals import redis_of
from batchline.gateway.inference import Inference
from batchline.gateway.openai import batch_pipeline, batch_run, batch_share
from batchline.gateway.openai.batch_jobs import BatchJobs
from batchline.gateway.openai.batch_pipeline import WeightedSemaphore
from batchline.gateway.openai.endpoints import OpenAiModels
from batchline.gateway.registry_cache import RegistryCache
from batchline.gateway.shared_memory import Regions
from support import PATIENCE_S
from support.models import native
from support.openai_api import embedder, jsonl
from support.proxy import Proxy

#: The text "retry N" asks to be tried again after N seconds.
RETRIES = native("""
    [text] = inputs["TEXT"].reshape(-1)
    if text.startswith(b"retry "):
        raise batchline.Retry(float(text[6:]))
    return {"EMBEDDING": np.ones((1, 3), np.float32)}
    """)
MODELS = {
    "single": (embedder(max_batch_size=4)[0], RETRIES),
    "leaving": (embedder(max_batch_size=4)[0], RETRIES),
    "wide": embedder(max_batch_size=32, dynamic_batching={}),
}
FLAGS = ["--model-control-mode=explicit", *(f"--load-model={name}" for name in MODELS)]


class Runs:
    """The part of a gateway that runs batches."""

    def __init__(self, served, client):
        broker = redis_of(client)
        self.files, self.batches = FileRecords(broker), BatchRecords(broker)
        self.client, self.registry = client, RegistryCache(served.broker, broker)
        inference = Inference(client, self.registry, Regions())
        models = OpenAiModels(self.registry)
        self._services = batch_run.BatchServices(
            self.batches, self.files, client, inference, self.registry, models, 2**20
        )
        self.tasks = {}

    async def start(self, model, inputs):
        content = jsonl({"model": model, "input": each} for each in inputs)
        async with self.files.upload("", len(content)) as upload:
            await upload.write(content)
        file = await self.files.publish(upload, "f", "batch", 3600)
        about = {"endpoint": "/v1/embeddings", "completion_window": "1h", "metadata": "null"}
        await self.batches.create("", file.id, **about, window_s=3600, output_ttl_s=3600)
        return await self.claim()

    async def claim(self):
        batch = await self.batches.claim()
        self.tasks[batch.id] = asyncio.create_task(batch_run.BatchRun(self._services, batch).run())
        return batch

    async def ended(self, batch):
        await asyncio.shield(self.tasks[batch.id])
        return await self.batches.get(batch.id)

    async def progress_when(self, model, batch, condition):
        while True:
            with contextlib.suppress(batchline.NotFound):
                if condition(progress := await self.client.job_set(model, batch.id).progress()):
                    return progress
            await asyncio.sleep(0.01)

    async def lines(self, file_id):
        chunks = [chunk async for chunk in self.files.read(await self.files.get(file_id))]
        return list(map(json.loads, b"".join(chunks).splitlines()))


@pytest.fixture
def with_runs(served, monkeypatch):
    monkeypatch.setattr(batch_run, "_RENEWAL_S", 0.02)

    async def run(test, url):
        async with batchline.AsyncClient(url) as client:
            runs = Runs(served, client)
            try:
                await asyncio.wait_for(test(runs), PATIENCE_S)
            finally:
                for batch_id in runs.tasks:
                    await runs.batches.cancel(batch_id)
                await asyncio.gather(*runs.tasks.values())

    return lambda test, url=served.url: asyncio.run(run(test, url))


def test_a_postponed_line_does_not_keep_its_batchs_turn(with_runs, monkeypatch):
    monkeypatch.setattr(batch_share, "TURN_S", 0.1)

    async def test(runs):
        stuck = await runs.start("single", ["retry 600"])
        await runs.progress_when("single", stuck, lambda progress: progress.total)
        assert (await runs.ended(await runs.start("single", ["a"]))).completed == 1

    with_runs(test)


def test_a_postponed_line_does_not_hold_up_a_call_that_fits_in_part(with_runs, monkeypatch):
    monkeypatch.setattr(batch_pipeline, "_PATIENCE_S", 0.1)

    async def test(runs):
        batch = await runs.start("single", ["retry 600", ["a"] * 4])
        await runs.progress_when("single", batch, lambda progress: progress.total == 2)

    with_runs(test)


def test_a_line_that_has_had_its_max_attempts_is_not_submitted_again(with_runs):
    async def test(runs):
        batch = await runs.ended(await runs.start("single", ["retry 0"]))
        [line] = await runs.lines(batch.error_file_id)
        assert "max_attempts is 3" in line["response"]["body"]["error"]["message"]
        assert (await runs.client.job_set("single", batch.id).progress()).total == 1

    with_runs(test)


def test_a_line_whose_job_redis_loses_just_as_it_ends_runs_again(served, with_runs, monkeypatch):
    outcome = BatchJobs._outcome

    def lose_and_read(jobs, job_id, call):
        monkeypatch.setattr(BatchJobs, "_outcome", outcome)
        served.redis.delete(served.keys("single").job(job_key(job_id)))
        return outcome(jobs, job_id, call)

    async def test(runs):
        batch = await runs.ended(await runs.start("single", ["a"]))
        assert (batch.completed, batch.failed) == (1, 0)

    monkeypatch.setattr(BatchJobs, "_outcome", lose_and_read)
    with_runs(test)


@pytest.mark.parametrize(("text", "counts"), [("a", (1, 0)), ("retry 0", (0, 1))])
def test_an_outage_while_a_line_is_read_is_not_its_outcome(served, with_runs, text, counts):
    async def test(runs):
        redis_of(runs.client).expect_outages(0)  # One lost reply is an outage.
        proxy.drop_reply_to("HMGET", "entry\r\n$1\r\n0\r\n")  # A job's first response.
        batch = await runs.start("single", [text])
        [fault] = await asyncio.gather(runs.tasks[batch.id], return_exceptions=True)
        assert (await runs.client.job_set("single", batch.id).progress()).total == 1
        assert fault.subgroup(batchline.Unavailable)
        await runs.batches.release(batch)
        batch = await runs.ended(await runs.claim())
        assert (batch.completed, batch.failed) == counts
        assert (await runs.client.job_set("single", batch.id).progress()).total == 1

    place = urlsplit(served.url)
    with Proxy(place.port) as proxy:
        with_runs(test, f"{proxy.url}?{place.query}")


def test_a_stopped_batch_keeps_the_error_of_a_line_that_has_had_its_max_attempts(with_runs):
    async def test(runs):
        batch = await runs.start("single", ["retry 600", "retry 0"])
        await runs.progress_when("single", batch, lambda progress: progress.failed)
        await runs.batches.cancel(batch.id)
        waiting, spent = await runs.lines((await runs.ended(batch)).error_file_id)
        assert (waiting["error"]["code"], spent["error"]) == ("batch_cancelled", None)
        assert spent["response"]["status_code"] == 503

    with_runs(test)


def test_lines_of_many_texts_keep_to_the_share(with_runs, gate):
    async def test(runs):
        batch = await runs.start("wide", [[f"gate {gate.parameters['gate']}"] * 20] * 5)
        await runs.progress_when("wide", batch, lambda progress: progress.total >= 3)
        await runs.batches.cancel(batch.id)
        await runs.ended(batch)
        assert (await runs.client.job_set("wide", batch.id).progress()).total == 3

    with_runs(test)


@pytest.mark.parametrize(
    ("limit", "amounts", "taken"),
    [(64, [32, 32, 1], 2), (2, [8, 1], 1), (2, [1, 8], 1), (0, [1], 0)],
)
def test_an_allowance_gives_what_fits_or_one_amount_alone(limit, amounts, taken):
    async def count():
        allowance = WeightedSemaphore(limit)
        takers = [asyncio.create_task(allowance.take(amount)) for amount in amounts]
        await asyncio.sleep(0)
        return sum(taker.done() for taker in takers)

    assert asyncio.run(count()) == taken


def test_a_stopped_batch_keeps_the_answers_of_a_model_that_has_been_unloaded(with_runs):
    async def test(runs):
        batch = await runs.start("leaving", ["retry 600", "a", "b"])
        await runs.progress_when("leaving", batch, lambda progress: progress.succeeded == 2)
        await ModelLoader(runs.registry).unload("leaving", dependents=False)
        while "leaving" in (await runs.registry.current()).models:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await runs.batches.cancel(batch.id)
        batch = await runs.ended(batch)
        assert (batch.status, batch.completed, batch.failed) == ("cancelled", 2, 1)

    with_runs(test)
