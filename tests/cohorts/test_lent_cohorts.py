"""Requests that are large only together share one entry, and one block of memory each way."""

import os
import signal

import numpy as np
import pytest

from batchline import InvalidRequest, ModelError
from batchline.core import wire
from batchline.core.tensor import LARGE_BYTES, to_array
from batchline.transport.arena import ArenaAddress, Reference
from support import eventually
from support.models import ensemble, model, native, step
from support.probe import CRASH, RAISE, REFUSE, block
from support.together import Together, outcomes, values

from .probes import FACTORS as PROBE_FACTORS
from .probes import PROBES, take_dead_letter
from .test_lent_outputs import TEXT, TRITON_DOUBLE

pytestmark = pytest.mark.usefixtures("nothing_is_left")

MODELS = PROBES | {
    "triton": TRITON_DOUBLE,
    "triton_chain": ensemble(step("triton", "X", "M"), step("triton", "M", "Y")),
    "text": (model(dynamic_batching={}, **TEXT), native('return {"Y": inputs["X"][:, ::-1]}')),
    "text_chain": ensemble(step("text", "X", "M"), step("text", "M", "Y"), **TEXT),
    "widen": (model(dynamic_batching={}), native('return {"Y": inputs["X"].repeat(2**16, 1)}')),
    "shy": (
        model(dynamic_batching={}),
        native("""
        if (inputs["X"] < 0).any() and not hasattr(self, "has_refused"):
            self.has_refused = True
            raise batchline.Retry(after=0.2)
        return {"Y": inputs["X"] * 2}
        """),
    ),
}
FACTORS = PROBE_FACTORS | {"triton": 2, "triton_chain": 4}


def inputs(*numbers):
    """Each begins with its number, and is just too small to be lent alone."""
    ramp = np.arange(wire.LENT_BYTES // 4 - 1, dtype=np.int32)[np.newaxis]
    return [ramp * 8 + number for number in numbers]


def are_right(found, xs, factor):
    return all(np.array_equal(r["Y"], x * factor) for r, x in zip(found, xs, strict=True))


def begin(together, name, xs=None):
    """From now on, the client expects such outputs."""
    xs = xs or inputs(0, 1)
    eventually(lambda: together.ask(name, xs) and together.references() == [True], "a reference")


@pytest.mark.parametrize("name", FACTORS)
@pytest.mark.parametrize("count", [2, 8])
def test_each_member_gets_its_own_output(together, inbox, name, count):
    begin(together, name)
    inbox.references()
    xs = inputs(*range(count))
    assert are_right(together.ask(name, xs), xs, FACTORS[name])
    assert (together.sizes(), together.references()) == ([count], [True])
    assert set(inbox.references()) == {True}


@pytest.mark.parametrize("name", ["text", "text_chain"])
def test_texts_of_unequal_lengths(together, inbox, name):
    xs = [np.array([[os.urandom(5000 + n), b""]], object) for n in range(6)]
    begin(together, name, xs)
    inbox.references()
    found = [response["Y"].tolist() for response in together.ask(name, xs)]
    assert found == [(x[:, ::-1] if name == "text" else x).tolist() for x in xs]
    assert (together.references(), inbox.references()) == ([True], [True])


def test_a_long_cohort_is_cut_by_its_inputs_or_by_the_outputs_that_are_expected(together):
    begin(together, "wide")
    together.ask("wide", [np.zeros((1, LARGE_BYTES // 4 - 1), np.int32)] * 10)
    assert together.sizes() == [8, 2]
    eventually(lambda: together.ask("widen", [[[1]]] * 3) and together.sizes() == [1, 1, 1])


@pytest.mark.parametrize("name", PROBES)
def test_bad_members_fail_alone(together, name):
    begin(together, name)
    k = FACTORS[name]
    found = together.ask(name, inputs(1, RAISE, 3, 4, REFUSE, 6))
    assert values(found) == [k, ModelError, 3 * k, 4 * k, InvalidRequest, 6 * k]
    assert together.references() == [True]


@pytest.mark.parametrize("name", ["wide", "chain"])
def test_the_block_is_kept_for_as_long_as_any_member_waits(served, together, gate, name):
    begin(together, name)
    block(served.client, gate, "wide")
    xs = inputs(0, 1, 2, 3)
    *left, waiting = together.send(name, xs)
    for future in left:
        future.cancel()
    others = inputs(4, 5, 6, 7)  # These would take the block if it were free.
    later = together.send(name, others)
    gate.open()
    assert are_right(outcomes([waiting, *later]), [xs[3], *others], FACTORS[name])


@pytest.mark.parametrize("name", ["wide", "chain", "text"])
def test_the_bytes_follow_a_reference_that_cannot_be_opened(together, monkeypatch, name):
    """As if the caller's memory were hidden from its consumers."""
    xs = inputs(1, 2, 3)
    if name == "text":
        xs = [np.array([[x.tobytes()]], object) for x in xs]
    begin(together, name, xs)
    fields = Reference.fields

    def elsewhere(reference):
        address, *block = fields(reference)
        return ArenaAddress(address.name + "0", address.pid, address.descriptor), *block

    monkeypatch.setattr(Reference, "fields", elsewhere)
    assert are_right(together.ask(name, xs), xs, FACTORS.get(name, 1))
    eventually(lambda: together.references() == [True, False, False, False])


def test_an_instance_is_killed_after_it_has_answered_some_members(together, gate, calls):
    begin(together, "narrow")
    options = {n: {"request_id": f"r{n}", "parameters": calls.parameters} for n in range(6)}
    options[2]["parameters"] = calls.parameters | gate.parameters
    futures = together.send("narrow", xs := inputs(*range(6)), options)
    assert together.references() == [True]
    pid = gate.entered()
    outcomes(futures[:2])
    os.kill(pid, signal.SIGKILL)
    gate.open()
    assert are_right(outcomes(futures), xs, 2)
    assert sorted(calls.ids()) == ["r0", "r1", "r2", "r2", "r3", "r4", "r5"]


@pytest.mark.parametrize("name", ["wide", "chain"])
def test_a_member_that_kills_has_a_dead_letter_with_its_own_bytes(served, together, name):
    begin(together, name)
    found = together.ask(name, xs := inputs(1, CRASH, 3))
    assert together.references() == [True]
    assert values(found) == [FACTORS[name], ModelError, 3 * FACTORS[name]]
    letter = take_dead_letter(served, name)
    assert (letter.receipt, to_array(letter.inputs["X"]).tolist()) == (None, xs[1].tolist())


def test_members_that_are_postponed_keep_their_inputs(together):
    begin(together, "shy")
    xs = inputs(-10, 2, 3)
    assert are_right(found := together.ask("shy", xs), xs, 2)
    assert found[0].cost.queue_seconds > 0.1
    assert together.references() == [True]


@pytest.mark.parametrize("name", ["wide", "chain"])
def test_members_are_sent_again_if_their_output_went_with_its_process(site, inbox, name):
    site.write(**PROBES)
    roles = [site.worker("--lease=1").ready(), site.coordinator("--lease=1").ready()]
    with Together(site.url) as together:
        begin(together, name)
        inbox.references()
        with inbox.stalled():
            futures = together.start_all(name, xs := inputs(1, 2))
            eventually(lambda: inbox.payloads, "the response")
            for role in roles:
                role.kill()
            together.forget_arenas(name)
            site.worker(), site.coordinator()
        assert are_right(outcomes(futures), xs, FACTORS[name])
        assert inbox.references() == [True, False, False]
