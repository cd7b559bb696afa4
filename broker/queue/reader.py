"""Takes entries from a model's queues without ever blocking the loop that owns it."""

import logging
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import redis

from ...core import wire
from .. import lua
from ..connection.client import RETRY_PAUSE_S, RedisClient
from ..connection.topology import is_outage
from ..keys import GROUP
from .delivery import RankedQueue

log = logging.getLogger(__name__)

#: The queue, the entry's id, and its fields as a flat list.
Entry: TypeAlias = tuple[str, bytes, list[bytes]]
#: A field that is added to the entries that were pending already when the reader connected.
REPLAYED = b"replayed"

_TURNS = lua.Script("turns")
_OPEN_TURNS = lua.Script("open_turns")
#: What scripts/turns.lua says if it must be called again.
_CUT_SHORT = 2
#: A read blocks for less than this. If it has no reply by then, its connection has died silently.
_REPLY_OVERDUE_S = 15.0


class QueueReader:
    """`listen` sends a blocking read, whose answer makes `read_socket` readable for `collect`.

    Redis faults are not raised. The reader pauses, reconnects, and returns all that is pending
    for it: that may have been in a reply that was lost, or Redis may have lost its commit.
    """

    def __init__(
        self,
        broker: RedisClient,
        queues: Sequence[str],
        name: str,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """`name` is the consumer's. `weights` are the tenants', for scripts/turns.lua."""
        self._broker = broker
        self._queues = queues
        self._name = name
        self._weights = weights or {}
        self._connection = broker.dedicated_connection(queues[0])
        #: The connection's id, for CLIENT UNBLOCK. None if the server does not allow that.
        self._client_id: int | None = None
        self._connected = False
        #: The current outage has been logged.
        self._failing = False
        #: While a read is under way, the socket on which its answer will come.
        self.read_socket: int | None = None
        #: When to call `listen` again, on the monotonic clock.
        self.due_s = 0.0

    def patience_s(self) -> float:
        """How long the loop may sleep before it calls `listen` again."""
        return max(0.0, self.due_s - time.monotonic())

    def listen(self, queues: Sequence[str], count: int, block_s: float) -> list[Entry]:
        """Ask for up to `count` entries from each queue, for a later `collect`.

        Returns entries only if a new connection found some pending, or the open read was overdue.
        """
        if self.read_socket is not None:
            # If it was never answered, collecting ends in a time-out.
            return [] if self.patience_s() else self.collect()
        return self._send(
            self._read_command(queues, ">", "COUNT", count, "BLOCK", round(block_s * 1000))
        )

    def take(self, queues: Sequence[str], count: int) -> list[Entry]:
        """Up to `count` of the entries that each queue has now."""
        return self._send(self._read_command(queues, ">", "COUNT", count)) + self.collect()

    def take_in_order(self, allowances: Mapping[str, int]) -> list[Entry]:
        """Read the queues in order. Each one's allowance includes what those before it gave."""
        command = lua.TAKE.by_hash(list(allowances), (self._name, *allowances.values()))
        return self._send(command) + self.collect()

    def take_turns(
        self, allowances: Mapping[RankedQueue, int], passed_over: Collection[str] | None = None
    ) -> tuple[list[Entry], bool]:
        """As `take_in_order`, with tenants taking turns. Returns the entries, and whether any
        tenant's request may still be waiting.

        If some tenants are `passed_over`, each of the others has one turn at most.
        """
        ranks = [queue.rank for queue in allowances]
        plan = [*allowances.values()], ranks, passed_over is not None and [*passed_over]
        arguments = self._name, int(bool(self._weights)), wire.pack(plan)
        command = _TURNS.by_hash([queue.key for queue in allowances], arguments)
        while True:
            stranded = self._send(command)
            if (reply := self._reply()) is None:
                return stranded, True
            status, found = reply
            if status != _CUT_SHORT:
                return _entries(found), bool(status)

    def collect(self) -> list[Entry]:
        return _entries(self._reply())

    def withdraw(self) -> list[Entry]:
        """End the read, so that new entries go to a consumer that has time for them."""
        try:
            # The read may still be on its way to Redis, and then there is nothing to unblock yet.
            while (
                self.read_socket is not None and self._client_id is not None and self.patience_s()
            ):
                if self._unblock(self._client_id) or self._connection.can_read(0.001):
                    return self.collect()
        except redis.RedisError as error:
            if is_outage(error):
                self._fail(error)
            else:
                self._client_id = None  # Some hosted servers forbid it. That costs only fairness.
        return []

    def close(self) -> None:
        self._connection.disconnect()
        self._connected, self.read_socket = False, None

    def _unblock(self, client_id: int) -> bool:
        """Make Redis answer the open read now. False if that read is not waiting for entries.

        A planned failover pauses writes, which include that read, and Redis 7.0 crashes if it is
        told to unblock a paused client. So an empty script goes first: it waits out any such pause.
        """
        wait_out_pause, unblock = ("EVAL", "", 0), ("CLIENT", "UNBLOCK", client_id)
        node = self._connection.node
        return bool(self._broker.pool.call_back_to_back(node, wait_out_pause, unblock))

    def _reply(self) -> Any:
        """Wait for the reply to the open read. None if there is no such read, or it has failed."""
        if self.read_socket is None:
            return None
        self.read_socket, self.due_s = None, 0.0
        try:
            return self._connection.read()
        except redis.RedisError as error:
            self._fail(error)
            return None

    def _send(self, command: lua.Command) -> list[Entry]:
        """Send a read, unless one is open or the reader is pausing after a fault.

        If it has to connect first and finds entries pending, it returns those and sends nothing.
        """
        if self.read_socket is not None or time.monotonic() < self.due_s:
            return []
        try:
            self._broker.refresh_clock()
            if not self._connected and (stranded := self._connect()):
                return stranded
            self._connection.send(command)
            self.read_socket, self.due_s = (
                self._connection.fileno(),
                time.monotonic() + _REPLY_OVERDUE_S,
            )
        except redis.RedisError as error:
            self._fail(error)
        return []

    def _read_command(
        self, queues: Sequence[str], position: str, *options: str | int
    ) -> lua.Command:
        streams = (*queues, *[position] * len(queues))
        return ("XREADGROUP", "GROUP", GROUP, self._name, *options, "STREAMS", *streams)

    def _connect(self) -> list[Entry]:
        """Prepare the queues and the connection. Returns what is pending for this consumer."""
        self._broker.run(lua.OPEN, self._queues)
        # These scripts are sent by hash and their replies read later, so Redis must know them.
        for script in (lua.TAKE, _TURNS, lua.COMMIT):
            self._connection.call(("SCRIPT", "LOAD", script.source))
        weights = [part for pair in self._weights.items() for part in pair]
        taken_streams = self._broker.run(_OPEN_TURNS, self._queues[:1], weights)
        try:
            self._client_id = self._connection.call(("CLIENT", "ID"))
        except redis.ResponseError:
            self._client_id = None
        queues = [*self._queues, *map(bytes.decode, taken_streams)]
        stranded = _entries(self._connection.call(self._read_command(queues, "0")))
        self._connected, self._failing = True, False
        return [(queue, entry, [*fields, REPLAYED, b"1"]) for queue, entry, fields in stranded]

    def _fail(self, error: redis.RedisError) -> None:
        if not self._failing:
            log.warning("cannot read %s, and will keep trying: %s", self._queues[-1], error)
        self.close()
        self._failing, self.due_s = True, time.monotonic() + RETRY_PAUSE_S


def _entries(reply: Any) -> list[Entry]:
    return [
        (queue, entry_id, fields or [])
        for raw_queue, found in reply or ()
        for queue in [raw_queue.decode()]
        for entry_id, fields in found
    ]
