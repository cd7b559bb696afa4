"""A decoupled model that raises or hangs gives no reader a wrong stream as a good one."""

import pytest

import batchline
from batchline import testing
from batchline.core.errors import ConfigError
from support import PATIENCE_S, eventually, says
from support.models import model, native, triton, write_model

DECOUPLED = {"max_batch_size": 2, "model_transaction_policy": {"decoupled": True}}
PAIRS = {"dynamic_batching": {"max_queue_delay_microseconds": 600_000_000}}
TIMED = {"batchline": {"execution_timeout_seconds": 0.5, "max_attempts": 1}}

#: Sends 0 up to X from a thread. At a negative X it raises, once a thread has the other request.
COUNTS_ON_THREADS = """
    {prefix}def execute(self, requests):
        import batchline, threading
        self.run = getattr(self, "run", 0) + 1
        for request in requests:
            if (count := request.inputs()[0].as_numpy().item()) < 0:
                raise batchline.InvalidRequest("X is negative")
            if {takes_sender}:
                request.get_response_sender()
            before = getattr(self, "thread", None)
            self.thread = threading.Thread(target=self.count, args=(request, count, before))
            if self.run > 1:
                self.thread.start()

    def count(self, request, count, before):
        if before:  # The first run's thread begins only now.
            before.run()
        sender = request.get_response_sender()
        for number in range(count):
            sender.send(pb.InferenceResponse([pb.Tensor("Y", np.array([[number]], np.int32))]))
        if before:
            sender.send(flags=1)
"""


def outcome(stream):
    try:
        return [response["Y"].item() for response in stream]
    except batchline.BatchlineError as error:
        return type(error)


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(("takes_sender", "good"), [(False, [0, 1]), (True, batchline.ModelError)])
def test_a_neighbours_refusal_neither_doubles_a_stream_nor_blames_its_caller(
    site, prefix, takes_sender, good
):
    source = triton(COUNTS_ON_THREADS.format(prefix=prefix, takes_sender=takes_sender))
    site.write(m=(model(**DECOUPLED, **PAIRS), source))
    site.worker().ready()
    streams = [site.client.stream("m", {"X": [[x]]}, timeout=PATIENCE_S) for x in (2, -1)]
    assert list(map(outcome, streams)) == [good, batchline.InvalidRequest]


def test_a_final_flag_in_a_finally_does_not_hide_the_execution_timeout(site):
    source = triton("""
        async def execute(self, requests):
            sender = requests[0].get_response_sender()
            try:
                await __import__("asyncio").Event().wait()
            finally:
                sender.send(flags=1)
    """)
    site.write(m=(model(**DECOUPLED, **TIMED), source))
    site.worker().ready()
    with pytest.raises(batchline.ModelError, match="execution_timeout_seconds"):
        list(site.client.stream("m", {"X": [[1]]}))


def test_a_coroutine_that_blocks_its_loop_for_too_long_ends_its_instance(site):
    source = triton("""
        async def execute(self, requests):
            [x] = requests[0].inputs()
            __import__("time").sleep(x.as_numpy().item())
            answer = pb.InferenceResponse([pb.Tensor("Y", x.as_numpy())])
            requests[0].get_response_sender().send(answer, flags=1)
    """)
    site.write(m=(model(**DECOUPLED, **TIMED), source))
    worker = site.worker().ready()
    hung = site.client.stream("m", {"X": [[3600]]}, timeout=PATIENCE_S)
    assert outcome(hung) is batchline.ModelError
    eventually(lambda: "execution_timeout_seconds" in worker.output)
    assert outcome(site.client.stream("m", {"X": [[0]]})) == [0]


def test_a_lone_stream_whose_first_step_sends_and_then_asks_to_wait_runs_again(site):
    body = """
    [stream] = streams
    stream.send({"Y": [[7]]})
    if not hasattr(self, "has_waited"):
        self.has_waited = True
        raise batchline.Retry(0)
    stream.finish()
    """
    site.write(m=(model(**DECOUPLED), native(body, "step(self, streams)")))
    site.worker().ready()
    assert outcome(site.client.stream("m", {"X": [[1]]})) == [7]


@pytest.mark.parametrize("step", ["async def step(self, _): pass", "def step(self, _): yield"])
def test_a_step_that_would_never_run_is_refused(tmp_path, step):
    source = f"import batchline\nclass M(batchline.Model):\n    {step}\n"
    write_model(tmp_path, "m", model(**DECOUPLED), source)
    with pytest.raises(ConfigError) as caught:
        testing.load(tmp_path / "m")
    says(caught, "M.step", "no async and no yield")


def test_an_iterative_request_that_was_left_to_a_thread_keeps_its_id_to_itself(tmp_path):
    source = triton("""
        def execute(self, requests):
            self.senders = [*getattr(self, "senders", ()), requests[0].get_response_sender()]
            own = np.array([[requests[0].correlation_id()]], np.int32)
            self.senders[-1].send(pb.InferenceResponse([pb.Tensor("Y", own)]))
    """)
    config = model(**DECOUPLED, sequence_batching={"iterative_sequence": True})
    write_model(tmp_path, "m", config, source)
    with testing.load(tmp_path / "m") as loaded:
        first = loaded.stream({"X": [[1]]}, sequence_id=7)
        assert next(first)["Y"].item() == 7
        assert next(loaded.stream({"X": [[1]]}, sequence_id=7))["Y"].item() != 7
