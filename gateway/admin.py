"""Everything but inference, for both protocols: health, reports and model control."""

import asyncio
import importlib.metadata
from collections.abc import Mapping
from typing import Any

from ..broker.connection.client import RedisClient
from ..broker.fleet.control import Order, give_orders, read_orders, withdraw_order
from ..broker.fleet.view import FleetView, IndexEntry
from ..broker.telemetry.statistics import read_statistics
from ..core.config import ModelConfig, TensorSpec
from ..core.errors import InvalidRequest, NotFound, Unavailable, Unsupported
from ..core.names import brief, is_safe_name
from ..monitoring.reports import Report, model_statistics
from .calls import parse_version
from .registry_cache import RegistryCache
from .shared_memory import Regions
from .tool_settings import ToolSettings

_POLL_S = 0.05
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "generate",
    "jobs",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
)
#: Read at once: a look-up that fails for lack of open files is remembered as "not installed".
_VERSION = next((d.version for d in importlib.metadata.distributions(name="batchline")), "unknown")


class Admin:
    """Answers from the fleet's registry, and gives workers their orders to load and unload."""

    def __init__(
        self,
        registry: RegistryCache,
        regions: Regions,
        server_name: str,
        allows_control: bool,
        strict_readiness: bool,
    ) -> None:
        self._registry, self.regions = registry, regions
        self.settings = ToolSettings(registry)
        extensions = [*_EXTENSIONS, *["system_shared_memory"] * regions.is_allowed]
        self.server_metadata = {"name": server_name, "version": _VERSION, "extensions": extensions}
        self._allows_control, self._strict_readiness = allows_control, strict_readiness
        #: This gateway is about to stop.
        self.draining = False

    async def server_obstacle(self) -> str | None:
        """Why the server is not ready, if it is not."""
        if self.draining:
            return "the gateway is shutting down"
        try:
            view = await self._registry.current()
        except Unavailable as error:
            return str(error)
        return view.server_obstacle() if self._strict_readiness else None

    async def model_obstacle(self, name: str, version: str) -> str | None:
        try:
            return (await self._registry.current()).obstacle(name, parse_version(version))
        except Unavailable as error:
            return str(error)

    async def config(self, name: str, version: str) -> ModelConfig:
        return (await self._registry.current()).model(name, parse_version(version))

    async def metadata(self, name: str, version: str) -> Report:
        config, wanted = await self.config(name, version), parse_version(version)
        return {
            "name": config.name,
            "versions": list(map(str, config.versions if wanted is None else [wanted])),
            "platform": config.document["platform"] or config.backend,
            "inputs": list(map(_tensor_metadata, config.inputs.values())),
            "outputs": list(map(_tensor_metadata, config.outputs.values())),
        }

    async def index(self, only_ready: bool) -> list[Report]:
        reports = map(_index_report, (await self._registry.current()).index())
        return [report for report in reports if not only_ready or report.get("state") == "READY"]

    async def statistics(self, name: str, version: str) -> Report:
        """One model's statistics, or with no name, every model's."""
        view, wanted = await self._registry.current(), parse_version(version)
        configs = [view.model(name, wanted)] if name else list(view.models.values())

        def read(broker: RedisClient) -> list[Report]:
            return [
                model_statistics(config.name, number, counts[number])
                for config in configs
                for counts in [read_statistics(broker, config.name)]
                for number in config.versions
                if wanted in (None, number)
            ]

        return {"model_stats": await self._registry.run(read)}

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        """Returns once every worker that has the model serves it, as its files now are."""
        if any(key.startswith("file:") for key in parameters):
            raise Unsupported("a load cannot carry files; put them in the workers' repositories")
        if not isinstance(config := parameters.get("config"), str | None):
            raise InvalidRequest("the parameter 'config' must be a string that holds JSON")
        _, orders = await self._prepare(name)
        # Shielded, so that a caller that hangs up leaves no failed order for later workers.
        await asyncio.shield(self._load(name, Order(True, config), orders))

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        """Returns once the model takes no new requests. Workers finish those that are queued."""
        view, orders = await self._prepare(name)
        names = [name]
        if parameters.get("unload_dependents"):
            implied = {step for step in view.steps(name) if step in orders and orders[step].implied}
            others = view.models.keys() - implied - {name}
            names += implied.difference(*(view.steps(other) for other in others))
        await self._carry_out({name: Order(False) for name in names})

    async def _load(self, name: str, order: Order, before: dict[str, Order]) -> None:
        view, errors = await self._carry_out({name: order})
        if errors or name not in view.models:
            await self._registry.run(lambda b: withdraw_order(b, name, order, before.get(name)))
            if errors:
                raise InvalidRequest(f"failed to load {name!r}: {errors[0]}")
            raise NotFound(f"failed to load {name!r}: no worker's repository has such a model")
        # The steps get orders too, for later workers, and so that they outlast their ensemble.
        steps = [s for s in view.steps(name) if not (s in before and before[s].load)]
        await self._carry_out({step: Order(True, implied=True) for step in steps})

    async def _prepare(self, name: str) -> tuple[FleetView, dict[str, Order]]:
        view = await self._registry.current()
        if not self._allows_control or not any(w.outcomes is not None for w in view.workers):
            raise Unavailable(
                "explicit model load / unload is not allowed unless the workers run with "
                "--model-control-mode explicit, and the gateway does not run with `none`"
            )
        if not is_safe_name(name):
            raise NotFound(f"there is no model {brief(name)}")
        return view, await self._registry.run(read_orders)

    async def _carry_out(self, orders: dict[str, Order]) -> tuple[FleetView, list[str]]:
        """Give orders, and wait for the live workers' outcomes. Returns their errors."""
        await self._registry.run(lambda broker: give_orders(broker, orders))
        while True:
            # A later order that says the same is as good as ours.
            standing = await self._registry.run(read_orders)
            for name, ours in orders.items():
                later = standing.get(name, Order(False))
                if not ours.implied and (later.load, later.config) != (ours.load, ours.config):
                    raise Unavailable(f"another call has loaded or unloaded {name!r} meanwhile")
            view = await self._registry.current()
            outcomes = [
                (worker.outcomes.get(name, ["", None]), standing[name].revision)
                for worker in view.workers
                if worker.outcomes is not None
                for name in orders.keys() & standing.keys()
            ]
            if all(done == revision for (done, _), revision in outcomes):
                # A view reads the models before the members, so `view` may lack the change.
                errors = [error for (_, error), _ in outcomes if error]
                return await self._registry.current(), errors
            await asyncio.sleep(_POLL_S)


def _tensor_metadata(spec: TensorSpec) -> Report:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.full_dims)}


def _index_report(entry: IndexEntry) -> Report:
    if entry.version is None:
        return {"name": entry.name}
    report = {"name": entry.name, "version": str(entry.version), "state": "READY"}
    if entry.obstacle is not None:
        report |= {"state": "UNAVAILABLE", "reason": entry.obstacle}
    return report
