"""The short version of `make chaos`."""

from .run import run

# One of each mechanism. The long run has every kind of fault, three times or more.
SHORT = [
    "kill instance",
    "stall worker",
    "kill redis",
    "kill coordinator",
    "kill gateway",
    "kill worker",
    "stall coordinator",
    "disconnect redis",
]


def test_no_promise_is_broken(tmp_path):
    calls, _, found, _ = run(tmp_path, SHORT, seed=1)
    assert {kind: offenders[:3] for kind, offenders in found.items() if offenders} == {}
    assert len({call.model for call in calls if call.ending == "ok"}) == 7


def test_without_the_ownership_check_the_checker_finds_second_answers(tmp_path):
    faults = ["stall worker", "stall coordinator"]
    _, _, found, _ = run(tmp_path, faults, seed=1, checks_ownership=False)
    assert found["answered twice"]


def test_rolling_every_worker_and_coordinator_fails_no_request(tmp_path):
    calls, _, found, excused = run(tmp_path, ["roll worker", "roll coordinator"] * 2, seed=1)
    assert [call for call in calls if call.ending != "ok"] == []
    assert (any(found.values()), excused) == (False, 0)
