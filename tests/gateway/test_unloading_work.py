"""What becomes of the requests that are queued or under way at an unload or a reload."""

import asyncio
import contextlib
import time

import pytest

import batchline
from batchline.broker.fleet.membership import read_fleet
from batchline.broker.queue.backlog import read_backlog
from support import PATIENCE_S, eventually
from support.gateway import Http, is_ready, order
from support.models import ensemble, model, native, step
from support.probe import INFO, VERSION, block, info, probe

EXPLICIT = ["--model-control-mode", "explicit"]


@pytest.mark.parametrize("unloaded", ["outer", "tail"])
def test_an_ensembles_request_that_has_begun_still_gets_its_unloaded_steps(site, gate, unloaded):
    inner = ensemble(step("tail", "X", "Y"))
    outer = ensemble(step("part", "X", "t"), step("inner", "t", "Y"))
    tail = model(), native('return {"Y": inputs["X"] + 1}')
    flags = "--gateway=1", *EXPLICIT, "--load-model=outer", "--drain-timeout=600"
    http = Http(site.serve(*flags, part=probe(), tail=tail, inner=inner, outer=outer))

    def runs_tail():
        return bool(read_fleet(site.broker).instances_of("tail"))

    job = site.client.submit("outer", {"X": [[4]]}, parameters=gate.parameters)
    gate.entered()
    assert order(http, "unload", unloaded, unload_dependents=True).status == 200
    assert not is_ready(http, "tail")
    time.sleep(0.5)  # An instance that had nothing to wait for would have left.
    gate.open()
    assert job.result(PATIENCE_S)["Y"].tolist() == [[9]]
    eventually(lambda: not runs_tail(), "the step's instance to leave")


@pytest.mark.parametrize(
    ("unloaded", "dependents"), [("chain", False), ("chain", True), ("tail", False)]
)
def test_an_ensembles_queue_is_finished_after_an_unload(site, gate, unloaded, dependents):
    chain = ensemble(step("part", "X", "t"), step("tail", "t", "Y"))
    flags = "--gateway=1", *EXPLICIT, "--load-model=chain", "--drain-timeout=600"
    http = Http(site.serve(*flags, part=probe(), tail=probe(), chain=chain))
    block(site.client, gate, "chain")
    jobs = site.client.submit_many("chain", ((str(n), {"X": [[n]]}) for n in range(300)))
    order(http, "unload", unloaded, unload_dependents=dependents)
    assert read_backlog(site.broker, "chain").waiting > 100
    gate.open()
    assert [job.result(PATIENCE_S)["Y"].item() for job in jobs] == list(range(0, 1200, 4))
    if unloaded == "tail":

        def is_refused():
            with contextlib.suppress(batchline.NotFound):  # It began just as the step left.
                try:
                    site.client.infer("chain", {"X": [[1]]})
                except batchline.Unavailable as error:
                    return "its step's model 'tail' is not loaded" in str(error)

        eventually(is_refused, "the ensemble to refuse requests")


def test_an_unloaded_ensembles_jobs_that_its_steps_have_no_time_for_wait_for_the_next_load(
    site, gate
):
    chain = ensemble(step("part", "X", "t"), step("tail", "t", "Y"))
    flags = "--gateway=1", *EXPLICIT, "--load-model=chain", "--drain-timeout=0.5"
    http = Http(site.serve(*flags, part=probe(), tail=probe(), chain=chain))
    block(site.client, gate, "chain")
    jobs = site.client.submit_many("chain", ((str(n), {"X": [[n]]}) for n in range(100)))
    order(http, "unload", "chain", unload_dependents=True)
    eventually(lambda: not read_fleet(site.broker).instances(), "the steps to leave")
    eventually(lambda: not read_backlog(site.broker, "chain").held, "the jobs to be given back")
    gate.open()
    order(http, "load", "chain")
    assert [job.result(PATIENCE_S)["Y"].item() for job in jobs] == list(range(0, 400, 4))


def test_a_step_that_waits_for_its_ensemble_leaves_once_it_is_loaded_anew(site, gate):
    chain = ensemble(step("part", "X", "t"), step("tail", "t", "Y"))
    flags = "--gateway=1", *EXPLICIT, "--load-model=chain", "--drain-timeout=600"
    http = Http(site.serve(*flags, part=probe(), tail=probe(), chain=chain))
    [old] = read_fleet(site.broker).instances_of("tail")
    job = block(site.client, gate, "chain")
    order(http, "unload", "tail")
    order(http, "load", "tail")
    eventually(lambda: old not in read_fleet(site.broker).instances(), "the old instance to leave")
    gate.open()
    job.result(PATIENCE_S)


def test_an_unloaded_step_does_not_wait_for_jobs_that_nobody_runs(site):
    flags = "--gateway=1", *EXPLICIT, "--load-model=whole", "--drain-timeout=600"
    http = Http(site.serve(*flags, part=probe(), whole=ensemble(step("part", "X", "Y"))))
    order(http, "unload", "whole")
    site.client.submit("whole", {"X": [[1]]})
    order(http, "unload", "part")
    eventually(lambda: not read_fleet(site.broker).instances(), "the step to leave")


def test_an_unloaded_ensemble_does_not_run_a_request_again_for_a_dropped_version(site, gate, calls):
    chain = ensemble(step("part", "X", "t"), step("tail", "t", "Y") | {"model_version": 1})
    flags = "--gateway=1", *EXPLICIT, "--load-model=chain", "--drain-timeout=600"
    http = Http(site.serve(*flags, part=probe(), tail=probe(), chain=chain))
    site.client.submit("chain", {"X": [[1]]}, parameters=gate.parameters | calls.parameters)
    gate.entered()
    order(http, "unload", "chain")
    site.write(tail=probe(versions=(2,)))
    order(http, "load", "tail")
    eventually(lambda: len(read_fleet(site.broker).instances_of("tail")) == 1, "version 1 to leave")
    gate.open()
    eventually(lambda: not read_backlog(site.broker, "chain").held, "the job to be given back")
    time.sleep(1.5)  # Coordinators look for dropped versions once a second.
    assert len(calls.ids()) == 1


def test_a_request_that_needs_a_dropped_version_runs_again_with_the_new_ensemble(site, gate):
    def chain(version):
        tail = step("tail", "t", {"Y": "Y", "INFO": "INFO"}) | {"model_version": version}
        return ensemble(step("part", "X", "t"), tail, outputs=["Y", INFO])

    flags = "--gateway=1", *EXPLICIT, "--load-model=chain"
    http = Http(site.serve(*flags, part=probe(), tail=probe(), chain=chain(1)))
    job = block(site.client, gate, "chain")
    site.write(tail=probe(versions=(2,)), chain=chain(2))
    assert order(http, "load", "chain").status == 200
    eventually(lambda: len(read_fleet(site.broker).instances_of("tail")) == 1, "version 1 to leave")
    gate.open()
    assert info(job.result(PATIENCE_S), VERSION) == 2


def test_a_sequence_that_is_being_answered_outlasts_its_models_unload(site):
    slow = native('time.sleep(0.5); return {"Y": inputs["X"]}')
    config = model(sequence_batching={"max_sequence_idle_microseconds": 600_000_000})
    flags = "--gateway=1", *EXPLICIT, "--load-model=m", "--drain-timeout=600"
    http = Http(site.serve(*flags, m=(config, slow)))

    async def ask():
        async with batchline.AsyncClient(site.url) as client:
            calls = [
                asyncio.ensure_future(
                    client.infer("m", {"X": [[n]]}, sequence_id=1, sequence_start=n == 0)
                )
                for n in range(20)
            ]
            await calls[0]
            await asyncio.to_thread(order, http, "unload", "m")
            return [response["Y"].item() for response in await asyncio.gather(*calls)]

    assert asyncio.run(ask()) == list(range(20))


def test_an_unloaded_step_that_waits_for_its_ensemble_in_vain_is_not_killed(site, gate):
    chain = ensemble(step("head", "X", "t"), step("part", "t", "Y"))
    flags = *EXPLICIT, "--gateway=1", "--load-model=chain", "--drain-timeout=15"
    server = site.serve(*flags, head=model(), part=probe(), chain=chain)
    job = site.client.submit("chain", {"X": [[4]]}, parameters=gate.parameters)
    gate.entered()
    order(Http(server), "unload", "head")
    eventually(lambda: not read_fleet(site.broker).instances_of("head"), "the step to leave")
    gate.open()
    job.result(PATIENCE_S)
    assert "has not drained" not in server.output
