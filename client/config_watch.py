"""Keeps a model's configuration current, and holds requests in line while it is being read."""

import asyncio
import contextlib
import copy
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, TypeVarTuple

from ..broker.fleet.registry import RESTORATION_S
from ..broker.queue.producer import QueueProducer
from ..core.errors import BatchlineError, InvalidRequest, NotFound, Unsupported
from ..core.names import suggest
from ..core.normalize import Normalizer
from .payloads import Payloads

log = logging.getLogger(__name__)

Arguments = TypeVarTuple("Arguments")

#: A configuration this old is fetched again, and is still used for as long again meanwhile.
_MAX_AGE_S = 2.0


class _WaitingCall(NamedTuple):
    send: Callable[..., None]
    refuse: Callable[..., None]
    arguments: tuple[object, ...]
    must_exist: bool


class ConfigWatch:
    """Owns one model's configuration as a client knows it, and refreshes `payloads` with it.

    `is_awaited` says whether any request waits for the model. If so, and the model is unloaded
    with nobody left to finish its queue, `on_unloaded` is called.
    """

    def __init__(
        self,
        producer: QueueProducer,
        is_awaited: Callable[[], bool],
        on_unloaded: Callable[[BatchlineError], None],
        payloads: Payloads,
    ) -> None:
        self._producer, self._model = producer, producer.keys.model
        self._is_awaited, self._on_unloaded = is_awaited, on_unloaded
        self._payloads = payloads
        #: None while the model is not known to be registered.
        self.normalizer: Normalizer | None = None
        self._refresh_after_s = self._unusable_after_s = 0.0
        self._unserved_since_s: float | None = None
        self._fetch: asyncio.Task[BatchlineError | None] | None = None
        self._line: deque[_WaitingCall] = deque()
        self._line_task: asyncio.Task[None] | None = None
        self._has_warned = False

    def when_known(
        self,
        send: Callable[[*Arguments], None],
        refuse: Callable[[Exception, *Arguments], None],
        *arguments: *Arguments,
        must_exist: bool = True,
    ) -> None:
        """Call `send`, which checks a request and sends it, once the configuration is known.
        Callers keep their order.

        If `send` finds fault with the request, it is called again with a fresh configuration, and
        what it raises then goes to `refuse`. With `must_exist`, an unregistered model is refused.
        """
        if self._line or not self._try_with_cached(send, arguments):
            self._line.append(_WaitingCall(send, refuse, arguments, must_exist))
            if len(self._line) == 1:
                self._line_task = asyncio.create_task(self._serve_line())

    def note_response(self) -> None:
        """Somebody is still serving the model, even if Redis shows no request of it as held."""
        self._unserved_since_s = None

    def keep_fresh(self) -> None:
        """Fetch the configuration in the background, if that is due."""
        if time.monotonic() > self._refresh_after_s:
            self._start_fetch()

    async def refresh_if_due(self) -> None:
        if time.monotonic() > self._refresh_after_s:
            await self.refresh()

    async def refresh(self) -> None:
        if error := await asyncio.shield(self._start_fetch()):
            raise copy.copy(error)

    async def warn_if_unregistered(self, remark: str) -> None:
        """Log once that the model is unknown. That is allowed, but its name may be misspelt."""
        if self.normalizer is None and not self._has_warned:
            self._has_warned = True
            warning = f"there is no model {self._model!r} yet, {remark}"
            with contextlib.suppress(BatchlineError):  # A hint must not fail the caller's work.
                warning += f"; {suggest(self._model, await self._producer.model_names())}"
            log.warning("%s", warning)

    async def close(self) -> None:
        for task in (self._line_task, self._fetch):
            if task is not None:
                await task

    def _try_with_cached(self, send: Callable[..., None], arguments: tuple[object, ...]) -> bool:
        """Call `send` if the cached configuration is usable. False if a fresh one is needed."""
        if self.normalizer is None:
            return False
        if (now_s := time.monotonic()) > self._refresh_after_s:
            self._start_fetch()
            if now_s > self._unusable_after_s:
                return False  # The channel has been idle, and the model may have gone meanwhile.
        try:
            send(*arguments)
        except (InvalidRequest, NotFound, Unsupported):
            return False  # The request may fit a newer configuration.
        return True

    async def _serve_line(self) -> None:
        while self._line:
            send, refuse, arguments, must_exist = self._line[0]
            try:
                if not self._try_with_cached(send, arguments):
                    await self.refresh()
                    if must_exist and self.normalizer is None:
                        hint = suggest(self._model, await self._producer.model_names())
                        raise NotFound(f"there is no model {self._model!r}; {hint}")
                    send(*arguments)
            except Exception as error:
                refuse(error, *arguments)
            self._line.popleft()

    def _start_fetch(self) -> "asyncio.Task[BatchlineError | None]":
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._fetch_config())
        return self._fetch

    async def _fetch_config(self) -> BatchlineError | None:
        """Returns any error, because there may be nobody to raise it to."""
        try:
            config = await self._producer.config()
            await self._check_for_unload(config is None)
            if config is not None:
                await self._payloads.refresh()
        except BatchlineError as error:
            return error
        self._refresh_after_s = time.monotonic() + _MAX_AGE_S
        self._unusable_after_s = self._refresh_after_s + _MAX_AGE_S
        if config is None:
            self.normalizer = None
        elif self.normalizer is None or self.normalizer.config != config:
            self.normalizer = Normalizer(config)
        return None

    async def _check_for_unload(self, is_unregistered: bool) -> None:
        """Call `on_unloaded` once callers have waited too long for a model that is gone.

        It must stay unregistered, with no request held by a consumer, for `RESTORATION_S`: the time
        that workers get to register their models again after Redis has lost its data.
        """
        if not (is_unregistered and self._is_awaited()) or await self._producer.is_being_served():
            self._unserved_since_s = None
        elif self._unserved_since_s is None:
            self._unserved_since_s = time.monotonic()
        elif time.monotonic() - self._unserved_since_s > RESTORATION_S:
            unloaded = f"model {self._model!r} was unloaded before it could answer"
            self._on_unloaded(NotFound(unloaded))
