"""`batchline serve` with its own Redis."""

import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import batchline
from support import eventually, says
from support.models import ensemble, model, step
from support.probe import probe
from support.processes import is_gone

MODELS = {"m": probe(), "e": ensemble(step("m", "X", "t"), step("m", "t", "Y"))}
#: For a server whose processes are not what the test looks at. A gateway is the slowest to start.
NO_GATEWAY = "--gateway=0"


def serve(site, *flags, forked=True, **options):
    return site.start("serve", site.write(**MODELS), *flags, forked=forked, **options).ready()


def leftovers(site):
    sockets = [path for path in site.directory.rglob("*") if path.is_socket()]
    return [*sockets, *site.scratch.iterdir(), *site.directory.glob(".batchline/url")]


@pytest.mark.parametrize("data_dir", [".batchline", "deep " * 25])
def test_ctrl_c_finishes_what_is_running_and_leaves_nothing_behind(site, gate, data_dir):
    server = serve(site, "--data-dir", data_dir, forked=False)
    with batchline.Client(server.url) as client:
        job = client.submit("e", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    family = server.family()
    mapped = {m.path for p in family for m in p.memory_maps() if m.path.startswith("/dev/shm")}
    assert len(family) == 5
    assert leftovers(site)
    server.signal_all(signal.SIGINT)
    gate.open()
    assert server.wait() == 0
    assert all(map(is_gone, family))
    assert leftovers(site) == [path for path in mapped if Path(path).exists()] == []
    assert "Traceback" not in server.output

    again = serve(site, "--data-dir", data_dir, NO_GATEWAY)
    with batchline.Client(again.url) as client:
        assert client.job("e", job.id).result(timeout=0)["Y"].item() == 4


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_model(site, gate):
    server = serve(site, "--drain-timeout", 600)
    with batchline.Client(server.url) as client:
        client.submit("e", {"X": [[1]]}, parameters=gate.parameters)
    gate.entered()
    family = server.family()
    server.process.send_signal(signal.SIGINT)
    eventually(lambda: "draining" in server.output)
    server.process.send_signal(signal.SIGINT)
    assert server.wait() == 0
    assert all(map(is_gone, family))
    assert leftovers(site) == []


@pytest.mark.parametrize(
    ("source", "status"), [("import time; print('loading'); time.sleep(600)", 0), ("1 / 0", 1)]
)
def test_a_start_that_is_interrupted_or_fails_leaves_nothing_behind(site, source, status):
    server = site.start("serve", site.write(m=(model(), source)))
    if status == 0:
        eventually(lambda: "loading" in server.output)
        server.signal_all(signal.SIGINT)
    assert server.wait() == status
    assert leftovers(site) == []
    assert [
        p for p in psutil.process_iter(["cwd"]) if str(site.directory) in str(p.info["cwd"])
    ] == []
    assert "ready" not in server.output


def test_after_sigkill_its_children_die_and_a_restart_finishes_the_jobs(site, gate):
    server = serve(site, "--lease", 1, forked=False)
    with batchline.Client(server.url) as client:
        jobs = [client.submit(name, {"X": [[1]]}, parameters=gate.parameters) for name in "mem"]
        gate.entered()
        family = server.family()
        server.process.kill()
        eventually(lambda: all(map(is_gone, family)))
        gate.open()
        serve(site, "--lease", 1, NO_GATEWAY)
        assert [job.result()["Y"].item() for job in jobs] == [2, 4, 2]


@pytest.mark.parametrize("victim", ["coordinator", "redis.sock"])
def test_a_dead_coordinator_or_redis_is_started_again(site, victim):
    server = serve(site, "--lease", 1)

    def find():
        children = [p for p in server.family()[1:] if not is_gone(p)]
        return [p.pid for p in children if " ".join(p.cmdline()).strip().endswith(victim)]

    [pid] = find()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "restarting it" in server.output)

    def answer():
        with batchline.Client(server.url) as client:
            try:
                return client.infer("e", {"X": [[1]]})["Y"].item()
            except batchline.Unavailable:
                return None

    assert eventually(answer) == 4
    assert server.stop() == 0
    assert leftovers(site) == []


def test_a_data_folder_serves_one_process_at_a_time(site):
    first = serve(site, NO_GATEWAY)
    second = site.start("serve", site.repository, forked=True)
    assert second.wait() == 1
    says(second.output, "another `batchline serve` is using")
    with batchline.Client(first.url) as client:
        assert client.infer("m", {"X": [[1]]})["Y"].item() == 2


def test_a_password_reaches_neither_the_output_nor_a_childs_command_line(site, own_redis):
    server = own_redis()
    server.connection.acl_setuser(
        "me", True, passwords=["+hunter2"], keys=["*"], commands=["+@all"]
    )
    url = server.url.replace("//", "//me:hunter2@")
    role = serve(site, env={"BATCHLINE_REDIS": url}, forked=False)
    assert "hunter2" not in role.output + str([p.cmdline() for p in role.family()])
    assert (site.directory / ".batchline" / "url").stat().st_mode & 0o077 == 0


def test_a_model_that_has_left_the_repository_is_not_found_after_a_restart(site):
    serve(site, NO_GATEWAY).stop()
    shutil.rmtree(site.repository / "e")
    server = site.start("serve", site.repository, env={"BATCHLINE_PORT": "tcp://service:80"})
    with batchline.Client(server.ready().url) as client, pytest.raises(batchline.NotFound):
        client.infer("e", {"X": [[1]]})


def test_sigterm_to_every_process_still_drains(site, gate):
    """An init system signals the embedded Redis too."""
    server = serve(site, forked=False)
    with batchline.Client(server.url) as client:
        job = client.submit("e", {"X": [[4]]}, request_id="j", parameters=gate.parameters)
        gate.entered()
        for process in server.family():
            process.terminate()
        eventually(lambda: "Redis exited" in server.output)
        gate.open()
        assert server.wait() == 0
    assert "not drained" not in server.output
    [log] = (site.directory / ".batchline").glob("appendonlydir/*.incr.aof")
    assert b"succeeded" in log.read_bytes(), job


def test_a_restart_waits_for_the_redis_before_it_and_a_stopped_coordinator_is_replaced(site):
    first = serve(site, NO_GATEWAY)
    [old] = [process for process in first.family() if "-server" in process.name()]
    old.suspend()
    try:
        first.process.kill()
        first.wait()
        second = site.start("serve", site.repository, "--lease", 1, NO_GATEWAY, forked=True)
        eventually(lambda: any("redis.lock" in f.path for f in second.family()[0].open_files()))
    finally:
        old.resume()
    with batchline.Client(second.ready().url) as client:
        [coordinator] = [p for p in second.family() if "coordinator" in p.cmdline()]
        coordinator.suspend()
        assert client.infer("e", {"X": [[4]]})["Y"].item() == 16
