"""A model that is loaded into the test's own process."""

import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, Unpack

from ..client.requests import Inputs, Options, request_options
from ..client.response import Response, carries_response
from ..core.config import ModelConfig
from ..core.errors import BatchlineError, ConfigError, Unavailable, Unsupported
from ..core.messages import Result
from ..repository.model_folder import read_model_folder
from ..workers.backends import complete_config, load_backend
from ..workers.bls.caller import Replies
from ..workers.instance.warmup import warm_up
from ..workers.scheduling.task import Task
from ..workers.spec import InstanceSpec
from ..workers.supervisor.placement import place_instances
from .bench import Bench
from .imports import Imports, without_arguments
from .peers import Function, Listed, Peers, outside_event_loop, read
from .streaming import Streamer


@without_arguments()
def load(
    directory: str | os.PathLike[str],
    *,
    version: int | None = None,
    models: Mapping[str, "LoadedModel | Function"] | None = None,
) -> "LoadedModel":
    """Load the model in this folder, which holds its configuration and its version folders.

    `models` answers its calls to other models: each is a loaded model, or a function from a dict
    of inputs to a dict of outputs, or to several. A fault in the configuration raises
    `ConfigError`, and whatever the model's own code raises while it loads is raised as it is.
    """
    folder = Path(os.path.abspath(directory))  # noqa: PTH100 (a link's own name is the model's)
    config = _read_config(folder)
    spec = _spec(folder, config, config.resolve_version(version))
    if not spec.model_file.exists():
        raise ConfigError(f"{config}: {spec.model_file} is missing")
    return LoadedModel(spec, {} if models is None else models)


class LoadedModel:
    """Made by `load`. Its inputs, options, responses and errors are a client's."""

    def __init__(self, spec: InstanceSpec, models: Mapping[str, "LoadedModel | Function"]) -> None:
        self.version = spec.version
        self._config, self._id = spec.config, f"{spec.name}-{id(self)}"
        self._imports, self._lock, self._closed = Imports(spec), threading.RLock(), False
        host = Peers(self._id, models, self._imports.activate)
        self._imports.activate()
        try:
            self._backend = load_backend(spec, host)
            outside_event_loop(lambda: warm_up(self._backend)).result()
            self._bench = Bench(self._backend)
        except BaseException:
            self._imports.deactivate()
            raise
        self._streamer = Streamer(self._backend, self._bench) if spec.config.decoupled else None

    def infer(self, inputs: Inputs, **options: Unpack[Options]) -> Response:
        """Run one request."""
        [outcome] = self.infer_batch([(inputs, options)])
        if isinstance(outcome, BatchlineError):
            raise outcome
        return outcome

    def infer_batch(
        self, requests: Iterable[Inputs | tuple[Inputs, Options]]
    ) -> list[Response | BatchlineError]:
        """Run requests as if they had arrived together: each is its inputs, or those and options.

        They share batches as far as the configuration lets them. An error takes a response's place.
        """
        if self._config.decoupled:
            raise Unsupported(f"{self._config} is decoupled; read its responses with stream")
        items: list[Task | BatchlineError] = []
        for request in requests:
            inputs, options = request if isinstance(request, tuple) else (request, {})
            try:
                items.append(self._task(inputs, request_options(self._config.name, options)))
            except BatchlineError as error:
                items.append(error)
        results = iter(self._run([item for item in items if isinstance(item, Task)]))
        return [_outcome(i, next(results)) if isinstance(i, Task) else i for i in items]

    def stream(self, inputs: Inputs, **options: Unpack[Options]) -> "LocalStream":
        """A request with any number of responses. Leaving before the end cancels it."""
        fields = request_options(self._config.name, options)
        return LocalStream(fields.get("id", ""), self._open(inputs, fields))

    def close(self) -> None:
        """Cancel the streams that are open, and unload the model."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._imports.activate()
            try:
                if self._streamer is not None:
                    self._streamer.close()
                outside_event_loop(self._backend.unload).result()
            finally:
                self._imports.deactivate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, inputs: Inputs, fields: dict[str, Any]) -> Task:
        if self._closed:
            raise Unavailable(f"{self._config} has been unloaded")
        return self._bench.task(inputs, fields)

    def _run(self, tasks: list[Task]) -> list[Result]:
        def run() -> list[Result]:
            with self._lock:
                self._imports.activate()
                return self._bench.run(tasks)

        return outside_event_loop(run).result()

    def _open(self, inputs: Inputs, fields: dict[str, Any]) -> Replies:
        task = self._task(inputs, fields)
        if (streamer := self._streamer) is None:
            return Listed(self._config.name, iter(self._run([task])))

        def results() -> Iterator[Result]:
            while True:
                if not self._closed:
                    self._imports.activate()
                yield streamer.take(task)

        self._imports.activate()
        streamer.start(task)
        return Listed(self._config.name, results(), cancel=functools.partial(streamer.cancel, task))


class LocalStream(AbstractContextManager["LocalStream"], Iterator[Response]):
    """Use it with `with` and `for`. An error is raised after the responses that came before it."""

    def __init__(self, request_id: str, replies: Replies) -> None:
        self._id, self._results = request_id, read(replies)
        self._cancel = weakref.finalize(self, replies.cancel)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cancel()

    def __next__(self) -> Response:
        result = next(self._results)
        if result.error is None and not carries_response(result):
            raise StopIteration
        return Response(self._id, result)


def _outcome(task: Task, result: Result) -> Response | BatchlineError:
    return result.error or Response(task.request.id, result)


def _read_config(folder: Path) -> ModelConfig:
    if not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder; give the one that holds the version folders")
    draft = read_model_folder(folder)
    if draft.is_ensemble:
        raise ConfigError(f"{draft} needs a server; load its steps one by one")
    if draft.incomplete and not draft.faults:
        spec = _spec(folder, ModelConfig(draft.document, draft.versions), draft.versions[-1])
        imports = Imports(spec)
        imports.activate()
        try:
            draft.complete(complete_config(spec))
        finally:
            imports.deactivate()
    if draft.faults or draft.config is None:
        raise ConfigError("\n".join(f"{draft}: {fault.message}" for fault in draft.faults))
    return draft.config


def _spec(folder: Path, config: ModelConfig, version: int) -> InstanceSpec:
    specs = place_instances(folder, config, cpu_fallback=True)
    return next(spec for spec in specs if spec.version == version)
