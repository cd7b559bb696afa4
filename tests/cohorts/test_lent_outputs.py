"""A waiting caller's large outputs stay in its consumer's memory until it has copied them."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

from batchline.client import lending
from batchline.core import wire
from batchline.core.messages import Request, Result
from batchline.core.tensor import LARGE_BYTES, from_array
from batchline.transport import loans
from batchline.transport.sharing import Memory, encode_reference
from support import PATIENCE_S, eventually
from support.models import ensemble, model, native, step, tensor, triton
from support.moved import blocks_in_use
from support.probe import INFO, probe
from support.processes import Gate
from support.together import Together

LARGE = np.arange(LARGE_BYTES, dtype=np.int32)[np.newaxis]
TEXT = {"inputs": [tensor("X", [-1], "BYTES")], "outputs": [tensor("Y", [-1], "BYTES")]}
TRITON_DOUBLE = (
    model(dynamic_batching={}),
    triton("""
    def execute(self, requests):
        xs = [request.inputs()[0].as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor("Y", x * 2)]) for x in xs]
    """),
)
_BOTH = {"Y": "Y", "INFO": "INFO"}
PROBES = {
    "double": probe(dynamic_batching={}),
    "chain": ensemble(step("double", "X", "M"), step("double", "M", _BOTH), outputs=["Y", INFO]),
}
MODELS = PROBES | {
    "triton": TRITON_DOUBLE,
    "split": probe(max_batch_size=1, batchline={"split_large_requests": True}),
    "cached": probe(response_cache={"enable": True}),
    "cached_chain": ensemble(step("double", "X", "Y"), response_cache={"enable": True}),
    # The first step chooses the sequence, so the caller's request names none.
    "steering": (
        model(),
        triton("""
        def execute(self, requests):
            y = pb.Tensor("Y", requests[0].inputs()[0].as_numpy())
            place = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
            return [pb.InferenceResponse([y], parameters=place)]
        """),
    ),
    "stateful": probe(sequence_batching={}),
    "steered": ensemble(step("steering", "X", "M"), step("stateful", "M", "Y")),
    "widen": (model(dynamic_batching={}), native('return {"Y": inputs["X"].repeat(2**13, 1)}')),
    "text": (model(**TEXT), native('return {"Y": inputs["X"][:, ::-1]}')),
    "text_chain": ensemble(step("text", "X", "M"), step("text", "M", "Y"), **TEXT),
}
FACTORS = {"double": 2, "chain": 4, "triton": 2, "split": 2, "cached": 2}


def begin_borrowing(together, inbox, name, x=LARGE):
    eventually(lambda: together.ask(name, [x]) and inbox.references() == [True], "a lent output")


@pytest.mark.parametrize("name", FACTORS)
def test_each_caller_gets_its_own_output_and_the_blocks_come_back(served, together, inbox, name):
    rows = 2 if name == "split" else 1
    xs = [LARGE.repeat(rows, 0) + n for n in range(6)]
    begin_borrowing(together, inbox, name, xs[0])
    for x, response in zip(xs, together.ask(name, xs), strict=True):
        assert np.array_equal(response["Y"], x * FACTORS[name])
    assert inbox.references() == [True] * 6
    eventually(lambda: not blocks_in_use(served.role), "every block to be freed")


def test_a_small_request_asks_for_a_loan_while_its_answers_are_large(together, inbox):
    begin_borrowing(together, inbox, "widen", [[1]])
    found = together.ask("widen", [[[n]] for n in range(4)])
    assert [set(each["Y"].flat) for each in found] == [{0}, {1}, {2}, {3}]
    assert (together.sizes(), inbox.references()) == ([4], [True])


def test_requests_share_entries_again_once_their_answers_are_small(together, inbox):
    begin_borrowing(together, inbox, "double")
    together.ask("double", [[[1]]])
    together.ask("double", [[[1]], [[2]]])
    assert together.sizes() == [2]


@pytest.mark.parametrize("name", ["text", "text_chain"])
def test_text_goes_by_reference_both_ways(together, inbox, name):
    x = np.array([[os.urandom(LARGE_BYTES), b"", b"last"]], object)
    begin_borrowing(together, inbox, name, x)
    [response] = together.ask(name, [x])
    assert response["Y"].tolist() == (x[:, ::-1] if name == "text" else x).tolist()
    assert (together.references(), inbox.references()) == ([True], [True])


def test_an_ensemble_that_keeps_state_lends_and_borrows_nothing(together, inbox):
    """Its request could not be sent again, since a stateful step would be applied twice."""
    for _ in range(4):
        assert np.array_equal(together.ask("steered", [LARGE])[0]["Y"], LARGE * 2)
        assert (together.references(), inbox.references()) == ([False], [False])


def test_a_coordinator_ignores_a_receipt_for_an_ensemble_that_keeps_state(served):
    receipt, keys = Memory().arena.reserve(1), served.keys("steered")
    request = Request("k", "inbox:own", {"X": from_array(LARGE)}, receipt=encode_reference(receipt))
    served.redis.xadd(keys.intake, {"request": wire.encode_request(request)})
    [(_, fields)] = eventually(lambda: served.redis.xrange(keys.inbox("inbox:own")))
    assert wire.decode_response(fields[b"0"])[2].outputs["Y"].data == (LARGE * 2).tobytes()


def test_blocks_are_freed_after_a_long_silence(together, inbox, gate, tmp_path, monkeypatch):
    monkeypatch.setattr(lending, "_TIDY_S", 0.02)
    begin_borrowing(together, inbox, "double")
    slow = Gate(tmp_path / "slow")
    [first] = together.send("double", [LARGE], {0: {"parameters": gate.parameters}})
    gate.entered()
    [second] = together.send("double", [LARGE], {0: {"parameters": slow.parameters}})
    time.sleep(0.2)
    gate.open()
    first.result(PATIENCE_S)
    slow.entered()
    [pending] = together.client._boards["double"].channel._by_key.values()
    generations = pending.lent.receipt.check()._generations
    eventually(lambda: np.count_nonzero(generations) == 2, "only the second's input and receipt")
    slow.open()
    second.result(PATIENCE_S)


def test_an_ensemble_with_a_response_cache_answers_with_bytes(together, inbox):
    together.begin_lending("cached_chain", LARGE)
    for _ in range(3):
        assert np.array_equal(together.ask("cached_chain", [LARGE])[0]["Y"], LARGE * 2)
    assert not any(inbox.references())


@pytest.mark.parametrize("name", PROBES)
def test_a_caller_that_has_left_holds_no_block(served, together, inbox, gate, name):
    begin_borrowing(together, inbox, name)
    [future] = together.send(name, [LARGE], {0: {"parameters": gate.parameters}})
    gate.entered()
    future.cancel()
    gate.open()
    assert np.array_equal(together.ask(name, [LARGE])[0]["Y"], LARGE * FACTORS[name])
    eventually(lambda: not blocks_in_use(served.role), "every block to be freed")


@pytest.mark.parametrize("name", PROBES)
def test_a_stalled_callers_output_is_kept_while_others_are_served(served, together, inbox, name):
    begin_borrowing(together, inbox, name)
    with inbox.stalled():
        future = together.start(name, LARGE)
        eventually(lambda: inbox.payloads, "the response")
        for n in range(1, 5):
            served.client.submit("chain", {"X": LARGE + n}).result()
    assert np.array_equal(future.result(PATIENCE_S)["Y"], LARGE * FACTORS[name])
    assert inbox.references() == [True]


@pytest.mark.parametrize("name", PROBES)
def test_a_request_is_sent_again_if_its_output_went_with_its_process(site, inbox, name):
    site.write(**PROBES)
    roles = [site.worker("--lease=1").ready(), site.coordinator("--lease=1").ready()]
    with Together(site.url) as together:
        begin_borrowing(together, inbox, name)
        with inbox.stalled():
            future = together.start(name, LARGE)
            eventually(lambda: inbox.payloads, "the response")
            for role in roles:
                role.kill()
            together.forget_arenas(name)
            site.worker(), site.coordinator()
        assert np.array_equal(future.result(PATIENCE_S)["Y"], LARGE * FACTORS[name])
        assert inbox.references() == [True, False]


@pytest.mark.parametrize("name", PROBES)
def test_a_role_that_stops_waits_for_its_readers(site, inbox, name):
    site.write(**PROBES)
    worker, coordinator = site.worker().ready(), site.coordinator().ready()
    role = coordinator if name == "chain" else worker
    with Together(site.url) as together:
        begin_borrowing(together, inbox, name)
        with inbox.stalled():
            future = together.start(name, LARGE)
            eventually(lambda: inbox.payloads, "the response")
            together.forget_arenas(name)
            role.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                role.process.wait(0.5)
        assert np.array_equal(future.result(PATIENCE_S)["Y"], LARGE * FACTORS[name])
        assert (inbox.references(), role.wait()) == ([True], 0)


def test_a_role_that_must_stop_at_once_waits_for_no_reader():
    lent, receipt = loans.OutputLoans(Memory()), Memory().arena.reserve(1)
    request = Request("k", "inbox:i", {}, receipt=encode_reference(receipt))
    lent.lend(request, Result({"Y": from_array(LARGE)}))
    patience = iter([False, True])
    lent.await_readers(patience.__next__)
    assert (len(lent), list(patience)) == (1, [])


class TestLoans:
    def ask(self, lent, receipt, **fields):
        """Whether the output was lent."""
        request = Request("k", "inbox:i", {}, receipt=receipt)
        for name, value in fields.items():
            setattr(request, name, value)
        lent.lend(request, result := Result({"Y": from_array(LARGE)}))
        return isinstance(result.outputs["Y"].data, wire.Lent)

    def test_stalled_callers_hold_a_bounded_number(self):
        lent, receipt = loans.OutputLoans(Memory()), Memory().arena.reserve(1)
        found = [self.ask(lent, encode_reference(receipt)) for _ in range(loans.MAX_LOANS + 1)]
        assert found == [True] * loans.MAX_LOANS + [False]

    @pytest.mark.parametrize("fields", [{"reply": "job"}, {"sequence_id": 1}, {"receipt": b"\xc1"}])
    def test_only_a_good_receipt_of_a_caller_that_can_ask_again_counts(self, fields):
        lent, receipt = loans.OutputLoans(Memory()), Memory().arena.reserve(1)
        assert self.ask(lent, encode_reference(receipt))
        assert not self.ask(lent, **{"receipt": encode_reference(receipt)} | fields)

    def test_a_dead_callers_loan_ends(self):
        program = (
            "from batchline.transport.sharing import *; receipt = Memory().arena.reserve(1)\n"
            "print(encode_reference(receipt).hex(), flush=True); input()"
        )
        lent, pipe = loans.OutputLoans(Memory()), subprocess.PIPE
        with subprocess.Popen([sys.executable, "-Pc", program], stdin=pipe, stdout=pipe) as caller:
            assert self.ask(lent, bytes.fromhex(caller.stdout.readline().decode()))
            lent.collect()
            assert len(lent) == 1
            caller.kill()
        eventually(lambda: lent.collect() or not lent, "the loan to end")
