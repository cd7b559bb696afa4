"""A worker that is short of open files, and one whose model reads files beside its own folder."""

import os
import resource
import signal
import sys

import psutil

from support import eventually
from support.models import model, native, triton, write_model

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


def test_a_model_with_a_linked_version_finds_the_files_beside_its_folder(site):
    source = triton("""
        def initialize(self, args):
            self.y = int(open(os.path.join(args["model_repository"], "..", "number")).read())

        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[self.y]]))])]
    """)
    version = write_model(site.repository, "m", model(), source) / "m/1"
    version.symlink_to(version.rename(site.directory / "release"))
    (site.repository / "number").write_text("7")
    site.worker().ready()
    assert site.client.infer("m", X)["Y"].item() == 7
