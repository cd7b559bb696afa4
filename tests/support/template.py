"""Starts roles by forking a process that has done their imports, which are most of a start's cost.

A forked role is a process of its own that runs `python -m batchline`, and it starts its children as
it always does. It differs from a fresh one in two ways: `ps` shows the template's command line,
and it has every role's modules. A test that looks at either starts its role with `site.start`.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile

_IMPORTED = ["main", "serve", "worker", "coordinator", "gateway"]
#: The size of each number that a role's parent reports.
_WIDTH = 12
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
        command = [sys.executable, "-P", __file__]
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
        return int(self._parent.recv(_WIDTH, socket.MSG_WAITALL))


def _fork_for_each_request():
    """Returns in each new process, with its connection to the test and its output's descriptor."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 2)[1]:
            if os.fork() == 0:
                return socket.socket(fileno=descriptors[0]), descriptors[1]
            for descriptor in descriptors:
                os.close(descriptor)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:  # The parents of roles that have ended.
                    pass
    os._exit(0)


def _fork_and_report(test):
    """Returns only in the role. As with `Popen`, its id is its own until the test sees it end."""
    ready, has_session = os.pipe()
    if (pid := os.fork()) == 0:
        os.setsid()
        os.close(ready)
        os.close(has_session)
        return
    os.close(has_session)
    os.read(ready, 1)  # The test may signal the role's session as soon as it knows the id.
    with contextlib.suppress(ConnectionError):
        test.sendall(b"%*d" % (_WIDTH, pid))
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        test.sendall(b"%*d" % (_WIDTH, status))
        test.recv(1)
    os.waitpid(pid, 0)
    os._exit(0)


def _main():
    for name in _IMPORTED:
        importlib.import_module(f"batchline.cli.{name}")
    gc.freeze()
    test, output = _fork_for_each_request()
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(nothing)
    os.close(output)
    with test, test.makefile() as lines:
        sys.argv[1:], cwd, env = json.loads(lines.readline())
        _fork_and_report(test)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # In case an import has looked it up.
    runpy.run_module("batchline", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
