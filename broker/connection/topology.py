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

#: How often the map is fetched, and how often at most while calls fail.
_POLL_S = 0.5
_LEAST_POLL_S = 0.1
#: How long a Sentinel or a cluster's node gets to answer, before the next one is asked.
_ANSWER_TIMEOUT_S = 2.0
#: The most times that a redirected command is sent again, and the pause before all but the first.
_MAX_REDIRECTS = 100
_MIGRATION_PAUSE_S = 0.02
#: A cluster's replies to a command that it has not run, because the slot has moved or is moving.
_REDIRECTS = (exceptions.MovedError, exceptions.AskError, exceptions.TryAgainError)
_OUTAGES = (
    OSError,
    exceptions.ConnectionError,  # LOADING is one.
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    *_REDIRECTS,
)
#: How the outages begin that redis-py has no class for. The last is a cluster's `maxclients`.
_OUTAGE_MESSAGES = ("UNBLOCKED", "NOREPLICAS", "BUSY ", "max number of clients")


class _SlotMap(NamedTuple):
    #: The first slot, the last slot, and their master.
    ranges: Sequence[tuple[int, int, Node]]
    #: A cluster's masters and replicas. They too can be asked for the map, like those in the URL.
    others: Sequence[Node] = ()
    #: The Sentinels' `config-epoch`, which rises with each failover. Always 0 for a cluster.
    epoch: int = 0


class Topology:
    """Owns the map from slots to masters. Safe to share between threads.

    Once the map is in use, a thread keeps it up to date, and calls `on_demotion` with each
    server that is no longer a master.
    """

    def __init__(self, address: Address, on_demotion: Callable[[Node], None]) -> None:
        if address.kind == "sentinel":  # The Sentinels are asked, and have a login of their own.
            address = dataclasses.replace(address, options=address.sentinel_options)
        self._address = address
        self._on_demotion = on_demotion
        #: A command that has no key goes to the server that has this one.
        self._registry_key = RegistryKeys(address.namespace).models
        #: None with Sentinel or Cluster. Otherwise all goes to this server, and no map is kept.
        self._only_node = address.nodes[0] if address.kind in ("single", "unix") else None
        self._map = _SlotMap(())
        #: Caches look-ups in the map, and holds what MOVED replies have said since it was fetched.
        self._by_slot: dict[int, Node] = {}
        #: The servers to ask for the map, in order. One that fails or lags goes to the back.
        self._sources = list(address.nodes)
        self._connection: BlockingConnection | None = None
        self._lock = threading.Lock()
        #: Wakes the watching thread early.
        self._saw_outage = threading.Event()
        #: Stops the watching thread. None while there is no such thread.
        self._closed: threading.Event | None = None

    def known(self, commands: Iterable[Command]) -> Node | None:
        """The commands' server, if finding it takes no IO. With no key, it is the registry's."""
        if self._only_node:
            return self._only_node
        by_slot, slot = self._by_slot, self._slot(commands)
        if slot not in by_slot:
            for first, last, node in self._map.ranges:
                if first <= slot <= last:
                    by_slot[slot] = node
        return by_slot.get(slot)

    def locate(self, commands: Sequence[Command]) -> Node:
        """The commands' server. Blocks if a Sentinel or the cluster has to be asked."""
        if not self._only_node and not self._map.ranges:
            self._start()
        if node := self.known(commands):
            return node
        raise exceptions.ClusterDownError(f"no node serves slot {self._slot(commands)}")

    def masters(self) -> list[Node]:
        if self._only_node:
            return [self._only_node]
        return sorted({node for *_, node in self._map.ranges or self._start().ranges})

    def pause_before_redirect(
        self, error: redis.RedisError, node: Node, redirects: int
    ) -> float | None:
        """Learn from a command's error, and return the seconds to wait before sending it again.

        None means that it must not be sent again. Only a redirected command is, since that has not
        run. `redirects` is how often it has been sent again already.
        """
        if self._only_node:
            if isinstance(error, exceptions.MovedError):
                raise redis.ResponseError("it is a cluster's node; use a redis+cluster:// URL")
            return None
        if isinstance(error, exceptions.MovedError):
            self._by_slot[error.slot_id] = Node(error.host or node.host, error.port)
        if is_outage(error):
            self._saw_outage.set()
        # After MOVED the command goes to the slot's new owner. Scripts need all of a slot's keys in
        # one place, so ASK, like TRYAGAIN, means waiting for the move to end.
        if isinstance(error, _REDIRECTS) and redirects < _MAX_REDIRECTS:
            return _MIGRATION_PAUSE_S if redirects else 0.0
        return None

    def close(self) -> None:
        """Stop watching. A later call of `locate` starts afresh."""
        if self._closed is not None:
            self._closed.set()
            self._saw_outage.set()
        self._map = _SlotMap(())
        self._by_slot = {}
        self._closed = None

    def _slot(self, commands: Iterable[Command]) -> int:
        keys = (a for command in commands for a in command if _is_key(a))
        return slot_of(next(keys, self._registry_key))

    def _start(self) -> _SlotMap:
        """Fetch the first map and start the watching thread, unless that has been done."""
        with self._lock:
            if not self._map.ranges:
                try:
                    self._map = self._fetch_map()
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
            saw_outage = self._saw_outage.wait(_POLL_S - _LEAST_POLL_S)
            self._saw_outage.clear()
            with self._lock, contextlib.suppress(redis.RedisError):  # Callers report outages.
                if saw_outage:  # The server that we ask may be cut off from the others.
                    self._sources.append(self._sources.pop(0))
                if closed.is_set():
                    break
                slot_map = self._fetch_map()
                if not closed.is_set():  # `close` may have been called during the fetch.
                    self._replace_map(slot_map)
        with self._lock:
            self._hang_up()

    def _replace_map(self, slot_map: _SlotMap) -> None:
        before, self._map = self._map, slot_map
        used = {node for *_, node in before.ranges}.union(list(self._by_slot.values()))
        self._by_slot = {}
        for node in used - {node for *_, node in slot_map.ranges}:
            log.info("Redis at %s:%d is no longer a master", *node)
            self._on_demotion(node)

    def _fetch_map(self) -> _SlotMap:
        """Ask each source in turn until one has a map that is no older than the current one.

        If none has, returns the newest that any gave. Raises if none answers.
        """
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
            # Prefer an error that is no outage, such as a wrong password: it says more.
            raise min(faults, key=is_outage)
        slot_map = max(maps, key=lambda slot_map: slot_map.epoch)
        # Drop the sources that have left the cluster and add new ones, but keep the order.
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
    return isinstance(error, _OUTAGES) or str(error).startswith(_OUTAGE_MESSAGES)


def slot_of(key: Argument) -> int:
    return key_slot(key if isinstance(key, bytes) else str(key).encode())


def _is_key(argument: object) -> bool:
    """Each of Batchline's keys begins with a hash tag, such as `{namespace}`."""
    return isinstance(argument, str | bytes) and argument[:1] in ("{", b"{")


def _cluster_map(slots: list[Any], source: Node) -> _SlotMap:
    """Read a reply to CLUSTER SLOTS. Where it names no host, that of `source` is used."""

    def node(host: bytes | None, port: int, *_: object) -> Node:
        return Node(host.decode() if host and host != b"?" else source.host, port)

    if not slots:
        raise exceptions.ClusterDownError("the cluster has no slots assigned")
    return _SlotMap(
        [(first, last, node(*master)) for first, last, master, *_ in slots],
        [node(*member) for _, _, *members in slots for member in members],
    )
