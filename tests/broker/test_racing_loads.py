"""Loads and unloads of one model that all give their orders before a worker carries one out."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from batchline.broker.fleet import loader
from batchline.broker.fleet.control import read_orders
from batchline.broker.fleet.membership import OrderOutcome
from batchline.broker.fleet.uploads import read_upload
from batchline.core.errors import BatchlineError
from support import PATIENCE_S

CALLS = ["good files", "broken files", "good config", "broken config", "unload"]


class FakeFleet:
    """One worker, which carries out the standing order of `m` at once unless it `is_busy`."""

    def __init__(self, broker):
        self.broker, self.is_busy = broker, False

    @property
    def standing(self):
        return read_orders(self.broker).get("m")

    def config_of(self, order):
        upload = order.upload and read_upload(self.broker, order.upload)
        return upload.config if upload else order.config

    async def run(self, action, *, is_long=False):
        await asyncio.sleep(0)
        return action(self.broker)

    async def current(self):
        outcomes = {}
        if (order := self.standing) and not self.is_busy:
            fails = order.load and "good" not in self.config_of(order)
            outcomes["m"] = OrderOutcome(order.revision, "broken" if fails else None)
        worker = SimpleNamespace(takes_orders=True, takes_uploads=True, outcomes=outcomes)
        return SimpleNamespace(workers=[worker], models={"m": None}, steps=lambda name: [])

    async def begin(self, call):
        """Returns the call's task once its order stands. Each config is the call's own words."""
        models, before = loader.ModelLoader(self), self.standing
        files = {"1/model.py": b""} if "files" in call else {}
        task = asyncio.create_task(
            models.unload("m", dependents=False)
            if call == "unload"
            else models.load("m", call, files)
        )
        while self.standing == before:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return task


@pytest.fixture
def fleet(site, monkeypatch):
    monkeypatch.setattr(loader, "_POLL_S", 0)
    return FakeFleet(site.broker)


@pytest.mark.parametrize("count", [2, 3])
def test_the_last_sound_order_stands_and_only_its_files_are_left(site, fleet, count):
    async def race(calls):
        await (await fleet.begin("good files"))
        expected, fleet.is_busy, tasks = fleet.standing, True, []
        for call in calls:
            tasks.append(await fleet.begin(call))
            expected = expected if "broken" in call else fleet.standing
        fleet.is_busy = False
        results = await asyncio.gather(*tasks, return_exceptions=True)
        for call, result in zip(calls, results, strict=True):
            assert isinstance(result, BatchlineError) or (result is None and "broken" not in call)
        assert fleet.standing == expected, calls
        left = site.redis.hkeys(site.broker.registry_keys.uploads)
        assert left == ([expected.upload.encode()] if expected.upload else []), calls

    for calls in itertools.product(CALLS, repeat=count):
        asyncio.run(asyncio.wait_for(race(calls), PATIENCE_S))


def test_good_files_are_kept_if_a_broken_load_is_never_withdrawn(fleet, monkeypatch):
    async def hang(*arguments):
        await asyncio.Future()

    async def race():
        await (await fleet.begin("good files"))
        good, fleet.is_busy = fleet.standing, True
        overtaken = await fleet.begin("broken files")
        await fleet.begin("broken config")
        fleet.is_busy = False
        with pytest.raises(BatchlineError, match="meanwhile"):
            await overtaken
        assert read_upload(fleet.broker, good.upload)

    monkeypatch.setattr(loader, "_WITHDRAWAL_S", 0.1)
    monkeypatch.setattr(loader.ModelLoader, "_withdraw", hang)
    asyncio.run(asyncio.wait_for(race(), PATIENCE_S))
