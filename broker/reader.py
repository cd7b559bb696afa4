"""Takes entries from a model's queues without ever blocking the loop that owns it."""

import logging
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import hiredis
import redis

from . import lua
from .connection import RETRY_PAUSE_S, Broker
from .keys import GROUP, ModelKeys

log = logging.getLogger(__name__)

#: The queue, the entry's id, and its fields as a flat list.
Entry: TypeAlias = tuple[str, bytes, list[bytes]]

_BLOCK_MS = 5000
#: After this long, either the answer is there or the connection has died without a word.
_SILENCE_S = 15.0


class QueueReader:
    """`listen` sends a blocking read, whose answer makes `fileno` readable for `collect`.

    Redis faults are not raised. The reader pauses, reconnects, and picks up whatever Redis had
    given it in a reply that was lost.
    """

    def __init__(self, broker: Broker, keys: ModelKeys, queues: Sequence[str], name: str) -> None:
        self._broker, self._keys, self._queues, self._name = broker, keys, queues, name
        self._connection = broker.dedicated_connection()
        self._client_id: int | None = None
        self._connected = False
        self._failing = False
        self._due_s = 0.0
        #: The entries that were handed out. Their owner removes each when it is done with it.
        self.held: set[tuple[str, bytes]] = set()
        self.listening = False
        #: The count of the latest read.
        self.asked = 0

    def fileno(self) -> int:
        return int(self._connection._get_socket().fileno())

    def patience_s(self) -> float:
        """How long the loop may sleep before it calls `listen` again."""
        return max(0.0, self._due_s - time.monotonic())

    def listen(self, count: int) -> list[Entry]:
        """Ask for up to `count` entries a queue. Returns only what turned up unasked."""
        if self.listening and not self.patience_s():
            return self.collect()  # If it was never answered, this ends in a time-out.
        return [] if self.listening else self._send(count, "BLOCK", _BLOCK_MS)

    def take(self, count: int) -> list[Entry]:
        """What is there now, if no read is under way."""
        return [] if self.listening else self._send(count) + self.collect()

    def collect(self) -> list[Entry]:
        if not self.listening:
            return []
        self.listening, self._due_s = False, 0.0
        try:
            return self._hold(self._connection.read_response())
        except redis.RedisError as error:
            self._fail(error)
            return []

    def withdraw(self) -> list[Entry]:
        """End the read, so that new entries go to a consumer that has time for them."""
        try:
            # The read may still be on its way to Redis, and then there is nothing to unblock yet.
            while self.listening and self._client_id is not None and self.patience_s():
                if self._broker.call("CLIENT", "UNBLOCK", self._client_id):
                    return self.collect()
                if self._connection.can_read(0.001):
                    return self.collect()
        except redis.ResponseError:
            self._client_id = None  # Some hosted servers forbid it. That costs only fairness.
        except redis.RedisError as error:
            self._fail(error)
        return []

    def close(self) -> None:
        self._connection.disconnect()
        self._connected = self.listening = False

    def _send(self, count: int, *options: str | int) -> list[Entry]:
        if self.patience_s():
            return []
        try:
            self._broker.refresh_clock()
            if not self._connected and (stranded := self._connect()):
                return stranded
            self._read(">", "COUNT", count, *options)
            self.listening, self.asked = True, count
            self._due_s = time.monotonic() + _SILENCE_S
        except redis.RedisError as error:
            self._fail(error)
        return []

    def _read(self, position: str, *options: str | int) -> None:
        streams = (*self._queues, *[position] * len(self._queues))
        command = ("XREADGROUP", "GROUP", GROUP, self._name, *options, "STREAMS", *streams)
        self._connection.send_packed_command([hiredis.pack_command(command)], check_health=False)

    def _connect(self) -> list[Entry]:
        self._broker.run(lua.OPEN, (self._keys.queues, *self._queues))
        self._connection.send_command("CLIENT", "ID")
        try:
            self._client_id = self._connection.read_response()
        except redis.ResponseError:
            self._client_id = None
        self._read("0")
        stranded = self._hold(self._connection.read_response())
        self._connected, self._failing = True, False
        return stranded

    def _hold(self, reply: Any) -> list[Entry]:
        entries = []
        for raw_queue, found in reply or ():
            queue = raw_queue.decode()
            for entry_id, fields in found:
                if (queue, entry_id) not in self.held:
                    self.held.add((queue, entry_id))
                    entries.append((queue, entry_id, fields or []))
        return entries

    def _fail(self, error: redis.RedisError) -> None:
        if not self._failing:
            log.warning("cannot read %s, and will keep trying: %s", self._keys.intake, error)
        self.close()
        self._failing, self._due_s = True, time.monotonic() + RETRY_PAUSE_S
