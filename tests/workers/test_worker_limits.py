"""A worker that is short of open files."""

import os
import resource
import signal
import sys

import psutil

from support import eventually
from support.models import model, native, write_model

X = {"X": [[0]]}
PID = native('return {"Y": np.int32([[os.getpid()]])}')


def test_a_worker_runs_more_instances_than_its_soft_limit_has_files_for(site):
    write_model(site.repository, "m", model(instance_group=[{"count": 3}]))
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 256))
import batchline.__main__
"""
    command = [sys.executable, "-P", "-c", code]
    site.start("worker", site.repository, "--redis", site.url, command=command).ready()
    assert site.client.infer("m", {"X": [[2]]})["Y"].tolist() == [[4]]


def test_a_worker_that_cannot_start_a_process_says_why_and_tries_again(site):
    write_model(site.repository, "m", model(), PID)
    worker = site.worker().ready()
    pid = site.client.infer("m", X)["Y"].item()
    supervisor = psutil.Process(pid).parent()
    soft, hard = supervisor.rlimit(resource.RLIMIT_NOFILE)
    supervisor.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "could not be started: [Errno 24] Too many open files" in worker.output)
    supervisor.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert site.client.infer("m", X)["Y"].item() != pid
