"""The short version of `make chaos`."""

import functools

import pytest

from .checker import count_forms
from .fleet import LEASE_S, MODELS, Fleet
from .run import run

# One of each mechanism. The long run has every kind of fault, three times or more, one at a time.
SHORT = [
    "kill instance",
    "stall worker + stall coordinator",
    "kill redis",
    "kill coordinator + kill gateway",
    "kill worker",
    "disconnect redis",
]

run_briefly = functools.partial(run, seed=1, brief=True)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


def test_rolling_every_worker_and_coordinator_fails_no_request(fleet):
    calls, _, found, excused = run_briefly(fleet, ["roll worker + roll coordinator"] * 2)
    assert [call for call in calls if call.ending != "ok"] == []
    assert (any(found.values()), excused) == (False, 0)


def test_no_promise_is_broken(fleet):
    calls, _, found, _ = run_briefly(fleet, SHORT)
    assert {kind: offenders[:3] for kind, offenders in found.items() if offenders} == {}
    assert {call.model for call in calls if call.ending == "ok"} >= MODELS.keys()
    forms = {"shared entries", "shared entries by reference", "requests by reference"}
    assert count_forms(fleet.directory).keys() >= forms


def test_without_the_ownership_check_the_checker_finds_second_answers(tmp_path):
    """The roles work on while their leases lapse, so others answer the same requests."""
    with Fleet(tmp_path, without=["ownership-check"], pause_seed=1, features=()) as fleet:
        verdicts = (run_briefly(fleet, ["pause lease threads"]) for _ in range(5))
        assert any(verdict.found["answered twice"] for verdict in verdicts)
    pauses = fleet.pauses.taken()
    assert {pause.thread for pause in pauses if pause.seconds > LEASE_S} == {"lease"}
    assert "instance" in {pause.role for pause in pauses}
