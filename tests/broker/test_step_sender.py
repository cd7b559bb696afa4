"""A coordinator queues the stateful steps that are ready in one call, and each has its own fate."""

from types import SimpleNamespace

import numpy as np
import pytest

from batchline import InvalidRequest, Unavailable
from batchline.broker.queue import step_sender
from batchline.broker.queue.step_sender import QueuedStep, StepSender, split_steps
from batchline.core import wire
from batchline.core.tensor import LARGE_BYTES
from support.models import config_of, request_of

CONFIG = config_of(sequence_batching={})


def step_of(key, sequence, *, size=1, owned_us=2**52, is_ours=True):
    inputs = {"X": np.zeros((1, size), np.int32)}
    request = request_of(inputs, key, sequence_id=sequence, sequence_start=True)
    origin = SimpleNamespace(owned_us=owned_us, is_still_ours=lambda: is_ours)
    return QueuedStep(CONFIG, request, origin)


def calls_of(*steps):
    return ["".join(step.request.key for step in call) for call in split_steps(steps)]


def test_a_call_has_no_two_steps_of_a_sequence():
    assert calls_of(*map(step_of, "abcde", [1, "1", 1, 2, 1])) == ["ab", "cd", "e"]


def test_a_large_step_has_a_call_to_itself():
    large = step_of("L", 9, size=LARGE_BYTES)
    assert calls_of(step_of("a", 1), large, step_of("b", 2), step_of("c", 3)) == ["a", "L", "bc"]


@pytest.fixture(autouse=True)
def no_follower(monkeypatch):
    monkeypatch.setattr(step_sender, "follow", lambda *_, **__: None)  # Its thread never ends.


def queued_starts(site):
    entries = site.redis.xrange(site.keys("m").starts(None))
    return [wire.decode_request(fields[b"request"]).key for _, fields in entries]


def test_steps_share_a_call_and_only_those_in_doubt_are_checked_and_sent_again(site):
    results = {}
    sender = StepSender(site.broker, "m", "c", results.__setitem__)
    steps = [
        step_of("in-doubt", 1, owned_us=1),
        step_of("taken", 2, owned_us=1, is_ours=False),
        step_of("sure", 3, is_ours=False),
        step_of("also-sure", 4),
    ]
    sender.send(steps)
    assert queued_starts(site) == ["sure", "also-sure", "in-doubt"]
    assert {key: type(result.error) for key, result in results.items()} == {"taken": Unavailable}
    assert steps[0].origin.owned_us > 1


def test_a_step_in_doubt_is_queued_before_the_next_is_checked(site):
    """Or on a slow connection, the first check would be too old by the end of the last."""
    steps = [step_of(key, sequence, owned_us=1) for sequence, key in enumerate("abc", 1)]
    queued_at_checks = []
    for step in steps:
        step.origin.is_still_ours = lambda: not queued_at_checks.append(queued_starts(site))
    StepSender(site.broker, "m", "c", print).send(steps)
    assert queued_at_checks == [[], ["a"], ["a", "b"]]
    assert queued_starts(site) == ["a", "b", "c"]


def test_a_step_that_is_too_large_for_redis_fails_alone_and_no_sequence_is_lost(deploy, own_redis):
    site, results = deploy(own_redis("--proto-max-bulk-len", "1mb")), {}
    sender = StepSender(site.broker, "m", "c", results.__setitem__)
    steps = [step_of(key, sequence) for sequence, key in enumerate("abc", 1)]
    steps[1].request.parameters = {"text": "x" * 2**20}
    sender.send(steps)
    assert queued_starts(site) == ["a", "c"]
    assert {key: type(result.error) for key, result in results.items()} == {"b": InvalidRequest}

    following = step_of("after-b", 2)
    following.request.sequence_start = False
    sender.send([following])
    [(_, fields)] = site.redis.xrange(site.keys("m").retry)
    assert b"lost" not in fields
