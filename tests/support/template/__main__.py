"""The template: imports what roles need, then forks one for each request on its standard input."""

import contextlib
import gc
import importlib
import json
import os
import runpy
import socket
import struct
import sys
import tempfile
from pathlib import Path

import nursery

from batchline.repository.text_files import encoding_of

_INSTANCE = "batchline.workers.instance.main"
_IMPORTED = [
    *(f"batchline.cli.{name}" for name in ("main", "serve", "worker", "coordinator", "gateway")),
    "batchline.cli.bulk.command",
    "batchline.workers.backends.python",
    "encodings.idna",
    _INSTANCE,
]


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
        test.sendall(struct.pack("i", pid))
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        status = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        test.sendall(struct.pack("i", status))
        test.recv(1)
    os.waitpid(pid, 0)
    os._exit(0)


def _main():
    del sys.path[0]  # This folder.
    for name in _IMPORTED:
        importlib.import_module(name)
    del sys.modules[_INSTANCE]  # An instance runs it as __main__.
    encoding_of(Path(__file__))  # Loads the tables that reading a configuration needs.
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
    has_nursery = sys.platform == "linux" and sys.argv[1] in ("serve", "worker")
    if has_nursery and (child := nursery.open_nursery()):
        _settle_in(child["cwd"], child["env"])
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        _settle_in(cwd, env)
        runpy.run_module("batchline", run_name="__main__", alter_sys=True)


def _settle_in(cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # In case an import has looked it up.


if __name__ == "__main__":
    _main()
