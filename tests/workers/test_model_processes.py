"""The processes that a model starts, such as a pool or an inference engine."""

import os
import signal

import psutil
import pytest

from support import eventually
from support.models import model, native
from support.processes import WAIT_AT_GATE, is_gone

pytestmark = pytest.mark.unforked

# Returns the ids of its own process, a forked one, and a program. It cleans up nothing.
SOURCE = (
    native(
        f"""
        parameters = requests[0].parameters
        exec({WAIT_AT_GATE!r})
        forked = self.pool.submit(os.getpid).result()
        return {{"Y": np.array([[os.getpid(), forked, self.program.pid]], np.int32)}}
        """
    )
    + """
    def load(self):
        import concurrent.futures, multiprocessing, subprocess
        self.program = subprocess.Popen(["sleep", "600"])
        self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.pool.submit(os.getpid).result()
        self.other_pool = multiprocessing.get_context("fork").Pool(1)
"""
)
ONE = {"X": [[1]]}


@pytest.fixture
def worker(site):
    site.write(m=(model(), SOURCE))
    worker = site.worker().ready()
    worker.pids, worker.processes = pids(site.client.infer("m", ONE)), worker.family()[1:]
    yield worker
    for process in worker.processes:
        if not is_gone(process):
            process.kill()


def pids(response):
    return response["Y"][0].tolist()


def test_they_end_with_an_instance_that_is_killed(site, worker):
    os.kill(worker.pids[0], signal.SIGKILL)
    eventually(lambda: all(map(is_gone, worker.processes)), "the model's processes to end")
    assert not set(worker.pids) & set(pids(site.client.infer("m", ONE)))


def test_they_work_on_through_the_drain_after_ctrl_c_and_then_end(site, worker, gate):
    job = site.client.submit("m", ONE, parameters=gate.parameters)
    gate.entered()
    os.killpg(worker.process.pid, signal.SIGINT)  # As a terminal does.
    eventually(lambda: "draining" in worker.output)
    assert not any(map(is_gone, worker.processes))
    gate.open()
    assert worker.wait() == 0
    assert "not drained" not in worker.output
    assert pids(job.result(timeout=0)) == worker.pids
    eventually(lambda: all(map(is_gone, worker.processes)), "the model's processes to end")


def test_ctrl_z_suspends_them_with_their_worker(site, worker):
    family = worker.family()
    os.killpg(worker.process.pid, signal.SIGTSTP)
    eventually(lambda: {process.status() for process in family} == {psutil.STATUS_STOPPED})
    os.killpg(worker.process.pid, signal.SIGCONT)
    assert pids(site.client.infer("m", ONE)) == worker.pids
