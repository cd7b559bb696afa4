import asyncio
import itertools
import os
import signal
import subprocess
import sys
import time

import pytest

import batchline
from batchline.core.window import DEFAULT_WINDOW
from support import eventually
from support.models import ensemble, model, native, step, triton
from support.streams import STYLES, UNLUCKY, counter, values

DECOUPLED = {"max_batch_size": 0, "model_transaction_policy": {"decoupled": True}}
JITTER = native('time.sleep(np.random.random() / 200); return {"Y": inputs["X"] * 2}')
FORK = native(
    'for n in range(inputs["X"][1]): yield {"Y": [n], "Z": [n]}', "stream(self, inputs, request)"
)


LOPSIDED = """
count, width = inputs["X"]
for name in "ZY":
    for n in range(count):
        yield {name: np.full(width, n, np.int32)}
"""
# Each request gets X[-1] responses, which are all X[0].
SHARING = """
def responses(self, request):
    sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
    for _ in range(x[-1]):
        yield sender.send(pb.InferenceResponse([pb.Tensor("Y", x[:1])]))
    sender.send(flags=1)
"""
ONE_BY_ONE = """
def initialize(self, args):
    self.engine = __import__("concurrent.futures").futures.ThreadPoolExecutor(1)

def execute(self, requests):
    self.engine.submit(lambda: [time.sleep(0.02) for _ in self.responses(requests[0])])
"""
SHARED = {
    "engine": """
def initialize(self, args):
    self.turns = __import__("queue").Queue()
    threading.Thread(target=self.run, daemon=True).start()

def run(self):
    while turn := self.turns.get():
        if next(turn, "done") is None:
            self.turns.put(turn)

def execute(self, requests):
    self.turns.put(self.responses(requests[0]))
""",
    "joining": """
def execute(self, requests):
    thread = threading.Thread(target=list, args=[self.responses(requests[0])])
    thread.start()
    thread.join()
""",
}


def flow(*steps, limit=0, **more):
    config = ensemble(*steps, max_batch_size=0, **more)
    config["ensemble_scheduling"]["max_inflight_requests"] = limit
    return config


MODELS = {
    **{style: counter(style) for style in STYLES},
    "double": model(max_batch_size=0),
    "jitter": (model(max_batch_size=0, instance_group=[{"count": 3}]), JITTER),
    "picky": (
        model(max_batch_size=0),
        native('assert inputs["X"][0] != 40; return {"Y": inputs["X"]}'),
    ),
    "held": (
        model(max_batch_size=0),
        native("""
        while not os.path.exists(requests[0].parameters["hold"]):
            time.sleep(0.005)
        return {"Y": inputs["X"][:1]}
        """),
    ),
    "fork": (model(outputs=["Y", "Z"], max_batch_size=0), FORK),
    "forgetful": (model(**DECOUPLED), triton("def execute(self, requests): pass")),
    "cyclic": (
        model(**DECOUPLED),
        triton("""
        def execute(self, requests):
            cycle = [requests[0].get_response_sender()]
            cycle.append(cycle)
        """),
    ),
    "one_by_one": (
        model(**DECOUPLED, batchline={"execution_timeout_seconds": 1}),
        triton(SHARING + ONE_BY_ONE),
    ),
    "impatient": counter("thread", batchline={"execution_timeout_seconds": 1}),
    **{name: (model(**DECOUPLED), triton(SHARING + body)) for name, body in SHARED.items()},
    **{f"{name}_twice": flow(step(name, "X", "t"), step(name, "t", "Y")) for name in SHARED},
    "narrow": model(
        max_batch_size=1, dynamic_batching={"default_queue_policy": {"max_queue_size": 2}}
    ),
    "into_narrow": flow(step("generator", "X", "t"), step("narrow", "t", "Y")),
    "lopsided": (
        model(outputs=["Y", "Z"], max_batch_size=0),
        native(LOPSIDED, "stream(self, inputs, request)"),
    ),
    "via_lopsided": flow(step("lopsided", "X", {"Y": "Y", "Z": "Z"}), outputs=["Y", "Z"]),
    "stumbling": (
        model(**DECOUPLED),
        triton("""
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            sender.send(pb.InferenceResponse([pb.Tensor("Y", np.int32([1]))]))
            sender.send(pb.InferenceResponse(error=pb.TritonError("item 2 is bad")))
            sender.send(pb.InferenceResponse([pb.Tensor("Y", np.int32([3]))]), flags=1)
        """),
    ),
    "flag_on_data": (
        model(**DECOUPLED),
        triton("""
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            for flags in (0, 1, 0):
                response = pb.InferenceResponse([pb.Tensor("Y", x)])
                requests[0].get_response_sender().send(response, flags)
        """),
    ),
    **{f"{s}_doubled": flow(step(s, "X", "t"), step("jitter", "t", "Y")) for s in STYLES},
    **{f"{s}_twice": flow(step(s, "X", "t"), step(s, "t", "Y")) for s in STYLES},
    **{f"{s}_held": flow(step(s, "X", "t"), step("held", "t", "Y")) for s in STYLES},
    "limited": flow(step("generator", "X", "t"), step("held", "t", "Y"), limit=3),
    "joined": flow(
        step("fork", "X", {"Y": "a", "Z": "Z"}),
        step("jitter", "a", "b"),
        step("jitter", "b", "Y"),
        outputs=["Y", "Z"],
    ),
    "nested": flow(step("generator_doubled", "X", "t"), step("double", "t", "Y")),
    "failing": flow(step("generator", "X", "t"), step("picky", "t", "u"), step("jitter", "u", "Y")),
}
DIRECT_AND_NOT = [*STYLES, *(f"{style}_doubled" for style in STYLES)]


def factor(name):
    return 2 if name.endswith("doubled") else 1


def settled_size(path):
    """How many responses the model had made when it stopped making more."""
    size = eventually(lambda: path.exists() and path.stat().st_size)
    while True:
        time.sleep(0.3)
        if size == (size := path.stat().st_size):
            return size


@pytest.mark.parametrize("name", DIRECT_AND_NOT)
@pytest.mark.parametrize("how_many", [0, 1, 400])
def test_zero_to_many_responses_come_in_order(client, name, how_many):
    with client.stream(name, {"X": [5, how_many]}, request_id="mine") as stream:
        responses = list(stream)
    assert values(responses) == [factor(name) * n for n in range(5, 5 + how_many)]
    assert [(r.id, r.index) for r in responses] == [("mine", n) for n in range(how_many)]


@pytest.mark.parametrize("name", DIRECT_AND_NOT)
def test_a_response_is_delivered_before_the_next_is_made(client, gate, name):
    with client.stream(name, {"X": [0, 2]}, parameters=gate.parameters) as stream:
        first = next(stream)
        gate.open()
        assert values([first, *stream]) == [0, factor(name)]


@pytest.mark.parametrize("name", DIRECT_AND_NOT)
def test_an_error_never_overtakes_earlier_responses(client, name):
    with client.stream(name, {"X": [UNLUCKY - 50, 99]}) as stream:
        assert values(itertools.islice(stream, 50)) == [
            factor(name) * n for n in range(UNLUCKY - 50, UNLUCKY)
        ]
        with pytest.raises(batchline.ModelError, match="unlucky"):
            next(stream)


def test_a_later_steps_error_comes_in_its_place_and_stops_the_source(client, tmp_path):
    closed = tmp_path / "closed"
    with client.stream("failing", {"X": [0, 1000]}, parameters={"closed": str(closed)}) as stream:
        assert values(itertools.islice(stream, 40)) == list(range(0, 80, 2))
        with pytest.raises(batchline.ModelError, match=r"ensemble 'failing', step 2 \('picky'\)"):
            next(stream)
    eventually(closed.exists)


@pytest.mark.parametrize("name", [*DIRECT_AND_NOT, "nested"])
def test_a_reader_that_stops_holds_the_model_back_and_leaving_cancels_it(served, tmp_path, name):
    files = {
        "progress": str(tmp_path / "progress"),
        "closed": str(tmp_path / "closed"),
        "width": 2**18,
    }
    with served.client.stream(name, {"X": [2000, 10**6]}, parameters=files) as stream:
        next(stream)
        assert settled_size(tmp_path / "progress") < 80  # Of a megabyte each.
        assert len(list(itertools.islice(stream, 100))) == 100
    eventually((tmp_path / "closed").exists)
    eventually(lambda: not served.redis.exists(served.keys(name).load))


@pytest.mark.parametrize(("name", "most"), [*((f"{s}_held", 330) for s in STYLES), ("limited", 6)])
def test_a_slow_step_holds_its_source_back(client, tmp_path, name, most):
    files = {"progress": str(tmp_path / "progress"), "hold": str(tmp_path / "hold")}
    with client.stream(name, {"X": [0, 1000]}, parameters=files) as stream:
        made = settled_size(tmp_path / "progress")
        (tmp_path / "hold").touch()
        assert values(stream) == list(range(1000))
    assert made <= most


@pytest.mark.parametrize("style", STYLES)
def test_a_stalled_stream_holds_up_no_other(client, tmp_path, style):
    progress = {"progress": str(tmp_path / "progress")}
    with client.stream(style, {"X": [2000, 3000]}, parameters=progress) as stalled:
        assert settled_size(tmp_path / "progress") <= DEFAULT_WINDOW + 1
        assert values(client.stream(style, {"X": [0, 600]})) == list(range(600))
        assert values(stalled) == list(range(2000, 5000))


@pytest.mark.parametrize("style", STYLES)
def test_two_decoupled_stages_may_share_one_instance(client, style):
    expected = [n for first in range(30) for n in range(first, 2 * first)]
    assert values(client.stream(f"{style}_twice", {"X": [0, 30]})) == expected
    with client.stream(f"{style}_twice", {"X": [2000, 2000]}) as stream:
        assert values(itertools.islice(stream, 2001)) == [*range(2000, 4000), 2001]


def test_branches_are_joined_by_iteration_whichever_worker_answers_first(client):
    responses = list(client.stream("joined", {"X": [0, 200]}))
    assert list(zip(values(responses, "Z"), values(responses), strict=True)) == [
        (n, 4 * n) for n in range(200)
    ]


@pytest.mark.parametrize("name", ["generator", "thread", "nested"])
def test_many_streams_at_once_are_kept_apart(served, name):
    async def read(client, first):
        async with client.stream(name, {"X": [first, 10]}) as stream:
            return values([response async for response in stream])

    async def main():
        async with batchline.AsyncClient(served.url) as client:
            return await asyncio.gather(*(read(client, n * 10) for n in range(60)))

    scale = 4 if name == "nested" else 1
    assert sum(asyncio.run(main()), []) == [scale * n for n in range(600)]  # noqa: RUF017


def test_the_final_flag_may_ride_on_data_and_nothing_comes_after_it(client):
    assert values(client.stream("flag_on_data", {"X": [3]})) == [3, 3]


def test_an_error_without_the_final_flag_ends_a_clients_stream_and_a_job(client):
    job = client.submit("stumbling", {"X": [1]})
    for responses in (client.stream("stumbling", {"X": [1]}), job.stream()):
        assert next(responses)["Y"].item() == 1
        with pytest.raises(batchline.ModelError, match="item 2 is bad"):
            next(responses)


@pytest.mark.parametrize("name", ["forgetful", "cyclic"])
def test_a_request_that_the_model_drops_is_ended(client, name):
    with pytest.raises(batchline.ModelError, match="without sending the final flag"):
        list(client.stream(name, {"X": [1]}, timeout=20))


def test_a_thread_may_be_silent_only_for_the_execution_timeout(client, gate):
    stream = client.stream("impatient", {"X": [1, 5]}, parameters=gate.parameters, timeout=20)
    assert values([next(stream)]) == [1]
    with pytest.raises(batchline.ModelError, match="execution_timeout_seconds of 1"):
        next(stream)


def test_a_request_that_waits_in_the_models_own_queue_is_not_timed(client):
    streams = [client.stream("one_by_one", {"X": [7, count]}) for count in (80, 1)]
    assert list(map(values, streams)) == [[7] * 80, [7]]


def test_a_thread_that_waits_for_its_reader_is_not_silent(client):
    with client.stream("impatient", {"X": [0, 2 * DEFAULT_WINDOW]}) as stream:
        time.sleep(1.5)
        assert values(stream) == list(range(2 * DEFAULT_WINDOW))


def test_a_stream_that_is_dropped_cancels_its_request(served, tmp_path):
    def stream_of(client, closed):
        return client.stream("generator", {"X": [2000, 10**6]}, parameters={"closed": str(closed)})

    async def main():
        async with batchline.AsyncClient(served.url) as client:
            async for _ in stream_of(client, tmp_path / "async"):
                break
            await asyncio.to_thread(eventually, (tmp_path / "async").exists)

    asyncio.run(main())
    next(stream_of(served.client, tmp_path / "blocking"))
    eventually((tmp_path / "blocking").exists)


def test_stream_works_on_any_model_and_infer_only_on_one_that_answers_once(client):
    assert values(client.stream("double", {"X": [4]})) == [8]
    for name in ("generator", "nested"):
        with pytest.raises(batchline.Unsupported, match="decoupled"):
            client.infer(name, {"X": [0, 1]})
    with pytest.raises(batchline.Unsupported, match=r"job\.stream"):
        client.submit("generator", {"X": [0, 2]}).result()


@pytest.mark.parametrize("name", ["generator", "generator_doubled"])
def test_a_deadline_ends_a_stream_after_what_it_had_sent(client, gate, name):
    with client.stream(name, {"X": [0, 2]}, parameters=gate.parameters, timeout=2) as stream:
        assert values([next(stream)]) == [0]
        with pytest.raises(batchline.DeadlineExceeded):
            next(stream)


@pytest.mark.parametrize("name", ["thread", "thread_doubled"])
def test_a_jobs_stream_is_resumed_from_another_process(served, name):
    job = served.client.submit(name, {"X": [0, 600]})
    assert values(itertools.islice(job.stream(), 40)) == [factor(name) * n for n in range(40)]
    code = f"""if True:
        import batchline
        with batchline.Client({served.url!r}) as client:
            job = client.job({name!r}, {job.id!r})
            print([(r.index, int(r["Y"][0])) for r in job.stream(start=40)])
    """
    output = subprocess.check_output([sys.executable, "-P", "-c", code], text=True)
    assert output == f"{[(n, factor(name) * n) for n in range(40, 600)]}\n"
    assert (job.status(), list(job.stream(start=9999))) == ("succeeded", [])


def test_a_cancelled_job_keeps_what_it_had_sent(client, gate, tmp_path):
    closed = tmp_path / "closed"
    job = client.submit(
        "thread", {"X": [7, 10**6]}, parameters=gate.parameters | {"closed": str(closed)}
    )
    with job.stream() as stream:
        assert values([next(stream)]) == [7]
        assert job.cancel()
        gate.open()
        with pytest.raises(batchline.Cancelled):
            next(stream)
    eventually(closed.exists)


@pytest.mark.parametrize("name", ["m", "e"])
def test_a_stream_whose_process_dies_ends_and_is_never_spliced(site, gate, name):
    server = site.serve(m=counter("generator"), e=flow(step("m", "X", "Y")))
    with site.client.stream(name, {"X": [0, 5]}, parameters=gate.parameters) as stream:
        assert values([next(stream)]) == [0]
        [instance] = [p for p in server.family() if "m/1" in p.cmdline()]
        os.kill(instance.pid, signal.SIGKILL)
        gate.open()
        with pytest.raises(batchline.Unavailable, match="went away"):
            next(stream)
    assert values(site.client.stream(name, {"X": [0, 2]})) == [0, 1]


@pytest.mark.parametrize("name", SHARED)
def test_a_thread_that_serves_several_requests_is_never_left_waiting_for_itself(client, name):
    with client.stream(f"{name}_twice", {"X": [700, 700]}) as stream:
        assert values(itertools.islice(stream, 2100)) == [700] * 2100


def test_a_stream_does_not_overload_its_own_next_step(client):
    assert values(client.stream("into_narrow", {"X": [0, 50]})) == list(range(0, 100, 2))


def test_a_join_buffers_for_a_side_that_is_behind_but_not_without_end(client):
    responses = list(client.stream("via_lopsided", {"X": [1000, 1]}))
    assert values(responses) == values(responses, "Z") == list(range(1000))
    with pytest.raises(batchline.ModelError, match="too many values of tensor 'Z'"):
        list(client.stream("via_lopsided", {"X": [100, 2**18]}))
