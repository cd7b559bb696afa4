"""An upgrade under way: the old code and the new on one Redis, and in one data folder.

The shared fleet has a worker, a gateway and a client of each age. A model's name ends in the age
of the one worker that runs it, so a test picks its mix by whom it asks and for what.
"""

import itertools
import json
import os

import numpy as np
import pytest

import batchline
from support import PATIENCE_S, eventually, says
from support.gateway import Http, body_of
from support.models import calling, ensemble, i32, model, step, write_repository
from support.probe import CRASH, INFO, PID, RAISE, SOURCE, info
from support.processes import Gate
from support.together import Together, outcomes, values

from .fleet import AGES, NEW, OLD, OTHER, MixedFleet, chain, models

#: More than a stream's window, so that it ends only if the reader's acknowledgements arrive.
LONG_STREAM = 300
#: Large enough to bypass the admit script, and to stay in an arena between steps.
LARGE = np.arange(2**18, dtype=np.int32)[np.newaxis]

each_way = pytest.mark.parametrize(("one", "other"), OTHER.items())


def fresh_url(redis_server):
    return f"{redis_server.url}?namespace=upgrade-{os.urandom(4).hex()}"


def pids(role):
    return {process.pid for process in role.family()}


def place(sequence_id, position, length):
    starts, ends = position == 0, position == length - 1
    return {"sequence_id": sequence_id, "sequence_start": starts, "sequence_end": ends}


def start_worker(fleet, age):
    """Its models call the other age's `double`, of which it has the configuration alone."""
    double, count, digits = (f"{name}_{age}" for name in ("double", "count", "digits"))
    foreign = f"double_{OTHER[age]}"
    repository = models(f"_{age}") | {
        foreign: models(f"_{OTHER[age]}")[foreign],
        f"calling_{age}": (model(), calling(foreign)),
        f"across_{age}": chain(double, foreign),
        f"counted_{age}": ensemble(step(count, "X", "M"), step(foreign, "M", "Y")),
        f"spelled_{age}": ensemble(
            step(foreign, "X", "M"), step(digits, "M", "Y"), max_batch_size=1
        ),
    }
    flags = [f"--model={name}" for name in (double, count, digits, f"calling_{age}")]
    root = write_repository(fleet.directory / age, repository)
    return fleet.start(age, "worker", root, "--redis", fleet.url, *flags)


@pytest.fixture(scope="module")
def fleet(release, redis_server, tmp_path_factory):
    with MixedFleet(release, tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.url = fresh_url(redis_server)
        fleet.workers = {age: start_worker(fleet, age) for age in AGES}
        fleet.gateways = {age: fleet.start(age, "gateway", "--redis", fleet.url) for age in AGES}
        fleet.callers = {age: fleet.caller(age, fleet.url) for age in AGES}
        for role in (*fleet.workers.values(), *fleet.gateways.values()):
            role.ready(2 * PATIENCE_S)  # Thirteen processes start at once.
        fleet.http = {age: Http(role) for age, role in fleet.gateways.items()}
        yield fleet


@pytest.fixture(scope="class", params=AGES)
def coordinator(request, fleet):
    """One at a time, since any coordinator takes any ensemble."""
    role = fleet.start(request.param, "coordinator", "--redis", fleet.url).ready()
    role.age = request.param
    yield role
    assert role.stop() == 0


@pytest.fixture
def own_fleet(release, tmp_path):
    with MixedFleet(release, tmp_path) as fleet:
        yield fleet


@each_way
class TestOneAgeAsksTheOthersWorker:
    def test_direct_requests(self, fleet, one, other):
        caller, name = fleet.callers[one], f"double_{other}"
        for x in (i32([[1, 2], [3, 4]]), LARGE):
            response = caller.infer(name, {"X": x}, timeout=100, priority=1)
            assert np.array_equal(response["Y"], x * 2)
            assert info(response, PID) in pids(fleet.workers[other])
        with pytest.raises(batchline.ModelError, match="the probe blew up"):
            caller.infer(name, {"X": [[RAISE]]})
        with pytest.raises(batchline.InvalidRequest, match="max_batch_size"):
            caller.infer(name, {"X": [[1]] * 9})

    def test_streams(self, fleet, one, other):
        caller, name = fleet.callers[one], f"count_{other}"
        assert caller.stream(name, {"X": [[LONG_STREAM]]}) == list(range(LONG_STREAM))
        job = caller.submit(name, {"X": [[5]]})
        assert [fleet.callers[age].stored_stream(job, 2) for age in AGES] == [[2, 3, 4]] * 2

    def test_a_sequence_that_both_clients_add_to(self, fleet, one, other):
        callers = itertools.cycle([fleet.callers[one], fleet.callers[other]])
        jobs = [
            next(callers).submit(f"digits_{other}", {"X": [[n + 1]]}, **place("s", n, 4))
            for n in range(4)
        ]
        assert [fleet.callers[one].result(job)["Y"].item() for job in jobs] == [1, 12, 123, 1234]

    def test_jobs_are_cancelled_while_they_wait_and_while_they_run(self, fleet, gate, one, other):
        owner, canceller, name = fleet.callers[other], fleet.callers[one], f"double_{other}"
        running = owner.submit(name, {"X": [[1]]}, parameters=gate.parameters | {"watch": True})
        gate.entered()
        waiting = owner.submit(name, {"X": [[2]]})
        assert [canceller.status(job) for job in (running, waiting)] == ["running", "queued"]
        assert [canceller.cancel(job) for job in (waiting, running)] == [True, True]
        gate.saw_cancellation()
        for job in (waiting, running):
            with pytest.raises(batchline.Cancelled):
                owner.result(job)
            assert owner.status(job) == "cancelled"

    def test_the_gateway(self, fleet, one, other):
        http = fleet.http[one]
        assert http.get(f"/v2/models/double_{other}/ready").status == 200
        assert http.get(f"/v2/models/double_{other}/config").json["max_batch_size"] == 8
        assert http.infer(f"double_{other}", body_of([1, 2])).output() == [2, 4]
        events = http.post(f"/v2/models/count_{other}/generate_stream", {"X": 3}).events
        assert [event["data"]["Y"] for event in events] == [0, 1, 2]

    def test_a_models_own_calls_and_its_statistics(self, fleet, one, other):
        caller, name = fleet.callers[other], f"calling_{one}"
        assert caller.infer(name, {"X": [[1], [2], [3]]})["Y"].tolist() == [[2], [4], [6]]
        with pytest.raises(batchline.ModelError, match="the probe blew up"):
            caller.infer(name, {"X": [[RAISE]]})

        def counts(age):
            [found] = fleet.http[age].get(f"/v2/models/{name}/stats").json["model_stats"]
            outcomes = (found["inference_stats"][kind]["count"] for kind in ("success", "fail"))
            return found["inference_count"], *outcomes

        eventually(lambda: counts(OLD) == counts(NEW) == (3, 1, 1), "the counts")
        flags = "--redis", fleet.url, "--json", "--interval=0.1"
        status = json.loads(fleet.command(other, "status", *flags))
        [row] = (row for row in status["models"] if row["name"] == name)
        assert (status["workers"], row["ready"]) == (2, True)
        assert (row["successes"], row["failures"]) == (1, 1)

    def test_a_load_and_an_unload(self, fleet, tmp_path, one, other):
        http, name = fleet.http[one], f"spare_{other}"
        flags = "--redis", fleet.url, "--model-control-mode=explicit"
        repository = write_repository(tmp_path, {name: model()})
        worker = fleet.start(other, "worker", repository, *flags).ready()
        assert http.post(f"/v2/repository/models/{name}/load").status == 200
        assert http.infer(name, body_of([1])).output() == [2]
        assert http.post(f"/v2/repository/models/{name}/unload").status == 200
        eventually(lambda: http.infer(name, body_of([1])).status == 404, "the model to go")
        assert worker.stop() == 0


@each_way
class TestOneAgeSubmitsAndTheOtherCollects:
    @pytest.mark.parametrize(
        "inputs",
        [
            {"X": [[3]]},
            {"X": LARGE},
            {"X": [[3]], "TEXT": [["hi"]]},
            {"X": [[3]], "TEXT": ["hi"]},
        ],
        ids=["list", "large", "text", "flat text"],
    )
    def test_a_repeat_is_the_same_job(self, fleet, calls, inputs, one, other):
        name = f"double_{one}"
        options = {"request_id": os.urandom(4).hex(), "parameters": calls.parameters}
        job = fleet.callers[one].submit(name, inputs, **options)
        assert fleet.callers[other].submit(name, inputs, **options) == job
        assert np.array_equal(fleet.callers[other].result(job)["Y"], i32(inputs["X"]) * 2)
        assert calls.ids() == [options["request_id"]]
        with pytest.raises(batchline.InvalidRequest, match=options["request_id"]):
            fleet.callers[other].submit(name, {"X": [[4]]}, **options)

    def test_a_failed_job(self, fleet, one, other):
        job = fleet.callers[one].submit(f"double_{one}", {"X": [[RAISE]]})
        with pytest.raises(batchline.ModelError, match="the probe blew up"):
            fleet.callers[other].result(job)
        report = fleet.http[other].get("/v2/models/{}/jobs/{}".format(*job))
        assert report.json["status"] == "failed"
        says(report.error, "the probe blew up")

    def test_a_job_over_http(self, fleet, one, other):
        jobs, body = f"/v2/models/double_{one}/jobs", body_of([7], id="by-http")
        assert [fleet.http[age].post(jobs, body).status for age in (one, other)] == [202, 202]
        assert fleet.http[other].get(f"{jobs}/by-http?wait=30").output() == [14]
        assert fleet.callers[other].result((f"double_{one}", "by-http"))["Y"].item() == 14

    def test_a_consumer_group(self, fleet, one, other):
        name, request_id = fleet.callers[one].submit(f"double_{one}", {"X": [[6]]}, reply_to="out")
        assert fleet.callers[other].consume_one(name, "out") == (request_id, [[12]])


class TestEachCoordinator:
    @each_way
    def test_tensors_pass_from_one_worker_to_the_other(self, fleet, coordinator, one, other):
        for caller, x in itertools.product(fleet.callers.values(), (i32([[1, 2]]), LARGE)):
            response = caller.infer(f"across_{one}", {"X": x})
            assert np.array_equal(response["Y"], x * 4)
            assert info(response, PID) in pids(fleet.workers[other])
        with pytest.raises(batchline.ModelError, match="the probe blew up"):
            fleet.callers[other].infer(f"across_{one}", {"X": [[RAISE]]})
        assert fleet.http[other].infer(f"across_{one}", body_of([5])).output() == [20]

    @pytest.mark.parametrize("worker", AGES)
    def test_a_step_that_streams(self, fleet, coordinator, worker):
        caller, name = fleet.callers[OTHER[coordinator.age]], f"counted_{worker}"
        assert caller.stream(name, {"X": [[LONG_STREAM]]}) == list(range(0, 2 * LONG_STREAM, 2))

    @pytest.mark.parametrize("worker", AGES)
    def test_a_stateful_step(self, fleet, coordinator, worker):
        caller, name = fleet.callers[OTHER[coordinator.age]], f"spelled_{worker}"
        responses = [caller.infer(name, {"X": [[n + 1]]}, **place(7, n, 3)) for n in range(3)]
        assert [response["Y"].item() for response in responses] == [2, 24, 246]

    @pytest.mark.parametrize("worker", AGES)
    def test_a_cancellation_reaches_the_step(self, fleet, coordinator, gate, worker):
        caller, parameters = (
            fleet.callers[OTHER[coordinator.age]],
            gate.parameters | {"watch": True},
        )
        job = caller.submit(f"twice_{worker}", {"X": [[1]]}, parameters=parameters)
        gate.entered()
        assert caller.cancel(job)
        gate.saw_cancellation()
        with pytest.raises(batchline.Cancelled):
            caller.result(job)

    def test_entries_are_shared_and_inputs_lent_only_if_it_is_new(self, fleet, coordinator):
        """Its steps go to workers of both ages, so a cohort is divided for the old one."""
        with Together(fleet.url) as together:
            if coordinator.age == NEW:
                together.begin_sharing(f"across_{NEW}")
            for _ in range(3):
                found = together.ask(f"across_{NEW}", [[[1]], [[RAISE]], [[3]]])
                assert values(found) == [4, batchline.ModelError, 12]
                assert together.sizes() == ([3] if coordinator.age == NEW else [1, 1, 1])
            for _ in range(3):
                [response] = together.ask(f"across_{OLD}", [LARGE])
                assert np.array_equal(response["Y"], LARGE * 4)
            if coordinator.age == NEW:
                together.begin_lending(f"across_{OLD}", LARGE)
                assert np.array_equal(together.ask(f"across_{OLD}", [LARGE])[0]["Y"], LARGE * 4)
            assert together.references() == [coordinator.age == NEW]

    def test_the_old_processes_run_the_old_code_and_only_they(self, fleet, coordinator, release):
        processes = {age: pids(fleet.workers[age]) | pids(fleet.gateways[age]) for age in AGES}
        processes[coordinator.age] |= pids(coordinator)
        processes[OLD].add(fleet.callers[OLD].process.pid)
        for pid in processes[OLD]:
            files = release.files_imported_by(pid)
            assert release.package / "__init__.py" in files
            assert all(file.is_relative_to(release.package) for file in files)
        assert not any(map(release.files_imported_by, processes[NEW]))


@each_way
def test_one_age_takes_over_from_killed_processes_of_the_other(
    own_fleet, redis_server, tmp_path, one, other
):
    url, repository = fresh_url(redis_server), write_repository(tmp_path / "models", models())
    gates = [Gate(tmp_path / f"gate{n}") for n in range(4)]
    worker = own_fleet.start(other, "worker", repository, "--redis", url, "--lease=2")
    coordinator = own_fleet.start(other, "coordinator", "--redis", url, "--lease=2")
    caller = own_fleet.caller(NEW, url)
    worker.ready()
    coordinator.ready()

    caller.infer("digits", {"X": [[1]]}, **place(1, 0, 3))
    direct = caller.submit("double", {"X": [[1]]}, parameters=gates[0].parameters)
    stream = caller.submit("count", {"X": [[3]]}, parameters=gates[1].parameters)
    stateful = caller.submit(
        "digits", {"X": [[2]]}, parameters=gates[2].parameters, **place(1, 1, 3)
    )
    for gate in gates[:3]:
        gate.entered()
    assert caller.stored_stream(stream, most=1) == [0]
    stepped = caller.submit("twice", {"X": [[2]]})
    eventually(lambda: caller.status(stepped) == "running")
    worker.kill()
    for gate in gates[:3]:
        gate.open()
    heir = own_fleet.start(one, "worker", repository, "--redis", url).ready()
    assert [caller.result(job)["Y"].item() for job in (direct, stepped)] == [2, 8]
    assert info(caller.result(direct), PID) in pids(heir)
    with pytest.raises(batchline.Unavailable):  # A second run would have spliced it.
        caller.stored_stream(stream)
    with pytest.raises(batchline.Unavailable):  # Its state has died.
        caller.result(stateful)

    orphan = caller.submit("twice", {"X": [[3]]}, parameters=gates[3].parameters)
    gates[3].entered()
    coordinator.kill()
    gates[3].open()
    own_fleet.start(one, "coordinator", "--redis", url)
    assert caller.result(orphan)["Y"].item() == 12


def test_old_processes_join_while_a_client_shares_entries_and_lends(
    own_fleet, redis_server, tmp_path, calls
):
    """The new ones leave, so that the old ones get what the client had meant for those."""
    url, names = fresh_url(redis_server), ["double", "twice"]
    redis, namespace = redis_server.connection, url.rpartition("=")[2]
    small = model(outputs=["Y", INFO], dynamic_batching={}), SOURCE
    repository = write_repository(tmp_path, {"double": small, "twice": chain("double", "double")})

    def start(age):
        roles = ("worker", repository), ("coordinator",)
        return [own_fleet.start(age, *role, "--redis", url) for role in roles]

    def check(together, name, xs, sizes):
        ids = [os.urandom(4).hex() for _ in xs]
        options = {n: {"request_id": i, "parameters": calls.parameters} for n, i in enumerate(ids)}
        runs = 1 + names.index(name)
        for x, response in zip(xs, outcomes(together.send(name, xs, options)), strict=True):
            assert np.array_equal(response["Y"], i32(x) * 2**runs)
        assert [calls.ids().count(each) for each in ids] == [runs] * len(xs)
        eventually(lambda: together.sizes() == sizes, f"entries of the sizes {sizes}")

    three = [[[1]], [[2]], [[3]]]
    new = [role.ready() for role in start(NEW)]
    with Together(url) as sharer, Together(url) as lender, Together(url) as cohort_lender:
        for name in names:
            sharer.begin_sharing(name)
            lender.begin_lending(name, LARGE)
            cohort_lender.begin_sharing(name)
        for role in start(OLD):
            role.ready()
        for key in redis.keys(f"*{namespace}*:abilities"):
            eventually(lambda key=key: not json.loads(redis.get(key))["cohorts"], "the news")
        with Together(url) as newcomer:
            for name, _ in itertools.product(names, range(3)):
                check(newcomer, name, three, [1, 1, 1])
                check(newcomer, name, [LARGE], [1])
                assert newcomer.references() == [False]
        assert [role.stop() for role in reversed(new)] == [0, 0]
        for name in names:
            check(sharer, name, three, [3, 1, 1, 1])
            check(sharer, name, three, [1, 1, 1])
            check(lender, name, [LARGE], [1, 1])
            assert lender.references() == [True, False]
            check(cohort_lender, name, [i32(x).repeat(2**11, 1) for x in three], [3, 1, 1, 1])
            assert cohort_lender.references() == [True, False, False, False]
    eventually(lambda: not redis.keys(f"*{namespace}*:load"), "no load")


def test_a_data_folder_that_the_release_wrote_opens_whole(own_fleet, release, tmp_path):
    repository = write_repository(tmp_path / "models", models())
    serve = ["serve", repository, "--data-dir", tmp_path / "data", "--gateway=0"]
    gates = [Gate(tmp_path / f"gate{n}") for n in range(2)]
    server = own_fleet.start(OLD, *serve)
    old = own_fleet.caller(OLD, server.ready().url)
    assert release.files_imported_by(server.process.pid)

    finished = [old.submit("double", {"X": x}) for x in ([[1]], LARGE)]
    stored = old.submit("count", {"X": [[4]]})
    _, unread = old.submit("double", {"X": [[2]]}, reply_to="out")
    failed = old.submit("double", {"X": [[RAISE]]})
    eventually(lambda: old.status(failed) == "failed")
    killer = old.submit("double", {"X": [[CRASH]]}, request_id="killer")
    eventually(lambda: (old.status(killer), old.status(stored)) == ("failed", "succeeded"))
    running = old.submit("double", {"X": [[3]]}, parameters=gates[0].parameters)
    gates[0].entered()
    queued = [
        old.submit("double", {"X": [[4]], "TEXT": ["hi"]}, request_id="queued", timeout=600),
        old.submit("twice", {"X": [[5]]}),
        old.submit("added_later", {"X": i32([[6]])}),
    ]
    cancelled = old.submit("double", {"X": [[7]]})
    assert old.cancel(cancelled)
    sequence = [
        old.submit("digits", {"X": [[n + 1]]}, parameters=gates[1].parameters, **place(1, n, 3))
        for n in range(3)
    ]
    gates[1].entered()
    server.kill()

    for gate in gates:
        gate.open()
    write_repository(repository, {"added_later": model()})
    url = own_fleet.start(NEW, *serve).ready().url
    new = own_fleet.caller(NEW, url)
    assert new.result(finished[0])["Y"].item() == 2
    assert np.array_equal(new.result(finished[1])["Y"], LARGE * 2)
    assert new.stored_stream(stored) == [0, 1, 2, 3]
    assert new.consume_one("double", "out") == (unread, [[4]])
    for job, cause in ((failed, "the probe blew up"), (killer, "process died")):
        with pytest.raises(batchline.ModelError, match=cause):
            new.result(job)
    assert new.status(cancelled) == "cancelled"
    assert [new.result(job)["Y"].item() for job in (running, *queued)] == [6, 8, 20, 12]
    assert [new.result(job)["Y"].item() for job in sequence] == [1, 12, 123]
    assert new.submit("double", {"X": [[4]], "TEXT": ["hi"]}, request_id="queued") == queued[0]
    letter = own_fleet.command(NEW, "dead-letters", "show", "double", "killer", "--redis", url)
    assert json.loads(letter)["inputs"]["X"]["first"] == [CRASH]
