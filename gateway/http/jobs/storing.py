"""Stores many jobs without waiting for room, and says of each whether Redis has it."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from ....broker.callbacks.hosts import check_callback
from ....broker.queue.set_records import hold_set
from ....client.channel import Channel
from ....client.job_options import JobOptions
from ....client.payloads import StoreOutage
from ....client.set_hold import SetHold
from ....client.submit import Submission
from ....core.errors import BatchlineError, Overloaded, Unavailable

#: How many jobs are sent to Redis before their replies are awaited.
_WINDOW_JOBS = 256
#: A set stays open this long for a caller that has jobs left to send again.
_REPEAT_HOLD_S = 60.0
#: All HTTP calls hold a set under this one name, so each call's hold replaces the previous one.
_HOLDER = "http"


class SubmitOutcome(NamedTuple):
    #: None if Redis was lost before it answered.
    is_stored: bool | None
    error: BatchlineError | None = None


async def prepare_channel(channel: Channel, options: JobOptions) -> None:
    """Fetch the configuration that a `Submission` needs, and do the checks that all jobs share.

    Raises `BatchlineError`.
    """
    await channel.config_watch.refresh()
    await channel.producer.check_durability()
    if options.callback is not None:
        await check_callback(channel.broker, options.callback)


async def store_many(
    channel: Channel,
    submissions: Sequence[Submission],
    options: JobOptions,
    tenant: str | None,
    hold_s: float,
) -> list[SubmitOutcome]:
    """Store the jobs. Their job set, if any, cannot end meanwhile, nor for `hold_s` afterwards."""
    repeat_hold_s = max(hold_s, _REPEAT_HOLD_S)
    async with SetHold(channel, options, tenant):
        # Take the long hold first, so that the set stays open for a repeated call if Redis is lost
        # or the caller hangs up. It is shortened below if nothing needs repeating.
        await _hold(channel, options, repeat_hold_s)
        outcomes = await _store(submissions)
        is_redis_away = any(each.is_stored is None for each in outcomes)
        if not is_redis_away:
            must_repeat = any(isinstance(each.error, Overloaded | Unavailable) for each in outcomes)
            with contextlib.suppress(Unavailable):  # The caller must still learn what was stored.
                await _hold(channel, options, repeat_hold_s if must_repeat else hold_s)
        return outcomes


async def _hold(channel: Channel, options: JobOptions, lasts_s: float) -> None:
    if name := options.job_set:
        await hold_set(
            channel.broker, channel.keys, name, channel.retention, holder=_HOLDER, lasts_s=lasts_s
        )


async def _store(submissions: Sequence[Submission]) -> list[SubmitOutcome]:
    outcomes: list[SubmitOutcome] = []
    for start in range(0, len(submissions), _WINDOW_JOBS):
        window = submissions[start : start + _WINDOW_JOBS]
        answers = [submission.send() for submission in window]
        await asyncio.gather(*answers, return_exceptions=True)
        outcomes += map(_outcome, window, answers)
        if any(isinstance(each.error, Unavailable) for each in outcomes[start:]):
            unsent = SubmitOutcome(
                False, Unavailable("it was not sent, since an earlier job met an outage")
            )
            return outcomes + [unsent] * (len(submissions) - len(outcomes))
    return outcomes


def _outcome(submission: Submission, answer: "asyncio.Future[str]") -> SubmitOutcome:
    try:
        submission.take_verdict(answer.result())
    except BatchlineError as error:
        is_in_doubt = isinstance(error, Unavailable) and not isinstance(error, StoreOutage)
        return SubmitOutcome(None if is_in_doubt else False, error)
    return SubmitOutcome(True)
