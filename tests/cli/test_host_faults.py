"""What a host does to a role: signals that come together, a broken log, a lack of files."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from batchline.broker.connection.address import Address
from batchline.broker.connection.client import RedisClient
from batchline.cli import child_role
from batchline.processes.children import Child, kill, stopped_since
from support import PATIENCE_S, eventually
from support.models import model
from support.processes import clean_environment

_IMPORTS = """
import os, signal, sys, threading, time
from batchline.processes import logs, signals
"""


def run(code, env=None, **streams):
    command = [sys.executable, "-P", "-c", _IMPORTS + code]
    env = clean_environment(**env or {})
    return subprocess.run(command, env=env, timeout=PATIENCE_S, **streams).returncode


def test_a_stop_signal_may_interrupt_the_handler_of_another():
    code = """
def interrupt(frame, event, _):
    if event == "call" and frame.f_code.co_name == "notify_all":  # Its caller holds a lock.
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

handlers = signals.Signals()
sys.setprofile(interrupt)
signal.raise_signal(signal.SIGTERM)
assert handlers.stopping and sys.getprofile() is None
"""
    assert run(code) == 0


def test_a_drain_is_limited_even_if_nobody_reads_the_log():
    code = """
logs.configure_logging("role")
signals._DRAIN_GRACE_S = 0
signals.Signals().limit_drain(0)
os.dup2(os.pipe()[1], 2)
os.set_blocking(2, False)
try:
    while True:
        os.write(2, b".")
except BlockingIOError:
    os.set_blocking(2, True)
signal.raise_signal(signal.SIGTERM)
time.sleep(600)
"""
    assert run(code, stdout=subprocess.DEVNULL) == 1


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["role", "instance"])
def test_printing_survives_a_closed_pipe_and_a_full_disk(unbuffered):
    code = """
held = sys.stdout
logs.configure_logging("role")
for stream in (held, sys.stdout, sys.stderr):
    print("lost", file=stream, flush=True)
"""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed, Path("/dev/full").open("wb") as full:
        assert run(code, {"PYTHONUNBUFFERED": unbuffered}, stdout=closed, stderr=full) == 0


def test_a_gateway_that_cannot_start_a_process_serves_on_and_tries_again(site):
    gateway = site.gateway("--processes", 2).ready()
    parent, victim, _ = gateway.family()
    soft, hard = parent.rlimit(resource.RLIMIT_NOFILE)
    parent.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    victim.kill()
    eventually(lambda: "could not be started: [Errno 24] Too many open files" in gateway.output)
    parent.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    eventually(lambda: len(gateway.family()) == 3)
    assert gateway.stop() == 0
    assert list(site.scratch.iterdir()) == []


def test_a_drain_does_not_wait_for_a_child_that_stays_suspended(monkeypatch):
    def spawn(*_, stdout, **__):
        return Child(["sleep", "600"], stdout=stdout)

    monkeypatch.setattr(child_role, "spawn_module", spawn)
    child = child_role.ChildRole("gateway", {}, max_stopped_s=0)
    try:
        assert not child.has_ended()
        child._process.send_signal(signal.SIGSTOP)
        eventually(child.has_ended)
    finally:
        child.close()


def test_a_coordinators_first_large_message_needs_no_file():
    code = """
import resource, zmq
from batchline.transport.hub import Hub

hub = Hub("127.0.0.1", 0, None)
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
try:
    zmq.Frame(bytes(zmq.COPY_THRESHOLD), copy=False)
finally:
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    hub.close()
"""
    assert run(code) == 0


def test_a_scripts_first_use_needs_no_file():
    code = """
import resource
from batchline.broker import lua

resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
assert "XADD" in lua.NOTIFY.source
"""
    assert run(code) == 0


def test_serve_starts_its_redis_again_once_it_has_the_files(site):
    server = site.start("serve", site.write(m=model()), "--gateway=0", forked=True).ready()
    parent, *children = server.family()
    [redis] = [child for child in children if "-server" in child.name()]
    soft, hard = parent.rlimit(resource.RLIMIT_NOFILE)
    parent.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    redis.kill()
    eventually(lambda: "Redis could not be started: [Errno 24]" in server.output)
    parent.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    parent.send_signal(signal.SIGCHLD)  # Any news makes it try again without delay.
    broker = RedisClient(Address.parse(server.url))
    with contextlib.closing(broker):
        due_s = time.monotonic() + PATIENCE_S
        assert broker.retry(lambda: broker.call("PING"), lambda: time.monotonic() > due_s)


def test_a_child_that_is_killed_while_suspended_does_not_doom_the_next():
    child = Child(["sleep", "600"])
    try:
        child.send_signal(signal.SIGSTOP)
        since_s = eventually(lambda: stopped_since(child, None))
    finally:
        kill(child)
    assert stopped_since(child, since_s) is None
