"""A repository whose links are repointed, or that goes away, under a running worker."""

import os
import signal

import pytest

from batchline.broker.fleet.control import Order, give_orders
from batchline.broker.fleet.membership import read_fleet
from support import eventually, says
from support.models import model, triton, write_model

# Answers with the number in its code, the one in a file that it reads each time, and its process.
SOURCE = triton("""
    def initialize(self, args):
        self.path = os.path.join(args["model_repository"], args["model_version"], "number")

    def execute(self, requests):
        y = np.array([[NUMBER, int(open(self.path).read()), os.getpid()]], np.int32)
        return [pb.InferenceResponse([pb.Tensor("Y", y)])]
""")


def write(root, number):
    write_model(root, "m", model(), f"{SOURCE}\nNUMBER = {number}\n")
    (root / "m/1/number").write_text(str(number))


def start(site):
    return site.worker("--model-control-mode", "explicit", "--load-model", "m").ready()


def answer(site):
    return site.client.infer("m", {"X": [[0]]})["Y"][0].tolist()


def load(site, name="m"):
    """Returns the worker's error, or None."""
    give_orders(site.broker, {name: (order := Order(True))})

    def outcome():
        [worker] = read_fleet(site.broker).members
        found = worker.outcomes.get(name, [""])
        return found[0] == order.revision and found

    return eventually(outcome)[1]


@pytest.mark.parametrize("linked", ["", "m", "m/1"])
def test_a_repointed_link_changes_the_model_at_the_next_load_and_no_sooner(site, linked):
    link, targets = site.repository / linked, []
    for number, root in enumerate([site.repository, site.directory / "next"]):
        write(root, number)
        targets.append((root / linked).rename(site.directory / f"release.{number}"))
    link.symlink_to(targets[0])
    worker = start(site)
    link.unlink()
    link.symlink_to(targets[1])
    *numbers, pid = answer(site)
    assert numbers == [0, 0]
    os.kill(pid, signal.SIGKILL)
    assert answer(site)[:2] == [0, 0]
    assert load(site) is None
    eventually(lambda: answer(site)[:2] == [1, 1], "the new model")
    assert worker.stop() == 0
    assert list(site.scratch.iterdir()) == []


def test_reloads_of_a_linked_model_do_not_pile_up_folders(site):
    write(site.repository, 0)
    link = site.repository / "m"
    link.symlink_to(link.rename(site.directory / "release"))
    worker = start(site)
    for number in (1, 2, 3):
        write(site.repository, number)
        assert load(site) is None
        eventually(lambda: len(read_fleet(site.broker).instances()) == 1, "the old one to leave")
        assert answer(site)[:2] == [number, number]
    assert len(list(site.scratch.glob("batchline-*/m"))) == 2
    assert worker.stop() == 0


@pytest.mark.parametrize("changed", ["1/model.py", "1/more/values.py", "values.py"])
def test_a_reload_runs_code_that_has_changed_in_neither_size_nor_date(site, monkeypatch, changed):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    write(site.repository, 0)
    main, file = site.repository / "m/1/model.py", site.repository / "m" / changed
    if file != main:
        module = changed.removeprefix("1/").removesuffix(".py").replace("/", ".")
        main.write_text(f"{SOURCE}\nfrom {module} import NUMBER\n")
        file.parent.mkdir(exist_ok=True)
        file.write_text("NUMBER = 0\n")
    os.utime(file, (0, 0))
    start(site)
    assert answer(site)[0] == 0
    file.write_text(file.read_text().replace("NUMBER = 0", "NUMBER = 7"))
    os.utime(file, (0, 0))
    assert load(site) is None
    eventually(lambda: answer(site)[0] == 7, "the new code")


def test_a_repository_that_is_away_fails_loads_and_stops_nothing(site):
    write(site.repository, 0)
    worker = start(site)
    *_, pid = answer(site)
    away = site.repository.rename(site.directory / "away")
    says(load(site), "is not a folder")
    says(load(site, "other"), "is not a folder")
    eventually(lambda: "the loaded models go on serving" in worker.output)
    away.rename(site.repository)
    assert answer(site) == [0, 0, pid]

    write(site.repository, 10)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: "model.py, which has changed since the model was loaded" in worker.output)


def test_a_link_that_is_repointed_within_the_models_folder_changes_the_model(site):
    link = site.repository / "m/1"
    for number in range(2):
        write(site.repository, number)
        link.rename(link.with_name(f"release.{number}"))
    link.symlink_to("release.0")
    start(site)
    link.unlink()
    link.symlink_to("release.1")
    assert load(site) is None
    eventually(lambda: answer(site)[:2] == [1, 1], "the new model")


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
    assert site.client.infer("m", {"X": [[0]]})["Y"].item() == 7


def test_a_model_whose_folder_is_a_link_sees_its_own_name_and_its_neighbours(site):
    source = triton("""
        def initialize(self, args):
            root, name = os.path.split(args["model_repository"])
            self.y = int(open(os.path.join(root, f"{name}.number")).read())

        def execute(self, requests):
            return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[self.y]]))])]
    """)
    folder = write_model(site.repository, "m", model(), source) / "m"
    folder.symlink_to(folder.rename(site.directory / "release"))
    (site.repository / "m.number").write_text("7")
    site.worker().ready()
    assert site.client.infer("m", {"X": [[0]]})["Y"].item() == 7
