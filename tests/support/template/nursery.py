"""Forks a role's children, in place of the interpreters that it would start.

A role has threads and sockets, so it cannot fork them itself. Before it runs it forks a nursery,
which stays as the template was. The nursery forks twice for each child, and Linux hands the orphan
to the role, which is a subreaper for that moment. So the child is the role's own. It takes the
descriptors, environment, group, signal mask and limit that `Popen` would have given it, and runs
processes/launch.py. Its death signal is tied to the role's main thread, whichever one started it.
"""

import ctypes
import fcntl
import functools
import inspect
import io
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from batchline.processes.children import Child
from batchline.processes.titles import replace_in_title

#: The process name of a nursery, and of a child that is not yet the role's.
NAME = "test nursery"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_MOST_DESCRIPTORS = 64
_OWN_NAME = Path("/proc/self/comm")
_prctl = ctypes.CDLL(None).prctl
_one_at_a_time = threading.Lock()
_execute_child = subprocess.Popen._execute_child
_PARAMETERS = inspect.signature(_execute_child)


def open_nursery():
    """Returns None in the role. Returns again in each child, with its `cwd` and `env`."""
    name = _OWN_NAME.read_text().strip()
    ours, theirs = socket.socketpair()
    _OWN_NAME.write_text(NAME)
    if os.fork():
        _OWN_NAME.write_text(name)
        theirs.close()
        Child._execute_child = functools.partialmethod(_order_child, ours)
        return None
    ours.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    return _take_order(_fork_orphans(theirs), name)


def _order_child(child, nursery, *arguments):
    """Stands in for the part of `Popen` that forks and runs the command."""
    asked = _PARAMETERS.bind(child, *arguments).arguments
    if "--exec" in asked["args"]:
        return _execute_child(child, *arguments)
    streams = [asked["p2cread"], asked["c2pwrite"], asked["errwrite"]]
    descriptors = {number: number if given == -1 else given for number, given in enumerate(streams)}
    descriptors |= {number: number for number in asked["pass_fds"]}
    order = {
        "command": asked["args"],
        "cwd": str(Path.cwd()),
        "env": asked["env"],
        "descriptors": list(descriptors),
        "own_group": asked["process_group"] == 0,
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "file_limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    }
    with _adopt_orphan(nursery) as orphan, orphan.makefile() as answer:
        socket.send_fds(orphan, [b"."], list(descriptors.values()))
        orphan.sendall(json.dumps(order).encode() + b"\n")
        child.pid, child._child_created = int(answer.read()), True
    ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    return child._close_pipe_fds(*(asked[end] for end in ends))


def _adopt_orphan(nursery):
    """Returns the role's connection to a new child, which waits to be told what it is."""
    ours, theirs = socket.socketpair()
    with theirs, _one_at_a_time:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        socket.send_fds(nursery, [b"."], [theirs.fileno()])
        nursery.recv(1)
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)
    return ours


def _fork_orphans(role):
    """Returns in each orphan, with its own connection to the role."""
    with role:
        while descriptors := socket.recv_fds(role, 1, 1)[1]:
            if (parent := os.fork()) == 0:
                if os.fork() == 0:
                    return socket.socket(fileno=descriptors[0])
                os._exit(0)
            os.close(descriptors[0])
            os.waitpid(parent, 0)
            role.sendall(b".")
    os._exit(0)


def _take_order(role, name):
    """Make this process what the role asks for. The role goes on once the connection closes."""
    with role, role.makefile() as lines:
        received = socket.recv_fds(role, 1, _MOST_DESCRIPTORS)[1]
        if not (line := lines.readline()):
            os._exit(1)  # The role has died.
        order = json.loads(line)
        role.sendall(b"%d" % os.getpid())  # Before a test can see this process, and kill it.
        _show_command(order["command"])
        _OWN_NAME.write_text(name)
        if order["own_group"]:
            os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_NOFILE, order["file_limit"])
    _renumber(received, order["descriptors"])
    _reopen_streams(unbuffered=bool(order["env"].get("PYTHONUNBUFFERED")))
    signal.pthread_sigmask(signal.SIG_SETMASK, order["blocked"])
    _python, _flag, *sys.argv = order["command"]
    return order


def _show_command(command):
    """Slashes before the interpreter's path fill the room that the template's title took."""
    old = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).removesuffix("\0")
    replace_in_title(old, "\0".join(command).rjust(len(old), "/")[-len(old) :])


def _renumber(descriptors, numbers):
    clear_of_numbers = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(clear_of_numbers, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _reopen_streams(unbuffered):
    """Python's streams remember what kind of file the template's were."""
    for name, number in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        file = open(number, "wb", 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
        new = io.TextIOWrapper(file, old.encoding, old.errors, None, number == 2, unbuffered)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
