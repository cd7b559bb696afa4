"""`--model-control-mode poll`: edits take effect, and no request fails."""

import contextlib
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import batchline
from batchline.broker.fleet.membership import Fleet, Member
from batchline.broker.fleet.view import FleetView
from batchline.cli.main import main
from batchline.repository.loading import load_repository, stamp_models
from support import eventually, says
from support.models import ensemble, model, native, step, write_model, write_repository

FLAGS = ["--model-control-mode", "poll", "--repository-poll-secs", "0.2"]
MODELS = {}  # A repository that is polled may start empty.


def adding(number, output="Y"):
    return native(f'return {{"{output}": inputs["X"] + {number}}}')


def answer(served, name):
    with contextlib.suppress(batchline.NotFound):
        return served.client.infer(name, {"X": [[0]]})["Y"].item()


def status(served, *flags):
    arguments = ["status", "--redis", served.url, "--interval", "0.05", *flags]
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def fault(served, name):
    models = json.loads(status(served, "--json"))["models"]
    return next((each["fault"] for each in models if each["name"] == name), None) or ""


@contextlib.contextmanager
def traffic(served, name):
    """Requests all the while, none of which may fail."""
    over = threading.Event()

    def send():
        while not over.wait(0.02):
            assert answer(served, name) is not None

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            over.set()
        sending.result()


def test_a_model_follows_its_files_and_a_broken_one_leaves_the_old_one_serving(served):
    folder = write_model(served.repository, "m", model(), adding(1)) / "m"
    eventually(lambda: answer(served, "m") == 1)
    with traffic(served, "m"):
        (folder / "2").mkdir()
        (folder / "2" / "weights").touch()
        eventually(lambda: "2/model.py is missing" in fault(served, "m"))
        (folder / "2" / "model.py").write_text("import no_such_module")
        eventually(lambda: "no_such_module" in fault(served, "m"))
        says(status(served), "m serves as it was", f'  File "{folder / "2" / "model.py"}", line 1')
        assert answer(served, "m") == 1
        hanging = served.directory / "hanging"
        (folder / "2" / "model.py").write_text(
            f"open({str(hanging)!r}, 'w'); __import__('time').sleep(600)"
        )
        eventually(hanging.exists)
        (folder / "2" / "model.py").write_text(adding(2))
        eventually(lambda: answer(served, "m") == 2)
        assert not fault(served, "m")
        shutil.rmtree(folder / "2")
        eventually(lambda: answer(served, "m") == 1)
    shutil.rmtree(folder)
    eventually(lambda: answer(served, "m") is None)


@pytest.mark.parametrize("method", ["initialize", "auto_complete_config"])
def test_a_load_that_hangs_is_named_by_what_waits_for_it_and_ends_at_an_edit(served, method):
    hanging, stuck, later = served.directory / method, f"stuck_{method}", f"after_{method}"
    hangs = f"open({str(hanging)!r}, 'w'); __import__('time').sleep(600)"
    source = f"{hangs}\nclass TritonPythonModel:\n    def {method}(*_): pass"
    write_model(served.repository, stuck, model(), source)
    eventually(hanging.exists)
    write_model(served.repository, later, model(), adding(2))
    eventually(lambda: f"waits for {stuck!r} to load" in fault(served, later))
    write_model(served.repository, stuck, model(), adding(1))
    eventually(lambda: (answer(served, stuck), answer(served, later)) == (1, 2))
    eventually(lambda: not fault(served, later))


def completing_at(gate, first=""):
    """A model that completes its configuration once the file `gate` exists, and logs each try."""
    return f"""import pathlib, time
class TritonPythonModel:
    def auto_complete_config(config):
        {first}
        print("asked", file=open({f"{gate}.tries"!r}, "a"), flush=True)
        while not pathlib.Path({str(gate)!r}).exists():
            time.sleep(0.02)
        return config
"""


def outlast_some_looks(served, name):
    """Each look must see a new model, and say that it waits."""
    for later in (f"{name}_{number}" for number in range(4)):
        write_model(served.repository, later, model(), adding(1))
        eventually(lambda later=later: f"it waits for {name!r} to load" in fault(served, later))


def test_a_model_that_writes_into_its_folder_may_complete_its_configuration(served, tmp_path):
    note = "pathlib.Path(__file__).with_name('log').write_text('began')"
    gate, tries = tmp_path / "gate", tmp_path / "gate.tries"
    write_model(served.repository, "writer", model(), completing_at(gate, note))
    try:
        eventually(tries.exists)
        outlast_some_looks(served, "writer")
        assert tries.read_text() == "asked\n"
    finally:
        shutil.rmtree(served.repository / "writer")


def test_a_slow_model_is_not_begun_again_for_another_which_is_not_blamed(served, tmp_path):
    write_model(served.repository, "broken", model(), "import no_such_module")
    eventually(lambda: "no_such_module" in fault(served, "broken"))
    gate, tries = tmp_path / "gate", tmp_path / "gate.tries"
    write_model(served.repository, "slow", model(), completing_at(gate))
    try:
        eventually(tries.exists)
        write_model(served.repository, "broken", model(), adding(3))
        outlast_some_looks(served, "slow")
        assert tries.read_text() == "asked\n"
        gate.touch()
        eventually(lambda: answer(served, "broken") == 3)
    finally:
        shutil.rmtree(served.repository / "slow")


def test_a_step_that_no_longer_fits_waits_for_its_ensemble(served):
    write_model(served.repository, "e", ensemble(step("part", "X", "Y")))
    eventually(lambda: "unknown model" in fault(served, "e"))
    write_model(served.repository, "part", model(), adding(1))
    eventually(lambda: answer(served, "e") == 1)
    with traffic(served, "e"):
        write_model(served.repository, "part", model(outputs=["Z"]), adding(2, "Z"))
        eventually(lambda: "waits for its ensemble 'e'" in fault(served, "part"))
        assert answer(served, "e") == 1
    write_model(served.repository, "e", ensemble(step("part", "X", {"Z": "Y"})))
    eventually(lambda: not fault(served, "part"))

    def follows():  # A request that began under the old graph may meet the new step.
        with contextlib.suppress(batchline.InvalidRequest):
            return answer(served, "e") == 2

    eventually(follows)


def test_ensembles_that_swap_places_over_a_broken_step_leave_the_old_ones_serving(site):
    """While the new ones are dropped one by one, the new `a` and the old `c` contain each other."""

    def over(name):
        return ensemble(step(name, "X", "Y"))

    working, broken = (model(), adding(1)), (model(), "import no_such_module")
    old, new, link = (site.directory / name for name in ("old", "new", "link"))
    write_repository(old, {"a": over("m"), "c": over("a"), "m": working})
    write_repository(new, {"a": over("c"), "b": over("m"), "c": over("m"), "m": broken})
    site.repository.symlink_to(old)
    worker = site.worker(*FLAGS).ready()
    link.symlink_to(new)
    link.replace(site.repository)
    eventually(lambda: "did not load" in fault(site, "a"))
    assert answer(site, "m") == 1
    assert worker.stop() == 0


def test_a_loop_that_workers_with_different_copies_have_registered_cannot_be_called(tmp_path):
    registered = {}
    for outer, inner in ("ab", "ba"):
        models = {outer: ensemble(step(inner, "X", "Y")), inner: model()}
        copy = load_repository(write_repository(tmp_path / outer, models))
        registered[outer] = copy.models[outer]
    view = FleetView(registered, Fleet((Member("coordinator", endpoint={"host": "unused"}),)))
    assert not view.can_be_called("a", None)
    assert not list(view.needed_instances("a", None, ["Y"]))


def test_a_change_of_mode_is_no_change_for_a_poll(tmp_path):
    write_model(tmp_path, "m", model(), adding(1))
    before = stamp_models([tmp_path])
    time.sleep(0.02)  # An inode's time moves in the kernel's ticks.
    (tmp_path / "m/1/model.py").chmod(0o755)
    assert stamp_models([tmp_path]) == before
    write_model(tmp_path, "m", model(), adding(10))
    assert stamp_models([tmp_path]) != before


def test_an_ensembles_new_version_is_a_change_for_a_poll(tmp_path):
    write_model(tmp_path, "e", ensemble(step("m", "X", "Y")))
    before = stamp_models([tmp_path])
    (tmp_path / "e" / "2").mkdir()
    assert stamp_models([tmp_path]) != before
