"""Takes the callbacks that are due from Redis, sends them, and records how that went."""

import asyncio
import contextlib
import logging
import random
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from ...broker.callbacks.claims import (
    MAX_ATTEMPTS_AT_ONCE,
    CallbackClaims,
    ClaimedCallback,
    Settlement,
    known_models,
)
from ...broker.connection.async_client import AsyncRedisClient
from ...core.callback_urls import AllowedHosts, CallbackUrl
from ...core.errors import BatchlineError, InvalidRequest
from ...processes.warner import Warner
from .posting import ATTEMPT_TIMEOUT_S, post
from .retries import ReceiverAnswer, judge
from .signing import Signer

log = logging.getLogger(__name__)

#: After this long, a callback whose attempt has not been recorded goes to another deliverer.
_CLAIM_S = ATTEMPT_TIMEOUT_S + 5.0
#: The bounds of the pause between polls for a model's callbacks. It doubles while none is due.
_SHORTEST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.5
#: A failed attempt keeps its place for this long, so that a receiver that refuses at once is not
#: hammered with its whole backlog.
_FAILURE_PAUSE_S = 1.0
#: How often the list of models is read again.
_SURVEY_S = 1.0


class Deliverer:
    """Delivers the callbacks of every model in the namespace, not only of this role's models."""

    def __init__(self, broker: AsyncRedisClient, hosts: AllowedHosts, signer: Signer) -> None:
        self._broker = broker
        self._hosts = hosts
        self._signer = signer
        self._tls = ssl.create_default_context()
        self._warner = Warner(log)

    async def run(self, stopping: asyncio.Event) -> None:
        """Returns once the attempts that are under way at `stopping` have been recorded."""
        outlets: dict[str, _Outlet] = {}
        async with asyncio.TaskGroup() as tasks:
            while not stopping.is_set():
                try:
                    models = await known_models(self._broker)
                except BatchlineError as error:
                    self._warner.warn(f"cannot list the models that may have callbacks: {error}")
                else:
                    for model in outlets.keys() - models:
                        outlets.pop(model).stop()
                    for model in models - outlets.keys():
                        claims = CallbackClaims(self._broker, model)
                        outlets[model] = _Outlet(model, claims, self._send)
                        tasks.create_task(outlets[model].run())
                await _wait(stopping, _SURVEY_S)
            for outlet in outlets.values():
                outlet.stop()

    async def _send(self, callback: ClaimedCallback) -> ReceiverAnswer | str:
        """Make one attempt. Returns the receiver's answer, or why there was none."""
        try:
            url = CallbackUrl.parse(callback.url)
            self._hosts.check(url)
        except InvalidRequest as error:  # It is tried again: another deliverer may list the host.
            return str(error)
        headers = self._signer.headers(callback.id, int(time.time()), callback.body)
        return await post(url, headers, callback.body, self._tls)


class _Outlet:
    """Owns the attempts that are under way for one model."""

    def __init__(
        self,
        model: str,
        claims: CallbackClaims,
        send: Callable[[ClaimedCallback], Awaitable[ReceiverAnswer | str]],
    ) -> None:
        self._model = model
        self._claims = claims
        self._send = send
        self._attempts: set[asyncio.Task[None]] = set()
        #: How many of the attempts are with each host, and each endpoint.
        self._busy: Counter[str] = Counter()
        self._unrecorded: list[Settlement] = []
        #: Cuts the pause in `run` short: there is an outcome to record, room to use, or a stop.
        self._woken = asyncio.Event()
        self._stopping = asyncio.Event()
        self._warner = Warner(log)

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()

    async def run(self) -> None:
        pause_s = _SHORTEST_PAUSE_S
        while self._attempts or not self._stopping.is_set():
            self._woken.clear()
            try:
                await self._record()
                has_begun = not self._stopping.is_set() and await self._begin_attempts()
            except Exception as error:  # Whatever went wrong, delivery must go on.
                self._warn(f"cannot be read or recorded: {error}")
                has_begun = False
            pause_s = _SHORTEST_PAUSE_S if has_begun else min(2 * pause_s, _LONGEST_PAUSE_S)
            await _wait(self._woken, pause_s)
        # If this fails, the claims lapse and the unrecorded callbacks are sent again.
        with contextlib.suppress(BatchlineError):
            await self._record()

    async def _record(self) -> None:
        # A copy, since attempts that end during the call append to the list.
        if settlements := self._unrecorded[:]:
            await self._claims.settle(settlements)
            del self._unrecorded[: len(settlements)]

    async def _begin_attempts(self) -> bool:
        """Claim due callbacks and start a task for each. Returns whether there were any."""
        if not await self._claims.has_waiting():
            return False
        room = MAX_ATTEMPTS_AT_ONCE - len(self._attempts)
        claimed = await self._claims.claim(room, self._busy, _CLAIM_S)
        for callback in claimed:
            self._busy.update(callback.receivers)
            self._attempts.add(asyncio.create_task(self._attempt(callback)))
        return bool(claimed)

    async def _attempt(self, callback: ClaimedCallback) -> None:
        try:
            settlement = judge(callback, await self._send(callback), random.random())
            self._unrecorded.append(settlement)
            if settlement.error:
                self._warn(f"fail, such as {callback.id}: {settlement.error}")
                self._woken.set()
                await _wait(self._stopping, _FAILURE_PAUSE_S)
        finally:
            self._busy -= Counter(callback.receivers)
            self._attempts -= {asyncio.current_task()}
            self._woken.set()

    def _warn(self, text: str) -> None:
        self._warner.warn(f"callbacks of model {self._model!r} {text}")


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
