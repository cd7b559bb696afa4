"""What only a server shows of a Triton-style model: its imports, metrics and streamed batches."""

import time

import pytest

import batchline
from batchline.broker.telemetry.model_metrics import Family, read_families
from support import eventually
from support.models import model, triton

IMPORTS = """
import beside, above, colorsys
from package import inner
from . import relative
from .package.inner import N
"""
REPORT = triton("""
    def execute(self, requests):
        import late
        found = [beside.N, above.N, inner.N, relative.N, N, late.N, hasattr(colorsys, "N")]
        return [pb.InferenceResponse([pb.Tensor("Y", np.array([found], np.int32))])]
""")
METERED = triton("""
    def initialize(self, args):
        family = pb.MetricFamily
        self.seen = family("seen", "rows", family.COUNTER).Metric(labels={"by": "me"})
        self.sizes = family(name="size", description="", kind=family.HISTOGRAM).Metric({}, [1, 5])
        family("loaded", "instances", family.GAUGE).Metric().set(1)

    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy().item()
        before = self.seen.value()
        self.seen.increment(x)
        self.sizes.observe(x)
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[self.seen.value() - before]]))])]
""")


def test_a_model_imports_what_it_would_in_triton(site):
    root = site.write(plain=(model(), IMPORTS + REPORT), packaged=(model(), "raise SystemExit"))
    names = ["1/beside", "above", "1/package/inner", "1/relative", "1/late", "1/colorsys"]
    files = {f"plain/{name}.py": f"N = {n}" for n, name in enumerate(names, 1)}
    files["packaged/1/__init__.py"] = "FIRST = 8"
    files["packaged/1/model/__init__.py"] = "from .body import TritonPythonModel"
    files["packaged/1/model/body.py"] = "from .. import FIRST\n" + triton("""
        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[FIRST]]))])]
    """)
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    site.worker().ready()
    assert site.client.infer("plain", {"X": [[0]]})["Y"].tolist() == [[1, 2, 3, 4, 3, 5, 0]]
    assert site.client.infer("packaged", {"X": [[0]]})["Y"].item() == 8


def test_a_models_metrics_are_summed_over_its_instances_and_its_gauges_go_with_them(site):
    site.write(m=(model(instance_group=[{"count": 2}]), METERED))
    worker = site.worker().ready()
    loaded = Family("loaded", "instances", "gauge", [("loaded", {}, 2)])
    eventually(lambda: loaded in read_families(site.broker, ["m"]), "both instances' gauges")
    assert [site.client.infer("m", {"X": [[x]]})["Y"].item() for x in (1, 3, 9)] == [1, 3, 9]
    assert worker.stop() == 0
    buckets = [("size_bucket", {"le": le}, n) for le, n in [("1.0", 1), ("5.0", 2), ("+Inf", 3)]]
    assert [family.samples for family in read_families(site.broker, ["m"])] == [
        [],
        [("seen", {"by": "me"}, 13)],
        [*buckets, ("size_count", {}, 3), ("size_sum", {}, 13)],
    ]


def test_a_killed_workers_gauges_go_though_no_role_is_left_to_remove_it(site):
    site.write(m=(model(), METERED))
    worker = site.worker("--lease", 1).ready()
    loaded = Family("loaded", "instances", "gauge", [("loaded", {}, 1)])
    eventually(lambda: loaded in read_families(site.broker, ["m"]), "the gauge")
    worker.kill()
    eventually(lambda: loaded not in read_families(site.broker, ["m"]), "the gauge to go")


def test_one_bad_request_fails_alone_in_a_decoupled_coroutines_batch(site):
    source = triton("""
        async def execute(self, requests):
            values = [request.inputs()[0].as_numpy() for request in requests]
            if not all(values):
                raise SystemExit
            for request, x in zip(requests, values):
                request.get_response_sender().send(pb.InferenceResponse([pb.Tensor("Y", x)]), 1)
    """)
    pairs = {"max_batch_size": 2, "dynamic_batching": {"max_queue_delay_microseconds": 600_000_000}}
    site.write(m=(model(model_transaction_policy={"decoupled": True}, **pairs), source))
    worker = site.worker().ready()
    good, bad = site.client.submit_many("m", [("a", {"X": [[4]]}), ("b", {"X": [[0]]})])
    assert [response["Y"].item() for response in good.stream()] == [4]
    with pytest.raises(batchline.ModelError, match="SystemExit"):
        list(bad.stream())
    assert worker.stop() == 0


def test_a_task_that_outlives_its_first_request_does_not_keep_that_ones_deadline(site):
    source = triton("""
        async def execute(self, requests):
            import asyncio
            if not hasattr(self, "line"):
                self.line = asyncio.Queue()
                self.task = asyncio.create_task(self.serve())
            self.line.put_nowait(requests[0])

        async def serve(self):
            while request := await self.line.get():
                call = pb.InferenceRequest("", 0, request.inputs(), ["Y"], "double")
                request.get_response_sender().send(await call.async_exec(), flags=1)
    """)
    site.write(m=(model(model_transaction_policy={"decoupled": True}), source), double=model())
    site.worker().ready()
    due_s = time.monotonic() + 2.1
    list(site.client.stream("m", {"X": [[1]]}, timeout=2))
    time.sleep(max(0, due_s - time.monotonic()))
    assert [response["Y"].item() for response in site.client.stream("m", {"X": [[2]]})] == [4]


def test_a_response_is_what_its_memory_held_when_it_was_sent(site):
    source = triton("""
        def execute(self, requests):
            buffer = np.zeros((1, 1), np.int32)
            for request in requests:
                buffer[:] = request.inputs()[0].as_numpy()
                response = pb.InferenceResponse([pb.Tensor.from_dlpack("Y", buffer)])
                request.get_response_sender().send(response, flags=1)
    """)
    in_pairs = {"max_batch_size": 2, "dynamic_batching": {"max_queue_delay_microseconds": 10**9}}
    site.write(m=(model(**in_pairs), source))
    site.worker().ready()
    jobs = [site.client.submit("m", {"X": [[x]]}) for x in (3, 4)]
    assert [job.result()["Y"].item() for job in jobs] == [3, 4]


def test_a_coroutine_that_hangs_is_timed_though_a_large_stream_of_its_batch_has_ended(site):
    source = triton("""
        async def execute(self, requests):
            large = pb.InferenceResponse([pb.Tensor("Y", np.zeros((1, 2**20), np.int32))])
            senders = [request.get_response_sender() for request in requests]
            senders[0].send(large, flags=1)
            await __import__("asyncio").Event().wait()
    """)
    fields = {
        "max_batch_size": 2,
        "dynamic_batching": {"max_queue_delay_microseconds": 600_000_000},
        "model_transaction_policy": {"decoupled": True},
        "batchline": {"execution_timeout_seconds": 0.5},
    }
    site.write(m=(model(**fields), source))
    site.worker().ready()
    ended, hung = (site.client.stream("m", {"X": [[4]]}, timeout=20) for _ in range(2))
    with pytest.raises(batchline.ModelError, match="execution_timeout_seconds"):
        next(hung)
    assert len(list(ended)) == 1


def test_a_decoupled_coroutine_may_be_silent_only_for_the_execution_timeout(site):
    source = triton("""
        async def execute(self, requests):
            import asyncio
            [request] = requests
            sender, [x] = request.get_response_sender(), request.inputs()
            for _ in range(15):  # Longer in all than the timeout.
                sender.send(pb.InferenceResponse([pb.Tensor("Y", x.as_numpy())]))
                await asyncio.sleep(0.1)
            await asyncio.Event().wait()
    """)
    limit = {"execution_timeout_seconds": 1}
    site.write(m=(model(model_transaction_policy={"decoupled": True}, batchline=limit), source))
    worker = site.worker().ready()
    responses = site.client.submit("m", {"X": [[4]]}).stream()
    assert [next(responses)["Y"].item() for _ in range(15)] == [4] * 15
    with pytest.raises(batchline.ModelError, match="execution_timeout_seconds of 1"):
        next(responses)
    assert "restarting" not in worker.output
