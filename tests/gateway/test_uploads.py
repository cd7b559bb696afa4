"""Loads that carry files, and loads that a model asks for."""

import asyncio
import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc
import tritonclient.http

import batchline
from batchline.broker.fleet import loader
from batchline.broker.fleet.control import give_orders, read_orders
from batchline.broker.fleet.uploads import store_upload
from batchline.client.internals import redis_of
from batchline.core.errors import ConfigError
from batchline.gateway import registry_cache
from batchline.repository.loading import load_repository
from support import eventually, says
from support.gateway import Http, body_of
from support.models import ensemble, model, native, step, triton
from support.processes import WAIT_AT_GATE

EXPLICIT = ["--model-control-mode", "explicit"]
FLAGS = ["--gateway=1", *EXPLICIT, "--allow-load-files=true", "--load-model", "manager"]
MANAGER = triton("""
    def initialize(self, args):
        try:
            pb.load_model("m")
        except pb.TritonModelException as error:
            self.too_early = str(error)

    async def execute(self, requests):
        said = {"said": str(eval(json.loads(requests[0].parameters())["code"]))}
        return [pb.InferenceResponse([pb.Tensor("Y", np.int32([[0]]))], parameters=said)]
    """)
MODELS = {"manager": (model(), MANAGER), "m": model(), "over": ensemble(step("sent", "X", "Y"))}
TENSOR = {"data_type": "TYPE_INT32", "dims": [-1]}
CONFIG = json.dumps(model(inputs=[TENSOR | {"name": "X"}], outputs=[TENSOR | {"name": "Y"}]))


def adding(number):
    return {"file:1/model.py": native(f'return {{"Y": inputs["X"] + {number}}}').encode()}


def load(http, name, files, config=CONFIG):
    encoded = {path: base64.b64encode(data).decode() for path, data in files.items()}
    parameters = encoded | {"config": config}
    return http.post(f"/v2/repository/models/{name}/load", {"parameters": parameters})


def test_a_model_loads_and_unloads_others(served):
    def ask(code):
        return served.client.infer("manager", {"X": [[0]]}, parameters={"code": code}).parameters[
            "said"
        ]

    says(ask("self.too_early"), "only once it has loaded")
    ready = "pb.is_model_ready('m')"
    assert ask(f"{ready}, pb.load_model('m'), {ready}") == "(False, None, True)"
    ask(f"pb.load_model('m', {CONFIG!r}, {adding(7)!r})")
    assert Http(served.role).infer("m", body_of([1])).output() == [8]
    assert ask(f"pb.unload_model('m'), {ready}") == "(None, False)"
    with pytest.raises(batchline.ModelError, match="no worker's repository has such a model"):
        ask("pb.load_model('absent')")


def test_files_make_a_model_for_every_worker_that_allows_them(served):
    http, uploads = Http(served.role), served.broker.registry_keys.uploads
    for protocol, number in (("grpc", 1), ("http", 2)):
        with getattr(tritonclient, protocol).InferenceServerClient(
            served.role.listens(protocol)
        ) as client:
            client.load_model("sent", config=CONFIG, files=adding(number))
        assert http.infer("sent", body_of([1])).output() == [1 + number]
    says(load(http, "sent", {"file:1/model.py": b"import no_such_module"}).error, "no_such_module")
    assert http.post("/v2/repository/models/over/load").status == 200
    assert http.infer("over", body_of([1])).output() == [3]
    assert served.redis.hlen(uploads) == 1
    assert not (served.repository / "sent").exists()
    with pytest.raises(ConfigError, match="upgrade_to_load_files"):  # As an older worker reads it.
        load_repository(served.repository, ["m"], {"m": read_orders(served.broker)["sent"].config})

    for name in ("over", "manager"):
        http.post(f"/v2/repository/models/{name}/unload")
    unwilling = served.worker(*EXPLICIT).ready()
    says(unwilling.output, "--allow-load-files")
    assert load(http, "sent", adding(3)).status == 501
    assert unwilling.stop() == 0
    http.post("/v2/repository/models/sent/unload")
    assert served.redis.hlen(uploads) == 0
    assert http.post("/v2/repository/models/manager/load").status == 200


def test_a_files_base64_may_be_broken_into_lines(served):
    http = Http(served.role)
    wrapped = {path: base64.encodebytes(data).decode() for path, data in adding(4).items()}
    body = {"parameters": wrapped | {"config": CONFIG}}
    assert http.post("/v2/repository/models/wrapped/load", body).status == 200
    assert http.infer("wrapped", body_of([1])).output() == [5]
    http.post("/v2/repository/models/wrapped/unload")


def test_a_files_path_may_have_dots_for_the_folder_that_it_is_in(served):
    http, code = Http(served.role), adding(6)["file:1/model.py"]
    assert load(http, "dotted", {"file:./1/./model.py": code}).status == 200
    assert http.infer("dotted", body_of([1])).output() == [7]
    says(load(http, "dotted", adding(1) | {"file:./1/model.py": code}).error, "twice")
    for path in ("./../x", ".//x", "1/."):
        says(load(http, "dotted", {f"file:{path}": code}).error, "plain path")
    http.post("/v2/repository/models/dotted/unload")


async def load_and_unload(served, name):
    """With a loader in this process, where a test can patch it."""
    async with batchline.AsyncClient(served.url) as client:
        models = loader.ModelLoader(registry_cache.RegistryCache(served.broker, redis_of(client)))
        await models.load(name, CONFIG, loader.files_among(adding(5)))
        assert (await client.infer(name, {"X": [[1]]}))["Y"].item() == 6
        await models.unload(name, dependents=False)


def test_files_may_take_longer_to_store_than_a_health_check_may(served, monkeypatch):
    def store_slowly(broker, upload):
        time.sleep(1.1)
        return store_upload(broker, upload)

    monkeypatch.setattr(registry_cache, "_PATIENCE_S", 1)
    monkeypatch.setattr(loader, "store_upload", store_slowly)
    asyncio.run(load_and_unload(served, "heavy"))


def test_an_unload_that_overtakes_a_reload_leaves_the_files_of_neither(served, tmp_path):
    http, uploads = Http(served.role), served.broker.registry_keys.uploads
    hangs = f"import time; open({str(tmp_path / 'loading')!r}, 'w'); time.sleep(600)"
    assert load(http, "overtaken", adding(1)).status == 200
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(load, http, "overtaken", {"file:1/model.py": hangs.encode()})
        eventually((tmp_path / "loading").exists)
        assert http.post("/v2/repository/models/overtaken/unload").status == 200
        says(reloading.result().error, "meanwhile")
    assert served.redis.hlen(uploads) == 0


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_load_that_overtakes_a_reload_leaves_only_the_standing_files(served, gate, is_sound):
    http, uploads = Http(served.role), served.broker.registry_keys.uploads
    waits = f"import os, pathlib, time\nparameters = {gate.parameters!r}\n{WAIT_AT_GATE}\n".encode()
    slow = {path: waits + code for path, code in adding(2).items()}
    last = adding(3) if is_sound else {"file:1/model.py": b"import no_such_module"}
    assert load(http, "raced", adding(1)).status == 200
    with ThreadPoolExecutor() as pool:
        reloading = pool.submit(load, http, "raced", slow)
        gate.entered()
        overtaken = read_orders(served.broker)["raced"]
        overtaking = pool.submit(load, Http(served.role), "raced", last)
        eventually(lambda: read_orders(served.broker)["raced"] != overtaken)
        gate.open()
        assert overtaking.result().status == (200 if is_sound else 400)
        if is_sound:
            says(reloading.result().error, "meanwhile")
        else:
            assert reloading.result().status == 200
    assert http.infer("raced", body_of([1])).output() == [4 if is_sound else 3]
    left, standing = served.redis.hkeys(uploads), read_orders(served.broker)["raced"]
    http.post("/v2/repository/models/raced/unload")
    assert left == [standing.upload.encode()]


def test_a_load_that_ends_while_another_stores_its_files_leaves_none_behind(served, monkeypatch):
    http, uploads = Http(served.role), served.broker.registry_keys.uploads
    before = served.redis.hkeys(uploads)

    def store_after_another_load(broker, upload):
        assert load(http, "passed", adding(1)).status == 200
        return store_upload(broker, upload)

    monkeypatch.setattr(loader, "store_upload", store_after_another_load)
    asyncio.run(load_and_unload(served, "passed"))
    assert served.redis.hkeys(uploads) == before


def test_an_order_that_redis_goes_back_to_keeps_its_files(served, monkeypatch):
    def give_and_lose(broker, orders):
        give_orders(broker, replaced := give_orders(broker, orders))
        return replaced

    http = Http(served.role)
    assert load(http, "undone", adding(1)).status == 200
    monkeypatch.setattr(loader, "give_orders", give_and_lose)
    with pytest.raises(batchline.Unavailable):
        asyncio.run(load_and_unload(served, "undone"))
    uploads, standing = served.broker.registry_keys.uploads, read_orders(served.broker)["undone"]
    assert served.redis.hexists(uploads, standing.upload)
    http.post("/v2/repository/models/undone/unload")
    served.redis.delete(uploads)  # A real loss would have taken the later files too.


@pytest.mark.parametrize("path", ["../x", "1/../../x", "{}/x", "", "1//x", "1/model.py/x", "a\0"])
def test_a_file_stays_inside_its_models_folder(served, tmp_path, path):
    reply = load(Http(served.role), "stray", adding(1) | {f"file:{path.format(tmp_path)}": b"x"})
    assert reply.status == 400
    assert "stray" not in read_orders(served.broker)


def test_files_need_a_configuration_and_base64(served):
    http = Http(served.role)
    says(load(http, "stray", adding(1), config=None).error, "'config'")
    reply = http.post("/v2/repository/models/stray/load", {"parameters": {"file:1/a": "?"}})
    says(reply.error, "base64")
