"""Starts roles by forking a process that has done their imports, which are most of a start's cost.

A forked role is a process of its own that runs `python -m batchline`. On Linux, the children of
a worker or of `serve` are forked too: see nursery.py. All of them differ from fresh processes in
that they have every role's modules, and /proc shows the template's environment, and for the role
its command line. A test that looks at those, or at how processes start or are orphaned, starts
its role with `site.start` or is marked `unforked`.

This file is the test's side, and __main__.py is the template's.
"""

import contextlib
import functools
import json
import os
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

#: A process can rewrite its command line, but cannot make it longer.
_ROOM_FOR_TITLES = "." * 200
_templates = {}


def fork_role(arguments, cwd, env, output):
    """Like `Popen` with a new session, and with both of its streams going to `output`."""
    # A process takes these in as it starts, so a test that changes one gets another template.
    inherited = env["PYTHONPATH"], resource.getrlimit(resource.RLIMIT_NOFILE)
    if inherited not in _templates:
        _templates[inherited] = _start_template(env)
    requests, _ = _templates[inherited]
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(requests, [b"."], [theirs.fileno(), output.fileno()])
    ours.sendall(json.dumps([arguments, str(cwd), env]).encode() + b"\n")
    return ForkedRole(arguments, ours)


def _start_template(env):
    """The template exits when its socket closes, which is when the test's process ends."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", Path(__file__).parent, _ROOM_FOR_TITLES]
        return ours, subprocess.Popen(command, stdin=theirs, env=env, start_new_session=True)


class ForkedRole:
    """The part of `Popen` that tests use. The role's parent reports its id, and then its status."""

    def __init__(self, arguments, parent):
        self.args, self._parent, self.returncode = arguments, parent, None
        self.pid = self._read()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._parent, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._read()
            self._parent.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)

    def _read(self):
        return struct.unpack("i", self._parent.recv(4, socket.MSG_WAITALL))[0]
