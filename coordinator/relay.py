"""Sends a stateful model's steps through its queue in Redis, as a client would.

Redis knows which instance holds a sequence, and keeps its requests in order, whichever
coordinators and clients they come from.
"""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping

import redis

from ..broker import lua, routing
from ..broker.connection import Broker
from ..broker.notices import ack_text, follow
from ..broker.routing import Admission
from ..core import wire
from ..core.errors import BatchlineError, Unavailable
from ..core.messages import REPLY_INBOX, Result, failure
from .context import Run
from .router import Routed


class Relay:
    def __init__(
        self, broker: Broker, model: str, coordinator: str, wake: Callable[[], None]
    ) -> None:
        self._broker, self._coordinator, self._wake = broker, coordinator, wake
        self._keys, self._reply = broker.model_keys(model), REPLY_INBOX + coordinator
        #: For the owner to take: each step's id, and a result of it.
        self.results: deque[tuple[int, Result]] = deque()
        follow(broker, self._keys.inbox(self._reply), self._receive, trim=True)

    def key(self, step_id: int) -> str:
        return f"{self._coordinator}.{step_id}"

    def send(self, steps: list[Routed[Run]]) -> None:
        """Not repeated on a fault, which could apply a step twice."""
        for step in steps:
            config = step.owner.step.config
            request = dataclasses.replace(
                step.request, key=self.key(step.id), reply=self._reply, version=step.version
            )
            if (deadline_s := step.owner.context.root.deadline_s) is not None:
                request.timeout = max(1e-3, deadline_s - self._broker.now())
            try:
                arguments = routing.admit_arguments([Admission.of(self._keys, config, request, 1)])
                [verdict] = self._broker.run(lua.ADMIT, self._keys.anchor, arguments)
                if type(verdict) is int:
                    raise routing.refusal(config.name, verdict)
            except BatchlineError as error:
                self._put(step.id, failure(error))
            except redis.RedisError as error:
                self._put(step.id, failure(Unavailable(f"{config}: cannot use Redis: {error}")))

    def acknowledge(self, counts: Mapping[int, int]) -> None:
        text = ack_text((self.key(step_id), count) for step_id, count in counts.items())
        with contextlib.suppress(redis.RedisError):  # The next heartbeat repeats it.
            self._broker.run(lua.NOTIFY, self._keys.anchor, ("ack", text))

    def _receive(self, fields: list[bytes]) -> None:
        for payload in fields[1::2]:
            key, _, result = wire.decode_response(payload)
            self._put(int(key.rpartition(".")[2]), result)

    def _put(self, step_id: int, result: Result) -> None:
        self.results.append((step_id, result))
        self._wake()
