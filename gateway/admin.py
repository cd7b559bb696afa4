"""Everything but inference, for both protocols: health, reports and model control."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from ..broker.connection.client import RedisClient
from ..broker.fleet.loader import ModelLoader, files_among
from ..broker.fleet.view import IndexEntry
from ..broker.telemetry.statistics import read_statistics
from ..core.config import ModelConfig, TensorSpec
from ..core.errors import InvalidRequest, Unavailable
from ..core.names import brief
from ..monitoring.reports import Report, model_statistics
from .calls import parse_version
from .registry_cache import RegistryCache
from .shared_memory import Regions
from .tool_settings import ToolSettings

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
_SWITCH_VALUES = {"true": True, "1": True, "false": False, "0": False}
#: The package's version is read at import. Later the process may be out of file descriptors, and
#: `importlib.metadata` would cache that failure as "not installed".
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
        self._registry = registry
        self.regions = regions
        self.settings = ToolSettings(registry)
        extensions = list(_EXTENSIONS)
        if regions.is_allowed:
            extensions.append("system_shared_memory")
        self.server_metadata = {"name": server_name, "version": _VERSION, "extensions": extensions}
        self._allows_control = allows_control
        self._strict_readiness = strict_readiness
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
        """Why the model is not ready, if it is not."""
        try:
            return (await self._registry.current()).obstacle(name, parse_version(version))
        except Unavailable as error:
            return str(error)

    async def config(self, name: str, version: str) -> ModelConfig:
        return (await self._registry.current()).model(name, parse_version(version))

    async def metadata(self, name: str, version: str) -> Report:
        config = await self.config(name, version)
        wanted = parse_version(version)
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
        view = await self._registry.current()
        wanted = parse_version(version)
        configs = [view.model(name, wanted)] if name else list(view.models.values())

        def read(broker: RedisClient) -> list[Report]:
            reports = []
            for config in configs:
                counts = read_statistics(broker, config.name)
                for number in config.versions:
                    if wanted in (None, number):
                        reports.append(model_statistics(config.name, number, counts[number]))
            return reports

        return {"model_stats": await self._registry.run(read)}

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        if not isinstance(config := parameters.get("config"), str | None):
            raise InvalidRequest("the parameter 'config' must be a string that holds JSON")
        await self._loader().load(name, config, files_among(parameters))

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        given = parameters.get("unload_dependents") or False
        if (dependents := _SWITCH_VALUES.get(str(given).lower())) is None:
            raise InvalidRequest(f"unload_dependents must be true or false, not {brief(given)}")
        await self._loader().unload(name, dependents=dependents)

    def _loader(self) -> ModelLoader:
        if not self._allows_control:
            raise Unavailable(
                "explicit model load / unload is not allowed unless the workers run with "
                "--model-control-mode explicit, and the gateway does not run with `none` or `poll`"
            )
        return ModelLoader(self._registry)


def _tensor_metadata(spec: TensorSpec) -> Report:
    return {"name": spec.name, "datatype": spec.datatype, "shape": list(spec.full_dims)}


def _index_report(entry: IndexEntry) -> Report:
    if entry.version is None:
        return {"name": entry.name}
    report = {"name": entry.name, "version": str(entry.version), "state": "READY"}
    if entry.obstacle is not None:
        report |= {"state": "UNAVAILABLE", "reason": entry.obstacle}
    return report
