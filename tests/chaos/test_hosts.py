"""Roles on hosts of their own: network namespaces, each with its own /dev/shm and sockets."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchline
from batchline.broker.connection.embedded import find_server
from batchline.processes.scratch import private_directory
from support import eventually, lacking
from support.models import ensemble, step, write_repository
from support.probe import INFO, PID, info, probe
from support.processes import COMMAND, Gate, Role

ADDRESSES = {"hub": "10.77.0.1", "coordinator": "10.77.0.2", "one": "10.77.0.3", "two": "10.77.0.4"}
REDIS_URL = f"redis://{ADDRESSES['hub']}:6379"
# Without a folder in common, a worker cannot find the coordinator's Unix socket either.
ISOLATED = 'mount -t tmpfs tmpfs /dev/shm && TMPDIR=/dev/shm exec "$@"'


class Network:
    """The hosts hang on a bridge in `hub`, which runs Redis. Nothing joins it to this machine."""

    def __init__(self, directory):
        self._prefix, self._directory = f"batchline-{os.urandom(3).hex()}-", directory
        self._made, self._roles = [], []

    def build(self):
        for host in ADDRESSES:
            subprocess.run(
                ["ip", "netns", "add", self._prefix + host], check=True, capture_output=True
            )
            self._made.append(host)
            self.ip(host, "link set lo up")
            if host == "hub":
                self.ip(host, "link add eth0 type bridge")
            else:
                self.ip(
                    "hub", f"link add {host} type veth peer name eth0 netns {self._prefix}{host}"
                )
                self.ip("hub", f"link set {host} master eth0 up")
            self.ip(host, f"address add {ADDRESSES[host]}/24 dev eth0")
            self.ip(host, "link set eth0 up")

    def ip(self, host, words):
        subprocess.run(
            ["ip", "-n", self._prefix + host, *words.split()], check=True, capture_output=True
        )

    def start(self, host, *arguments, program=COMMAND):
        command = ["ip", "netns", "exec", self._prefix + host, "sh", "-c", ISOLATED, "sh", *program]
        self._roles.append(Role(arguments, self._directory, command))
        return self._roles[-1]

    def close(self):
        for role in self._roles:
            role.kill()
            print(role.output)  # Shown if the test has failed.
        for host in self._made:
            subprocess.run(["ip", "netns", "delete", self._prefix + host], check=True)


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    try:
        try:
            network.build()
        except (OSError, subprocess.CalledProcessError) as error:
            lacking(f"network namespaces need iproute2 and root: {error}")
        yield network
    finally:
        network.close()


@pytest.fixture
def client(network):
    """It reaches Redis through the file system."""
    socket = private_directory() / "redis.sock"
    options = ["--save", "", "--protected-mode", "no", "--unixsocket", socket]
    network.start("hub", "--bind", ADDRESSES["hub"], *options, program=[find_server()])
    eventually(socket.exists, "Redis")
    with batchline.Client(f"unix://{socket}") as client:
        yield client
    shutil.rmtree(socket.parent)


def test_work_moves_away_from_a_partition_and_comes_back_when_it_heals(network, client, tmp_path):
    chain = ensemble(
        step("m", "X", "M"), step("m", "M", {"Y": "Y", "INFO": "INFO"}), outputs=["Y", INFO]
    )
    repository = write_repository(tmp_path / "models", {"m": probe(), "e": chain})
    flags = ["--redis", REDIS_URL, "--lease", 1]
    listening = ["--host", "0.0.0.0", "--advertise", ADDRESSES["coordinator"]]
    coordinator = network.start("coordinator", "coordinator", *flags, *listening)
    workers = {host: network.start(host, "worker", repository, *flags) for host in ("one", "two")}
    hosts = {role.ready().family()[1].pid: host for host, role in workers.items()}
    coordinator.ready()
    large = np.arange(2**18, dtype=np.int32)[np.newaxis]  # On one host it would be shared.

    def serving():
        with ThreadPoolExecutor(4) as pool:
            responses = list(pool.map(lambda _: client.infer("e", {"X": large}), range(8)))
        assert all(np.array_equal(response["Y"], large * 4) for response in responses)
        return {hosts[info(response, PID)] for response in responses}

    eventually(lambda: serving() == {"one", "two"}, "both workers to serve")
    cuts = {
        "from everything": ("hub", "link set {} down", "link set {} up"),
        "from the coordinator only": (
            "coordinator",
            "route add blackhole {address}",
            "route del blackhole {address}",
        ),
    }
    for number, (place, cut, heal) in enumerate(cuts.values()):
        gate = Gate(tmp_path / f"gate{number}")
        job = client.submit("e", {"X": [[5]]}, parameters=gate.parameters)
        victim = hosts[gate.entered()]
        network.ip(place, cut.format(victim, address=ADDRESSES[victim]))
        assert hosts[gate.entered()] != victim  # The other worker has been sent the step.
        gate.open()
        assert job.result()["Y"].item() == 20
        assert victim not in serving()
        network.ip(place, heal.format(victim, address=ADDRESSES[victim]))
        eventually(lambda: serving() == {"one", "two"}, "the worker to come back", patience_s=80)
