"""Decides what a call from one model to another can expect of the fleet."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...broker.fleet.membership import Fleet
from ...core.config import ModelConfig
from ...core.graph import needed_steps


@dataclass(frozen=True)
class Outlook:
    """The registry at one moment."""

    models: Mapping[str, ModelConfig]
    fleet: Fleet

    def is_ready(self, model: str, version: int | None) -> bool:
        config = self.models.get(model)
        if config is None or version not in (None, *config.versions):
            return False
        if config.is_ensemble:
            steps = (self.is_ready(step.model, step.version) for step in config.steps)
            return bool(self.fleet.endpoints()) and all(steps)
        return any(self._instances(config, version).values())

    def deadlock(
        self, model: str, version: int | None, outputs: Iterable[str], callers: Iterable[str]
    ) -> ModelConfig | None:
        """A model that the call needs, and all of whose instances are waiting for the call."""
        for config, pinned in self._needed(model, version, outputs):
            instances = self._instances(config, pinned).keys()
            if instances and instances <= set(callers):
                return config
        return None

    def _needed(
        self, model: str, version: int | None, outputs: Iterable[str]
    ) -> Iterator[tuple[ModelConfig, int | None]]:
        if (config := self.models.get(model)) is None:
            return
        if not config.is_ensemble:
            yield config, version
            return
        for step in needed_steps(config, tuple(outputs) or config.outputs):
            yield from self._needed(step.model, step.version, step.output_map)

    def _instances(self, config: ModelConfig, version: int | None) -> dict[str, bool]:
        """Their ids, and whether each is ready."""
        wanted = config.name, config.versions[-1] if version is None else version
        return {
            name: instance["ready"]
            for member in self.fleet.members
            for name, instance in member.instances.items()
            if (instance["model"], instance["version"]) == wanted
        }
