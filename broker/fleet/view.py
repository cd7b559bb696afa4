"""What the registry said at one moment, and what follows from that for a request."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from ...core.config import ModelConfig
from ...core.errors import NotFound
from ...core.graph import needed_steps, with_steps
from ...core.names import brief, suggest
from .membership import SERVING, Fleet, Member


class FleetView:
    """The registered models and the members that run them, as read at one moment."""

    def __init__(self, registered: Mapping[str, ModelConfig], fleet: Fleet) -> None:
        self.registered = registered
        self.fleet = fleet
        #: The models that are loaded. An ensemble is not, while one of its steps is not.
        self.models = {
            name: registered[name] for name in sorted(registered) if has_all_steps(name, registered)
        }
        serving = [member for member in fleet.members if member.state == SERVING]
        self.workers: list[Member] = [member for member in serving if not member.endpoint]
        #: Why some worker has not loaded these models as their files now are.
        self.faults = {name: why for w in self.workers for name, why in w.faults.items()}
        self._coordinators = [member for member in serving if member.endpoint]
        #: Each model and version that has a ready instance.
        self._running = {
            (instance["model"], instance["version"])
            for worker in self.workers
            for instance in worker.instances.values()
            if instance["ready"]
        }

    def find(self, name: str, version: int | None) -> ModelConfig | None:
        """The model, if it is loaded and has that version."""
        config = self.models.get(name)
        return config if config and (version is None or version in config.versions) else None

    def model(self, name: str, version: int | None = None) -> ModelConfig:
        """Raises `NotFound`."""
        if (config := self.models.get(name)) is None:
            if self.is_on_disk(name):
                raise NotFound(f"model {name!r} is not loaded")
            raise NotFound(f"there is no model {brief(name)}; {suggest(name, self.models)}")
        config.resolve_version(version)
        return config

    def obstacle(self, name: str, version: int | None = None) -> str | None:
        """Why a request for this model would not be run now, if it would not."""
        try:
            config = self.model(name, version)
        except NotFound as error:
            return str(error)
        if not config.is_ensemble:
            version = config.resolve_version(version)
            running = (name, version) in self._running
            return None if running else f"{config} version {version} has no live instance"
        if not self._coordinators:
            return f"{config} has no live coordinator"
        steps = self.steps(name)
        if all(steps.intersection(member.out_of_reach) for member in self._coordinators):
            return f"{config} has no coordinator that all of its steps' instances have reached"
        return next(filter(None, (self.obstacle(s.model, s.version) for s in config.steps)), None)

    def can_be_called(self, name: str, version: int | None) -> bool:
        """Whether another model's call would be run now. Unlike new requests, calls are also run
        by members that are starting or draining.
        """
        if (config := self.find(name, version)) is None:
            return False
        if config.is_ensemble:
            steps = (self.can_be_called(step.model, step.version) for step in config.steps)
            return bool(self.fleet.endpoints()) and all(steps)
        return any(self._instances(config, version).values())

    def needed_instances(
        self, name: str, version: int | None, outputs: Iterable[str], path: tuple[str, ...] = ()
    ) -> Iterator[tuple[ModelConfig, set[str]]]:
        """Each model that must run to make these outputs, with the ids of its instances.

        `path` has the ensembles above. Workers whose repositories differ can register a loop.
        """
        if (config := self.registered.get(name)) is None or name in path:
            return
        if config.is_ensemble:
            for step in needed_steps(config, tuple(outputs) or config.outputs):
                yield from self.needed_instances(
                    step.model, step.version, step.output_map, (*path, name)
                )
        elif instances := self._instances(config, version):
            yield config, set(instances)

    def steps(self, name: str) -> set[str]:
        """The models in an ensemble, at any depth."""
        return with_steps([name], self.models) - {name}

    def is_on_disk(self, name: str) -> bool:
        return any(name in worker.index for worker in self.workers)

    def server_obstacle(self) -> str | None:
        """Why the server as a whole is not ready, or None if it is.

        A registered model that no live worker's repository has is a leftover, and does not count.
        """
        if not self.workers:
            return "no worker is serving"
        offered = {name for worker in self.workers for name in worker.index} & self.models.keys()
        versions = ((name, v) for name in sorted(offered) for v in self.models[name].versions)
        return next(filter(None, (self.obstacle(*version) for version in versions)), None)

    def index(self) -> Iterator["IndexEntry"]:
        """The rows of Triton's repository index: each model that is loaded or on a disk."""
        on_disk: dict[str, set[int]] = {name: set() for name in self.models}
        for worker in self.workers:
            for name, versions in worker.index.items():
                on_disk.setdefault(name, set()).update(versions)
        for name in sorted(on_disk):
            if config := self.models.get(name):
                for version in config.versions:
                    yield IndexEntry(name, version, self.obstacle(name, version))
            else:
                yield from self._index_unloaded(name, on_disk[name])

    def _index_unloaded(self, name: str, versions: set[int]) -> list["IndexEntry"]:
        """The rows of a model that is not loaded. `versions` are its folders on the disks."""
        outcomes = (worker.outcomes or {} for worker in self.workers)
        # An order that succeeded, such as an unload, adds a None.
        errors = [outcome[name].error for outcome in outcomes if name in outcome]
        if name in self.faults:
            errors.append(self.faults[name])
        if not errors:  # Nobody has asked for the model.
            return [IndexEntry(name, None, "unloaded")]
        reason = next(filter(None, errors), "unloaded")
        return [IndexEntry(name, version, reason) for version in sorted(versions) or [1]]

    def _instances(self, config: ModelConfig, version: int | None) -> dict[str, bool]:
        """The ids of one version's instances, and whether each is ready."""
        wanted = config.versions[-1] if version is None else version
        instances = self.fleet.instances_of(config.name).items()
        return {name: about["ready"] for name, about in instances if about["version"] == wanted}


@dataclass(frozen=True)
class IndexEntry:
    """One row of the repository index."""

    name: str
    #: None for a model that was never asked for.
    version: int | None
    #: Why this version is not ready, or None if it is.
    obstacle: str | None


def has_all_steps(name: str, models: Mapping[str, ModelConfig], path: tuple[str, ...] = ()) -> bool:
    """Whether the model is registered, and so are its steps at any depth."""
    if name not in models or name in path:
        return False
    return all(has_all_steps(step.model, models, (*path, name)) for step in models[name].steps)
