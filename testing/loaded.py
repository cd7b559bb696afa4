"""A model that is loaded into the test's own process, and used as a client would use it."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self, Unpack

from ..client.requests import Inputs, Options, build_request, request_options
from ..client.response import Response, carries_response
from ..core.errors import BatchlineError, Unavailable, Unsupported
from ..core.messages import Request
from ..core.normalize import Normalizer
from .ensemble import LocalEnsemble
from .imports import without_arguments
from .instance import LocalInstance
from .loading import load_local
from .local import Function, LocalFunction, LocalModel, LocalReplies
from .peers import Peers


@without_arguments()
def load(
    directory: str | os.PathLike[str],
    *,
    version: int | None = None,
    models: Mapping[str, "LoadedModel | Function"] | None = None,
) -> "LoadedModel":
    """Load the model in this folder, which holds its configuration and its version folders.
    An ensemble's steps are loaded from the folders beside it.

    `models` answers calls to other models, and stands in for steps: each is a loaded model, or a
    function from a dict of inputs to a dict of outputs, or to several. A fault in a configuration
    raises `ConfigError`, and whatever a model's own code raises while it loads is raised as it is.
    """
    given = {} if models is None else models

    def get(name: str) -> LocalModel:
        peer = given[name]
        return peer._local if isinstance(peer, LoadedModel) else LocalFunction(name, peer)

    folder = Path(os.path.abspath(directory))  # noqa: PTH100 (a link's own name is the model's)
    version = request_options(folder.name, {"version": version}).get("version")
    return LoadedModel(load_local(folder, version, Peers(given, get)))


class LoadedModel:
    """Made by `load`. Its inputs, options, responses and errors are a client's."""

    def __init__(self, local: LocalInstance | LocalEnsemble) -> None:
        self._local, self._config = local, local.config
        self._normalize = Normalizer(local.config)
        self.version = local.config.resolve_version(local.version)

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
        items: list[Request | BatchlineError] = []
        for item in requests:
            try:
                items.append(self._request(*item if isinstance(item, tuple) else (item, {})))
            except BatchlineError as error:
                items.append(error)
        try:
            opened = iter(self._local.open([item for item in items if isinstance(item, Request)]))
        except Unavailable as unloaded:
            return [unloaded for _ in items]
        return [_outcome(i, next(opened)) if isinstance(i, Request) else i for i in items]

    def stream(self, inputs: Inputs, **options: Unpack[Options]) -> "LocalStream":
        """A request with any number of responses. Leaving before the end cancels it."""
        request = self._request(inputs, options)
        return LocalStream(request.id, self._local.open([request])[0])

    def close(self) -> None:
        """Cancel the streams that are open, and unload the model."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, inputs: Inputs, options: Options) -> Request:
        name = self._config.name
        fields = request_options(name, options)
        key = reply = ""  # These address a response in Redis, which is not used here.
        return build_request(name, self._normalize, key, reply, inputs, fields)[0]


class LocalStream(AbstractContextManager["LocalStream"], Iterator[Response]):
    """Use it with `with` and `for`. An error is raised after the responses that came before it."""

    def __init__(self, request_id: str, replies: LocalReplies) -> None:
        self._id, self._results = request_id, iter(replies)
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


def _outcome(request: Request, replies: LocalReplies) -> Response | BatchlineError:
    [result] = replies.take()
    return result.error or Response(request.id, result)
