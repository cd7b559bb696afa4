"""What is forked from the tests' template stands in for a fresh process, so it must be like one."""

import json
import sys

import pytest

from support.models import DOUBLE, model

SELF_PORTRAIT = """
import ctypes, json, os, pathlib, resource, signal, sys
ctypes.CDLL(None).prctl(2, ctypes.byref(death_signal := ctypes.c_int()))  # PR_GET_PDEATHSIG
pathlib.Path(f"child-of-{os.getppid()}").write_text(json.dumps({
    "leads its group": os.getpgid(0) == os.getpid(),
    "is in its parent's session": os.getsid(0) == os.getppid(),
    "death signal": death_signal.value,
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "file limit": resource.getrlimit(resource.RLIMIT_NOFILE),
    "descriptors": len(os.listdir("/proc/self/fd")),
    "streams": [os.readlink(f"/proc/self/fd/{n}").rpartition("-")[0] for n in (1, 2)],
    "input": os.readlink("/proc/self/fd/0"),
    "environment": dict(os.environ),
    "path": sys.path,
    "main": sys.modules["__main__"].__spec__.name,
    "title": pathlib.Path("/proc/self/cmdline").read_text().split("\\0")[4::2],
}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="children are forked only on Linux")
def test_a_forked_instance_finds_itself_as_a_fresh_one_does(site):
    arguments = "worker", site.write(m=(model(), SELF_PORTRAIT + DOUBLE)), "--redis", site.url
    workers = [site.start(*arguments, forked=forked) for forked in (True, False)]
    forked, fresh = (
        json.loads((site.directory / f"child-of-{worker.ready().process.pid}").read_text())
        for worker in workers
    )
    assert forked == fresh
    assert [len(worker.family()) for worker in workers] == [2, 2]
