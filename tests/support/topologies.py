"""Redis as it is run in production, on loopback: with replicas, under Sentinels, as a cluster."""

import contextlib
import itertools
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import redis

from batchline.broker.connection.embedded import find_server

from . import eventually
from .processes import free_port

_QUICK = ("repl-diskless-sync-delay 0", "repl-diskless-load swapdb")


class Server:
    """Configured by lines, in a folder of its own. `login` is for the test's own connection."""

    def __init__(self, directory, *lines, flags=(), binary=None, port_name="port", **login):
        self._command = [binary or find_server(), "redis.conf", *flags]
        for _ in range(5):  # Something else can take a free port before the server does.
            self.directory, self.port = Path(tempfile.mkdtemp(dir=directory)), free_port()
            self.place = f"127.0.0.1:{self.port}"
            self.url = f"redis://{self.place}"
            self.connection = redis.Redis("127.0.0.1", self.port, protocol=2, retry=None, **login)
            text = "\n".join(["bind 127.0.0.1", "port 0", f"{port_name} {self.port}", *lines, ""])
            (self.directory / "redis.conf").write_text(text.replace("$FREE", str(free_port())))
            if self.start():
                return
        raise AssertionError(f"Redis would not start: {(self.directory / 'log').read_text()}")

    def start(self):
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.directory, stdout=log, stderr=log
            )
        eventually(lambda: self.process.poll() is not None or self._listens(), "Redis")
        return self.process.poll() is None and eventually(self._answers, "Redis to load")

    def call(self, *command):
        """The reply as it is on the wire."""
        connection = self.connection.connection_pool.get_connection()
        try:
            connection.send_command(*command)
            return connection.read_response()
        finally:
            self.connection.connection_pool.release(connection)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.connection.close()

    def is_in_sync(self):
        return self.connection.info("replication").get("master_link_status") == "up"

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _answers(self):
        with contextlib.suppress(redis.BusyLoadingError):
            return self.connection.ping()


class Servers(contextlib.ExitStack):
    """Starts servers, and kills them all at the end."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    def start(self, *lines, **options):
        server = Server(self._directory, *lines, **options)
        self.callback(server.kill)
        return server

    def plain(self, *lines, **options):
        return self.start('save ""', *_QUICK, *lines, **options)

    def replica(self, master, *lines, **options):
        replica = self.plain(f"replicaof 127.0.0.1 {master.port}", *lines, **options)
        eventually(replica.is_in_sync, "the replica")
        return replica


class Sentinels:
    """A master and a replica, and a Sentinel that has a password of its own."""

    def __init__(self, servers, *lines, **options):
        login = ("requirepass data-secret", "masterauth data-secret", *lines)
        self.master = servers.plain(*login, password="data-secret", **options)
        self.replica = servers.replica(self.master, *login, password="data-secret", **options)
        self.sentinel = servers.start(
            *lines,
            "requirepass watch-secret",
            f"sentinel monitor main 127.0.0.1 {self.master.port} 1",
            "sentinel auth-pass main data-secret",
            "sentinel down-after-milliseconds main 2000",
            "sentinel failover-timeout main 2000",
            flags=["--sentinel"],
            password="watch-secret",
            **options,
        )
        eventually(self._knows_replica, "the Sentinel to find the replica")
        self.connection = self.master.connection
        # Nothing listens at the first.
        self._absent = socket.socket()
        servers.callback(self._absent.close)
        self._absent.bind(("127.0.0.1", 0))
        places = f"127.0.0.1:{self._absent.getsockname()[1]},{self.sentinel.place}"
        self.url = f"redis+sentinel://:data-secret@{places}/main"
        self.options = "&sentinel_password=watch-secret"

    def has_promoted(self):
        master = self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        return int(master[1]) == self.replica.port

    def _knows_replica(self):
        return any(b"ok" in row for row in self.sentinel.call("SENTINEL", "REPLICAS", "main"))


class Cluster:
    """Three masters. `add_replica` gives one of them a replica."""

    def __init__(self, servers, *lines, **options):
        self._servers, self._lines, self._options = servers, lines, options
        self.nodes = []
        self.masters = [self._add() for _ in range(3)]
        bounds = itertools.pairwise([0, 5461, 10922, 16384])
        for epoch, (node, (first, end)) in enumerate(zip(self.masters, bounds, strict=True), 1):
            node.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for node in self.masters[1:]:
            self._introduce(node)
        eventually(lambda: all(map(_is_ok, self.nodes)), "the cluster")
        self.connection = self.masters[0].connection
        self.url = f"redis+cluster://{','.join(node.place for node in self.masters[:2])}"

    def add_replica(self, master):
        replica = self._add()
        self._introduce(replica)
        eventually(lambda: _knows(replica, master, b"master"), "the nodes to meet")
        replica.call("CLUSTER", "REPLICATE", master.id)
        eventually(lambda: self.agrees_on(master, replica), "the replica")
        return replica

    def agrees_on(self, master, replica):
        known = (_knows(n, master, b"master") and _knows(n, replica, b"slave") for n in self.nodes)
        return all(known) and replica.is_in_sync()

    def slot(self, key):
        return self.masters[0].call("CLUSTER", "KEYSLOT", key)

    def owner(self, key):
        slot = self.slot(key)
        ranges = self.masters[0].call("CLUSTER", "SLOTS")
        [port] = [master[1] for first, last, master, *_ in ranges if first <= slot <= last]
        return next(node for node in self.nodes if node.port == port)

    def migrate(self, key, before_each=lambda: None):
        """Move a key's slot to another master, as `redis-cli --cluster reshard` does."""
        slot, source = self.slot(key), self.owner(key)
        target = next(node for node in self.masters if node is not source)
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 1):
            before_each()
            source.call("MIGRATE", "127.0.0.1", target.port, keys[0], 0, 10000)
        for node in dict.fromkeys([target, source, *self.masters]):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        return target

    def _add(self):
        settings = ("cluster-enabled yes", "cluster-port $FREE", "cluster-node-timeout 2000")
        node = self._servers.plain(*settings, *self._lines, **self._options)
        node.id = node.call("CLUSTER", "MYID")
        self.nodes.append(node)
        return node

    def _introduce(self, node):
        bus_port = node.call("CONFIG", "GET", "cluster-port")[1]
        for other in self.nodes[: self.nodes.index(node)]:
            other.call("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)


def _is_ok(node):
    return b"cluster_state:ok" in node.call("CLUSTER", "INFO")


def _knows(node, other, role):
    lines = node.call("CLUSTER", "NODES").splitlines()
    return any(line.startswith(other.id) and role in line for line in lines)
