"""An unload of an ensemble's step, while the roles are processes that come and go."""

import signal

import psutil
import pytest

import batchline
from batchline.broker.fleet.control import Order, give_orders
from batchline.broker.fleet.membership import read_fleet
from batchline.broker.fleet.registry import registered_config
from batchline.broker.queue.backlog import read_backlog
from support import PATIENCE_S, eventually, traffic
from support.models import ensemble, model, step, write_repository
from support.probe import block, probe

EXPLICIT = "--model-control-mode=explicit"
PATIENT = "--drain-timeout=600"
CHAIN = ensemble(step("part", "X", "t"), step("tail", "t", "Y"))


def unload_tail(site):
    give_orders(site.broker, {"tail": Order(load=False)})
    eventually(lambda: "tail" not in read_fleet(site.broker).ready_models(), "the unload")


def linked(coordinator):
    """Waits until it has read the registry."""
    eventually(lambda: "takes steps" in coordinator.output, "a link")


def test_an_idle_coordinator_finishes_what_a_dead_one_held(site, gate):
    site.write(part=probe(), tail=probe(), chain=CHAIN)
    first = site.coordinator(PATIENT, "--lease=1")
    site.worker(EXPLICIT, PATIENT, "--load-model=chain").ready()
    job = block(site.client, gate, "chain")
    linked(site.coordinator(PATIENT, "--lease=1"))
    unload_tail(site)
    first.kill()
    gate.open()
    assert job.result(PATIENCE_S)["Y"].item() == 0


def test_the_queue_is_finished_beside_roles_that_never_had_the_ensemble(site, gate):
    """The step's worker has only that step, and a coordinator starts after the unload."""
    site.write(part=probe(), tail=probe(), chain=CHAIN)
    own = write_repository(site.directory / "own", {"tail": probe()})
    site.coordinator(PATIENT)
    other = site.worker(EXPLICIT, PATIENT, "--load-model=tail", repository=own)
    site.worker(EXPLICIT, PATIENT, "--load-model=chain", "--model=part").ready()
    other.ready()
    block(site.client, gate, "chain")
    jobs = site.client.submit_many("chain", ((str(n), {"X": [[n]]}) for n in range(300)))
    unload_tail(site)
    linked(site.coordinator(PATIENT))
    gate.open()
    assert [job.result(PATIENCE_S)["Y"].item() for job in jobs] == list(range(0, 1200, 4))

    eventually(lambda: not read_fleet(site.broker).instances_of("tail"), "the step to leave")
    with pytest.raises((batchline.Unavailable, batchline.NotFound), match="'tail'"):
        site.client.submit("chain", {"X": [[1]]}).result(PATIENCE_S)


def test_a_request_fails_once_its_stateful_step_has_left(site, gate):
    site.write(part=probe(), tail=model(sequence_batching={}), chain=CHAIN)
    site.coordinator(PATIENT)
    site.worker(EXPLICIT, "--drain-timeout=0.1", "--load-model=chain").ready()
    job = block(site.client, gate, "chain", sequence_id=1, sequence_start=True)
    unload_tail(site)
    eventually(lambda: not read_fleet(site.broker).instances_of("tail"), "the step to leave")
    gate.open()
    with pytest.raises(batchline.NotFound, match="model 'tail' was unloaded"):
        job.result(PATIENCE_S)
    assert not read_backlog(site.broker, "chain").held


def test_a_coordinator_that_only_waits_for_anothers_request_stops_without_redis(
    deploy, own_redis, gate
):
    site = deploy(server := own_redis())
    site.write(part=probe(), tail=probe(), chain=CHAIN)
    site.coordinator(PATIENT)
    site.worker(EXPLICIT, PATIENT, "--load-model=chain").ready()
    block(site.client, gate, "chain")
    linked(idle := site.coordinator(PATIENT))
    unload_tail(site)
    eventually(lambda: sum(bool(m.finishing) for m in read_fleet(site.broker).members) == 2, "both")
    server.stop()
    eventually(lambda: "cannot renew" in idle.output, "the outage to be noticed")
    assert idle.stop() == 0


def test_a_step_stays_if_its_worker_hears_of_the_ensemble_and_the_unload_together(site, gate):
    site.write(part=probe(), tail=probe(), chain=CHAIN)
    own = write_repository(site.directory / "own", {"tail": probe()})
    site.coordinator(PATIENT)
    late = site.worker(EXPLICIT, PATIENT, "--lease=600", "--load-model=tail", repository=own)
    late.ready().process.send_signal(signal.SIGSTOP)
    site.worker(EXPLICIT, PATIENT, "--load-model=chain", "--model=part").ready()
    job = block(site.client, gate, "chain")
    give_orders(site.broker, {"tail": Order(load=False)})
    late.process.send_signal(signal.SIGCONT)
    unload_tail(site)
    gate.open()
    assert job.result(PATIENCE_S)["Y"].item() == 0


def test_an_unloaded_ensemble_and_its_stateful_step_leave_no_thread_and_can_come_back(site):
    models = {name: traffic.MODELS[name] for name in ("double", "sum", "running")}
    site.write(**models)
    coordinator = site.coordinator().ready()
    count_threads = psutil.Process(coordinator.process.pid).num_threads
    site.worker(EXPLICIT, "--load-model=double").ready()

    def load_and_run():
        give_orders(site.broker, {"running": Order(load=True)})
        eventually(lambda: registered_config(site.broker, "running"), "the load")
        with batchline.Client(site.url) as client:
            traffic.sequence(client, 1, "running", 2)

    threads_before = count_threads()
    load_and_run()
    give_orders(site.broker, {"running": Order(load=False), "sum": Order(load=False)})
    eventually(lambda: count_threads() <= threads_before, "the threads to end")
    load_and_run()
