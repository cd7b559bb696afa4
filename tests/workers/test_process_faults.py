"""Models that crash, hang or stall, and workers that are told to stop while work flows."""

import os
import signal
import time

import pytest

import batchline
from support import eventually, says
from support.models import ensemble, model, native, step, triton
from support.probe import CRASH, HANG, PID, RAISE, SEGFAULT, info, probe
from support.streams import counter, values

WHOLE_BATCH = {
    "max_batch_size": 32,
    "dynamic_batching": {"max_queue_delay_microseconds": 600_000_000},
}


def test_a_step_runs_again_after_a_crash_though_its_queue_timeout_has_passed(site, gate):
    policy = {"default_queue_policy": {"allow_timeout_override": True}}
    site.serve(m=probe(dynamic_batching=policy), e=ensemble(step("m", "X", "Y")))
    site.client.infer("e", {"X": [[1]]})  # The instance and the coordinator have met.
    job = site.client.submit("e", {"X": [[4]]}, parameters=gate.parameters, queue_timeout=1)
    process = gate.entered()
    time.sleep(1)
    os.kill(process, signal.SIGKILL)
    gate.open()
    assert job.result()["Y"].item() == 8


@pytest.mark.parametrize("name", ["m", "e"])
def test_one_bad_request_among_31_good_ones_fails_alone(site, name):
    # With one attempt, a neighbour that was charged for the shared death would fail.
    limits = {"max_attempts": 1, "execution_timeout_seconds": 1}
    chain = ensemble(step("m", "X", "Y"), max_batch_size=32)
    server = site.serve(m=probe(**WHOLE_BATCH, batchline=limits), e=chain)
    for bad, words in {RAISE: "blew up", CRASH: "died", SEGFAULT: "died", HANG: "timeout"}.items():
        items = [(None, {"X": [[bad if n == 11 else n]]}) for n in range(32)]
        jobs = site.client.submit_many(name, items)
        with pytest.raises(batchline.ModelError, match=words):
            jobs.pop(11).result()
        assert [job.result()["Y"].item() for job in jobs] == [2 * n for n in range(32) if n != 11]
    assert site.redis.xlen(site.keys(name).dead) == 3
    says(server.output, "ran past its execution_timeout_seconds of 1", 'model.py", line')


def test_a_step_is_not_blamed_for_another_coordinators_killers(site):
    site.serve(
        m=probe(dynamic_batching={}, batchline={"max_attempts": 2}), e=ensemble(step("m", "X", "Y"))
    )
    second = site.coordinator().ready()
    eventually(lambda: "takes steps" in second.output)
    xs = [CRASH if n % 40 == 0 else n for n in range(160)]
    jobs = site.client.submit_many("e", [(None, {"X": [[x]]}) for x in xs])
    eventually(lambda: all(job.status() in ("succeeded", "failed") for job in jobs), patience_s=90)
    assert [x for x, job in zip(xs, jobs, strict=True) if job.status() == "failed"] == [CRASH] * 4


def test_a_model_that_holds_the_gil_for_five_leases_runs_once(site, tmp_path):
    log = tmp_path / "calls"
    source = native(
        f"""
        open({str(log)!r}, "a").write("call ")
        __import__("ctypes").PyDLL(None).usleep(2_500_000)
        return {{"Y": inputs["X"]}}
        """
    )
    site.write(m=(model(), source), e=ensemble(step("m", "X", "Y")))
    for role in [
        site.worker("--lease", 0.5),
        site.worker("--lease", 0.5),
        site.coordinator("--lease", 0.5),
    ]:
        role.ready()
    jobs = [site.client.submit(name, {"X": [[1]]}) for name in "me"]
    assert [job.result()["Y"].item() for job in jobs] == [1, 1]
    assert log.read_text() == "call call "


def test_the_timeout_is_for_one_step_of_a_generator_and_not_for_its_reader(site, gate):
    limits = {"execution_timeout_seconds": 1}
    site.serve(
        turns=counter("generator", batchline=limits), inline=counter("inline", batchline=limits)
    )
    with (
        site.client.stream("turns", {"X": [2000, 600]}) as turns,
        site.client.stream("inline", {"X": [2000, 600]}) as inline,
    ):
        time.sleep(1.5)  # Both have filled their windows, and wait.
        assert values(turns) == values(inline) == list(range(2000, 2600))
    with site.client.stream("turns", {"X": [5, 2]}, parameters=gate.parameters) as responses:
        assert values([next(responses)]) == [5]
        with pytest.raises(batchline.Unavailable):
            next(responses)


def test_an_instance_that_stays_stopped_is_replaced(site, gate):
    site.serve("--lease", 1, m=probe())
    job = site.client.submit("m", {"X": [[4]]}, parameters=gate.parameters)
    os.kill(stopped := gate.entered(), signal.SIGSTOP)
    gate.open()
    assert info(job.result(), PID) != stopped


CALLER = """
def execute(self, requests):
    [request] = requests
    options = json.loads(request.parameters())
    if {waits}:
        open(options["gate"] + ".waiting", "w").close()
        while not os.path.exists(options["gate"]):
            time.sleep(0.005)
    names = dict(model_name={callee!r}, requested_output_names=["Y"])
    return [pb.InferenceRequest(inputs=request.inputs(), **names).exec()]
"""


CALLERS = {
    "around": ensemble(step("outer", "X", "Y")),
    "outer": (model(), triton(CALLER.format(waits=True, callee="middle"))),
    "middle": ensemble(step("inner", "X", "Y")),
    "inner": (model(), triton(CALLER.format(waits=False, callee="leaf"))),
    "leaf": model(),
}


@pytest.mark.parametrize(
    ("role", "name"), [("serve", "outer"), ("serve", "around"), ("coordinator", "around")]
)
def test_sigterm_drains_through_ensembles_and_calls(site, gate, tmp_path, role, name):
    """Once the drain is on, `outer` makes its first call ever, of an ensemble whose step calls."""
    if role == "serve":
        leaving = site.serve(**CALLERS)
    else:
        site.write(**CALLERS)
        leaving = site.coordinator()
        site.worker().ready()
    job = site.client.submit(name, {"X": [[21]]}, parameters=gate.parameters)
    eventually((tmp_path / "gate.waiting").exists)
    leaving.signal_all(signal.SIGTERM)
    eventually(lambda: "draining" in leaving.output)
    gate.open()
    assert leaving.wait() == 0
    assert job.result(timeout=0)["Y"].item() == 42
    assert "not drained" not in leaving.output


def test_a_models_call_and_a_drain_outlast_a_redis_outage(own_redis, deploy, gate, tmp_path):
    redis = own_redis("--appendonly", "yes")
    site = deploy(redis)
    site.write(**CALLERS)
    url = f"{site.url}&outage_timeout=0.1"
    coordinator = site.start("coordinator", "--redis", url, forked=True)
    site.start("worker", site.repository, "--redis", url, forked=True).ready()
    job = site.client.submit("around", {"X": [[21]]}, parameters=gate.parameters)
    eventually((tmp_path / "gate.waiting").exists)
    coordinator.process.terminate()
    eventually(lambda: "draining" in coordinator.output)
    redis.stop()
    gate.open()
    time.sleep(1)  # Far longer than a client would wait.
    redis.start()
    assert job.result()["Y"].item() == 42
    assert coordinator.wait() == 0


def test_a_role_exits_even_if_redis_is_silent(own_redis, deploy):
    redis = own_redis()
    site = deploy(redis)
    site.write(m=model())
    roles = [site.worker("--drain-timeout", 0), site.coordinator("--drain-timeout", 0)]
    for role in roles:
        role.ready()
    redis.process.send_signal(signal.SIGSTOP)
    try:
        for role in roles:
            role.process.terminate()
        assert [role.wait() for role in roles] == [1, 1]
    finally:
        redis.process.send_signal(signal.SIGCONT)
