"""Keeps an eye on Redis and on the model while a run is under way."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from ...broker.connection.address import Address
from ...broker.connection.client import RedisClient, RedisError, describe_fault
from ...broker.fleet.registry import Catalog
from ...client.internals import result_of
from ...client.response import Response
from ...core.config import ModelConfig
from ...core.errors import NotFound, Unavailable
from ...core.names import suggest
from .rows import Stopped

CHECK_INTERVAL_S = 0.5

#: The configuration's fields that results depend on. The others may change during a run.
_RESULT_FIELDS = ("name", "backend", "input", "output", "parameters", "ensemble_scheduling")


def describe(models: Mapping[str, ModelConfig], name: str, version: int | None) -> object:
    """A value that changes if the results of the model or its steps might. Raises `NotFound`."""
    if (config := models.get(name)) is None:
        raise NotFound(f"there is no model {name!r}; {suggest(name, models)}")
    return [
        config.resolve_version(version),
        [config.document.get(field) for field in _RESULT_FIELDS],
        [(step.condition, describe(models, step.model, step.version)) for step in config.steps],
    ]


class Watch:
    """The model as it was when the run began, and whether the registry still has it so."""

    def __init__(self, address: Address, model: str, version: int | None) -> None:
        self._address, self._model, self._version = address, model, version
        self._broker = RedisClient(address)
        self._catalog = Catalog(self._broker)
        models = self._read()
        self.description = describe(models, model, version)
        self.config = models[model]
        #: How many checks have found Redis taking writes and the model unchanged.
        self.good_checks = 0

    async def keep_checking(self, patience_s: float, say: Callable[[str], None]) -> NoReturn:
        """Raises `Stopped` once the model has changed, or it or Redis has been gone too long."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_S)
            await self.confirm(patience_s, say, tries_write=True)
            self.good_checks += 1

    async def confirm(
        self, patience_s: float, say: Callable[[str], None], *, tries_write: bool = False
    ) -> None:
        """Returns once the registry has shown the model unchanged. Raises `Stopped`."""
        failing_since_s = None
        while True:
            try:
                models = await asyncio.to_thread(self._read, tries_write=tries_write)
                description = describe(models, self._model, self._version)
                break
            except (Unavailable, NotFound) as error:
                if failing_since_s is None:
                    failing_since_s = time.monotonic()
                    say(f"waiting for up to {patience_s:g} s: {error}")
                if time.monotonic() - failing_since_s >= patience_s:
                    raise Stopped(error) from None
            await asyncio.sleep(CHECK_INTERVAL_S)
        if description != self.description:
            raise Stopped(f"{self.config} has a new version or configuration")
        if failing_since_s is not None:
            say("carrying on")

    def check_version(self, response: Response) -> None:
        """Raises `Stopped` if another version has answered than the one that the run began with.

        Requests do not name that version, since naming one would put them in another queue.
        """
        expected = self.config.resolve_version(self._version)
        if (answered := result_of(response).version) not in (None, expected):
            raise Stopped(
                f"{self.config} answered with version {answered}, "
                f"but the run began with version {expected}"
            )

    def _read(self, *, tries_write: bool = False) -> dict[str, ModelConfig]:
        try:
            if tries_write:
                # A Redis can answer reads and refuse writes. This key never exists, so deleting it
                # changes nothing, and it lies on the server that has the model's queue.
                self._broker.call("DEL", self._broker.model_keys(self._model).sender("probe"))
            return self._catalog.read()
        except RedisError as error:
            raise Unavailable(describe_fault(self._address, error)) from None
