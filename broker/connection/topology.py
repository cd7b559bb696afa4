"""Which server has a key: the only one, the master that Sentinels name, or a cluster's node.

redis-py's Sentinel and Cluster clients, with their retries off, repeat no write. But they look for
a new master only once a call has failed, so a call to a master that has gone silent waits out its
whole timeout, long after the failover. Here a thread watches, and cuts such calls off. Those
clients also send every command by redis-py's own path, which resp.py is there to avoid.
"""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import redis
from redis import exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from ..keys import RegistryKeys
from ..lua import Argument, Command
from .address import Address, Node
from .resp import BlockingConnection

log = logging.getLogger(__name__)

_POLL_S = 0.5
_LEAST_POLL_S = 0.1
_ANSWER_TIMEOUT_S = 2.0
_MAX_DETOURS = 100
_MIGRATION_PAUSE_S = 0.02
#: A cluster's replies to a command that it has not run, because the slot has moved or is moving.
_DETOURS = (exceptions.MovedError, exceptions.AskError, exceptions.TryAgainError)
_OUTAGES = (
    OSError,
    exceptions.ConnectionError,  # LOADING is one.
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    *_DETOURS,
)


class _SlotMap(NamedTuple):
    #: The first slot, the last slot, and their master.
    ranges: Sequence[tuple[int, int, Node]]
    #: Whom to ask next time, besides those in the URL.
    others: Sequence[Node] = ()
    epoch: int = 0


class Topology:
    """Owns the map from slots to masters. Safe to share between threads.

    Once the map is in use, a thread keeps it up to date, and calls `on_demotion` with each
    server that is no longer a master.
    """

    def __init__(self, address: Address, on_demotion: Callable[[Node], None]) -> None:
        if address.kind == "sentinel":  # The Sentinels are asked, and have a login of their own.
            address = dataclasses.replace(address, options=address.sentinel_options)
        self._address, self._on_demotion = address, on_demotion
        self._registry = RegistryKeys(address.namespace).models
        self._only = address.nodes[0] if address.kind in ("single", "unix") else None
        self._map = _SlotMap(())
        self._by_slot: dict[int, Node] = {}
        self._sources = list(address.nodes)
        self._connection: BlockingConnection | None = None
        self._lock = threading.Lock()
        self._doubted = threading.Event()
        self._closed: threading.Event | None = None

    def known(self, commands: Iterable[Command]) -> Node | None:
        """The commands' server, if finding it takes no IO. With no key, it is the registry's."""
        if self._only:
            return self._only
        by_slot, slot = self._by_slot, self._slot(commands)
        if slot not in by_slot:
            for first, last, node in self._map.ranges:
                if first <= slot <= last:
                    by_slot[slot] = node
        return by_slot.get(slot)

    def locate(self, commands: Sequence[Command]) -> Node:
        """The commands' server. Blocks if a Sentinel or the cluster has to be asked."""
        if not self._only and not self._map.ranges:
            self._start()
        if node := self.known(commands):
            return node
        raise exceptions.ClusterDownError(f"no node serves slot {self._slot(commands)}")

    def masters(self) -> list[Node]:
        if self._only:
            return [self._only]
        return sorted({node for *_, node in self._map.ranges or self._start().ranges})

    def detour(self, error: redis.RedisError, node: Node, detours: int) -> float | None:
        """Take note of a fault. If the command has not run and should go again: after how long."""
        if self._only:
            if isinstance(error, exceptions.MovedError):
                raise redis.ResponseError("it is a cluster's node; use a redis+cluster:// URL")
            return None
        if isinstance(error, exceptions.MovedError):
            self._by_slot[error.slot_id] = Node(error.host or node.host, error.port)
        if is_outage(error):
            self._doubted.set()
        # After MOVED the command goes to the slot's new owner. Scripts need all of a slot's keys in
        # one place, so ASK, like TRYAGAIN, means waiting for the move to end.
        if isinstance(error, _DETOURS):
            return min(detours, 1) * _MIGRATION_PAUSE_S if detours < _MAX_DETOURS else None
        return None

    def close(self) -> None:
        """Stop watching. A later call of `locate` starts afresh."""
        if self._closed is not None:
            self._closed.set()
            self._doubted.set()
        self._map, self._by_slot, self._closed = _SlotMap(()), {}, None

    def _slot(self, commands: Iterable[Command]) -> int:
        keys = (a for command in commands for a in command if _is_key(a))
        return slot_of(next(keys, self._registry))

    def _start(self) -> _SlotMap:
        with self._lock:
            if not self._map.ranges:
                try:
                    self._map = self._survey()
                finally:
                    self._hang_up()
            if self._closed is None:
                self._closed = closed = threading.Event()
                threading.Thread(
                    target=self._watch, args=(closed,), name="redis-topology", daemon=True
                ).start()
            return self._map

    def _watch(self, closed: threading.Event) -> None:
        while not closed.wait(_LEAST_POLL_S):
            doubted = self._doubted.wait(_POLL_S - _LEAST_POLL_S)
            self._doubted.clear()
            with self._lock, contextlib.suppress(redis.RedisError):  # Callers report outages.
                if doubted:  # The server that we ask may be cut off from the others.
                    self._sources.append(self._sources.pop(0))
                if not closed.is_set() and (slot_map := self._survey()) and not closed.is_set():
                    self._adopt(slot_map)
        with self._lock:
            self._hang_up()

    def _adopt(self, slot_map: _SlotMap) -> None:
        before, self._map = self._map, slot_map
        used = {node for *_, node in before.ranges}.union(list(self._by_slot.values()))
        self._by_slot = {}
        for node in used - {node for *_, node in slot_map.ranges}:
            log.info("Redis at %s:%d is no longer a master", *node)
            self._on_demotion(node)

    def _survey(self) -> _SlotMap:
        """The first answer that is not older than what is known; or else the newest."""
        maps, faults = [], []
        for source in list(self._sources):
            try:
                maps.append(self._ask(source))
                if maps[-1].epoch >= self._map.epoch:
                    break
            except redis.RedisError as error:
                faults.append(error)
            self._sources.append(self._sources.pop(0))
        if not maps:
            raise min(faults, key=is_outage)  # A refusal says more than a silence.
        slot_map = max(maps, key=lambda slot_map: slot_map.epoch)
        wanted = [*self._address.nodes, *slot_map.others]
        self._sources = list(dict.fromkeys([s for s in self._sources if s in wanted] + wanted))
        return slot_map

    def _ask(self, source: Node) -> _SlotMap:
        address = self._address
        if self._connection is None or self._connection.node != source:
            self._hang_up()
            self._connection = BlockingConnection(address, lambda: source, _ANSWER_TIMEOUT_S)
        call = self._connection.call
        if address.kind == "cluster":
            return _cluster_map(call(("CLUSTER", "SLOTS")), source)
        # The epoch first, so that it is never newer than the address that it goes with.
        about = call(("SENTINEL", "MASTER", address.service))
        epoch = int(about[about.index(b"config-epoch") + 1])
        if not (master := call(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service))):
            raise redis.ConnectionError(f"the Sentinel knows no master {address.service!r}")
        node = Node(master[0].decode(), int(master[1]))
        return _SlotMap([(0, REDIS_CLUSTER_HASH_SLOTS - 1, node)], epoch=epoch)

    def _hang_up(self) -> None:
        if self._connection is not None:
            self._connection.disconnect()


def is_outage(error: BaseException) -> bool:
    """Whether the fault is of a kind that a restart or a failover causes, and then cures."""
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return False
    return isinstance(error, _OUTAGES) or str(error).startswith(
        ("UNBLOCKED", "NOREPLICAS", "BUSY ")
    )


def slot_of(key: Argument) -> int:
    return key_slot(key if isinstance(key, bytes) else str(key).encode())


def _is_key(argument: object) -> bool:
    return isinstance(argument, str | bytes) and argument[:1] in ("{", b"{")


def _cluster_map(slots: list[Any], source: Node) -> _SlotMap:
    def node(host: bytes | None, port: int, *_: object) -> Node:
        return Node(host.decode() if host and host != b"?" else source.host, port)

    if not slots:
        raise exceptions.ClusterDownError("the cluster has no slots assigned")
    return _SlotMap(
        [(first, last, node(*master)) for first, last, master, *_ in slots],
        [node(*member) for _, _, *members in slots for member in members],
    )
