"""A client's dealings with one model: its configuration, the way in, and the inbox."""

import asyncio
import copy
import itertools
import secrets
import time
from typing import Any

from ..broker.keys import ModelKeys
from ..broker.producer import MAX_QUEUED_BYTES, MAX_QUEUED_REQUESTS, Admission, Producer
from ..core import wire
from ..core.errors import (
    BatchlineError,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
)
from ..core.messages import REPLY_INBOX, Request, Result
from ..core.names import suggest
from ..core.normalize import Normalizer
from .coalescer import Coalescer, settle
from .follower import Follower
from .requests import Inputs, build_request, encode
from .response import Response

_CONFIG_MAX_AGE_S = 2.0


class Channel:
    def __init__(self, producer: Producer, model: str) -> None:
        self.producer, self.model = producer, model
        self.keys = ModelKeys(producer.address.namespace, model)
        #: None while the model is not known to be registered.
        self.normalizer: Normalizer | None = None
        self._config_due_s = 0.0
        self._fetch: asyncio.Task[BatchlineError | None] | None = None

        self._name = secrets.token_hex(8)
        self._reply = REPLY_INBOX + self._name
        self.inbox_key = self.keys.inbox(self._reply)
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[Result]] = {}
        self._admissions: Coalescer[tuple[Admission, asyncio.Future[Any]]] = Coalescer(self._admit)
        self._inbox = Follower(
            producer,
            self.inbox_key,
            trim=True,
            needed=lambda: bool(self._waiting),
            on_values=self._deliver,
            on_outage=self._fail_all,
        )

    async def infer(self, inputs: Inputs, fields: dict[str, Any]) -> Response:
        key = f"{self._name}.{next(self._numbers)}"
        request = self.build_now(key, self._reply, inputs, fields)
        if request is None:
            request = await self.build_afresh(key, self._reply, inputs, fields)
            if self.normalizer is None:
                hint = suggest(self.model, await self.producer.model_names())
                raise NotFound(f"there is no model {self.model!r}; {hint}")
        admission = Admission(self.queue_for(request), encode(self.model, request))

        loop = asyncio.get_running_loop()
        future = self._waiting[key] = loop.create_future()
        timer = None
        if request.timeout is not None:
            timer = loop.call_later(request.timeout, self._expire, future, request.timeout)
        try:
            self.enqueue(admission, future)
            self._inbox.ensure_running()
            return Response(request.id, await future)
        finally:
            del self._waiting[key]
            if timer is not None:
                timer.cancel()

    def build_now(
        self, key: str, reply: str, inputs: Inputs, fields: dict[str, Any]
    ) -> Request | None:
        """The request, if it fits the configuration that we hold. Otherwise use `build_afresh`."""
        if self.normalizer is None:
            return None
        if time.monotonic() > self._config_due_s:
            self._start_fetch()
        try:
            return build_request(self.model, self.normalizer, key, reply, inputs, fields)
        except (InvalidRequest, NotFound):
            return None  # It may fit a newer one.

    async def build_afresh(
        self, key: str, reply: str, inputs: Inputs, fields: dict[str, Any]
    ) -> Request:
        await self.refresh()
        return build_request(self.model, self.normalizer, key, reply, inputs, fields)

    async def refresh(self) -> None:
        if error := await asyncio.shield(self._start_fetch()):
            raise copy.copy(error)

    def queue_for(self, request: Request) -> str:
        if request.version is None or self.normalizer is None or self.normalizer.config.is_ensemble:
            return self.keys.intake
        return self.keys.pinned(request.version)

    def enqueue(self, admission: Admission, future: "asyncio.Future[Any]") -> None:
        """A refusal is set on `future`. So is a job's digest, once that job is stored."""
        self._admissions.add((admission, future), len(admission.payload))

    async def close(self, error: BatchlineError) -> None:
        await self._admissions.flush()
        self._fail_all(error)
        await self._inbox.close()
        if self._fetch is not None:
            await self._fetch

    def _start_fetch(self) -> "asyncio.Task[BatchlineError | None]":
        if self._fetch is None or self._fetch.done():
            self._config_due_s = time.monotonic() + _CONFIG_MAX_AGE_S
            self._fetch = asyncio.create_task(self._fetch_config())
        return self._fetch

    async def _fetch_config(self) -> BatchlineError | None:
        """Returns its error, because there may be nobody to raise it to."""
        try:
            config = await self.producer.config(self.model)
        except BatchlineError as error:
            return error
        if config is None:
            self.normalizer = None
        elif self.normalizer is None or self.normalizer.config != config:
            self.normalizer = Normalizer(config)
        return None

    async def _admit(self, items: list[tuple[Admission, "asyncio.Future[Any]"]]) -> None:
        items = [item for item in items if not item[1].done()]
        if not items:
            return
        try:
            verdicts = await self.producer.admit(self.keys, [admission for admission, _ in items])
        except Exception as error:
            for _, future in items:
                settle(future, copy.copy(error))
            return
        for (admission, future), verdict in zip(items, verdicts, strict=True):
            if not verdict:
                settle(future, self._overloaded())
            elif admission.job:
                settle(future, admission.digest if verdict is True else verdict)

    def _deliver(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            key, _, result = wire.decode_response(payload)
            if (future := self._waiting.get(key)) and not future.done():
                future.set_result(result)

    def _expire(self, future: "asyncio.Future[Result]", timeout_s: float) -> None:
        settle(future, DeadlineExceeded(f"model {self.model!r}: no answer within {timeout_s:g} s"))

    def _fail_all(self, error: BatchlineError) -> None:
        for future in self._waiting.values():
            settle(future, copy.copy(error))

    def _overloaded(self) -> Overloaded:
        return Overloaded(
            f"model {self.model!r}: the queue is full "
            f"({MAX_QUEUED_REQUESTS:,} requests or {MAX_QUEUED_BYTES:,} bytes); try again later"
        )
