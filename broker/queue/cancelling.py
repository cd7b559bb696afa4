"""Cancels jobs for an operator, whether or not their model is registered."""

import contextlib
from collections.abc import Iterator

from ...core import wire
from ...core.messages import Request
from ...core.names import brief
from .. import lua
from ..connection.client import RedisClient, as_dict
from ..keys import ModelKeys, job_key
from .backlog import list_queues
from .set_records import CANCEL_SET

#: Entries hold their tensors, so only a few are read at a time.
_PAGE = 8


def has_job(broker: RedisClient, model: str, request_id: str) -> bool:
    return bool(broker.call("EXISTS", broker.model_keys(model).job(job_key(request_id))))


def has_had_work(broker: RedisClient, model: str) -> bool:
    """Whether the model ever had a queue, and so may have jobs even if it is gone."""
    return bool(broker.call("EXISTS", broker.model_keys(model).queues))


def cancel_one(broker: RedisClient, model: str, request_id: str, retention: str) -> bool:
    """Cancel a job. False if it had ended already."""
    return _cancel(broker, broker.model_keys(model), job_key(request_id), request_id, retention)


def cancel_all(broker: RedisClient, model: str, retention: str) -> int:
    """Returns how many jobs this has ended. Requests whose callers wait are left alone."""
    keys = broker.model_keys(model)
    # A job stays in its index while it moves between queues, but some jobs are in no index.
    count = _cancel_indexed(broker, keys, retention)
    queues = list_queues(broker, keys)
    jobs = (job for queue in queues for job in _jobs_in(broker, keys, queue))
    return count + sum(_cancel(broker, keys, job.key, job.id, retention) for job in jobs)


def _cancel_indexed(broker: RedisClient, keys: ModelKeys, retention: str) -> int:
    message = f"model {keys.model!r}: all of its jobs were cancelled"
    total, has_more = 0, True
    until_us = b""  # The first call sets this cut-off, and jobs submitted after it are spared.
    while has_more:
        arguments = (retention, "", message, "", until_us)
        count, until_us, has_more = broker.run(CANCEL_SET, keys.anchor, arguments)
        total += count
    return total


def _cancel(
    broker: RedisClient, keys: ModelKeys, key: str, request_id: str, retention: str
) -> bool:
    message = f"model {keys.model!r}: the job {brief(request_id)} was cancelled"
    return bool(broker.run(lua.CANCEL_JOB, keys.anchor, (key, message, retention)))


def _jobs_in(
    broker: RedisClient, keys: ModelKeys, stream: str, *, is_parked: bool = False
) -> Iterator[Request]:
    """The jobs in a queue, and those parked behind its sequences' requests.

    It stops at the entry that was last when it began, or busy producers could keep it going.
    """
    last = broker.call("XREVRANGE", stream, "+", "-", "COUNT", 1)
    start = b"-"
    while last and (entries := broker.call("XRANGE", stream, start, last[0][0], "COUNT", _PAGE)):
        start = b"(" + entries[-1][0]
        for fields in (as_dict(flat) for _, flat in entries):
            if not is_parked and (sequence := fields.get(b"sequence")):
                yield from _jobs_in(broker, keys, keys.parked(sequence.decode()), is_parked=True)
            with contextlib.suppress(wire.MalformedRequest):
                if (request := wire.decode_request(fields.get(b"request", b""))).is_job:
                    yield request
