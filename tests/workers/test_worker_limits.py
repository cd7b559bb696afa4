"""A worker that is short of open files."""

import os
import resource
import signal
import sys

import psutil

from support import PATIENCE_S, eventually
from support.models import ensemble, model, native, step, write_model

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


def test_an_instance_with_no_file_for_a_link_connects_once_it_has_one(site):
    site.write(m=(model(), PID), e=ensemble(step("m", "X", "Y")))
    worker = site.worker().ready()
    first = site.coordinator().ready()
    instance = psutil.Process(site.client.infer("e", X)["Y"].item())
    assert first.stop() == 0
    soft, hard = instance.rlimit(resource.RLIMIT_NOFILE)
    # `poll` refuses to watch more descriptors than the limit, so that cannot be 0.
    instance.rlimit(resource.RLIMIT_NOFILE, (6, hard))
    site.coordinator().ready()
    eventually(lambda: "cannot connect to" in worker.output)
    instance.rlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert site.client.infer("e", X, timeout=PATIENCE_S)["Y"].item() == instance.pid
