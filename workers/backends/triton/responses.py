"""`InferenceResponse`, which a model both returns and gets from the models that it calls."""

import asyncio
import json
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from ....core.errors import BatchlineError
from ....core.messages import Result, failure
from ....core.names import brief
from ....core.tensor import to_array
from ...bls.caller import Replies
from .errors import TritonError, TritonModelException, to_triton
from .runtime import Runtime
from .tensors import TritonTensor
from .text import as_text


class InferenceResponse:
    """Output tensors or an error, with the response's parameters."""

    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[TritonTensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._tensors = list(output_tensors or ())
        self._error = (
            error if error is None or isinstance(error, TritonError) else TritonError(error)
        )
        self._parameters = None if parameters is None else as_parameters(parameters)

    @classmethod
    def _of(cls, result: Result) -> Self:
        tensors = [TritonTensor._around(name, to_array(t)) for name, t in result.outputs.items()]
        error = None if result.error is None else to_triton(result.error)
        return cls(tensors, error, result.parameters)

    def output_tensors(self) -> list[TritonTensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        """JSON, as a request's are."""
        return json.dumps(self._parameters or {})


class ResponseIterator:
    """The responses to a decoupled call. The last is an error, or has the final flag."""

    def __init__(self, replies: Replies | BatchlineError, runtime: Runtime) -> None:
        self._runtime = runtime
        self._results: deque[Result] = deque()
        self._replies: Replies | None = None
        # `async for` waits on this thread. The event loop's default pool has few threads, which
        # would limit how many calls can wait at once.
        self._reader = ThreadPoolExecutor(1)
        if isinstance(replies, BatchlineError):
            self._results.append(failure(replies))
        else:
            self._replies = replies
            # If the iterator is dropped, the other model must not wait for its reader forever.
            weakref.finalize(self, replies.cancel)

    def cancel(self) -> None:
        """Cancel the call. Unless it had ended, its last response has the code CANCELLED."""
        if (replies := self._replies) is not None:
            replies.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> InferenceResponse:
        self._fetch()
        if not self._results:
            raise StopIteration
        return InferenceResponse._of(self._results.popleft())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> InferenceResponse:
        await self._ready()
        if not self._results:
            raise StopAsyncIteration
        return next(self)

    async def _ready(self) -> Self:
        """Wait, without blocking the event loop, until `next` can return at once."""
        if not self._results and self._replies is not None:
            await asyncio.wrap_future(self._reader.submit(self._fetch))
        return self

    def _fetch(self) -> None:
        if not self._results and self._replies is not None:
            try:
                with self._runtime.waiting():
                    self._results += self._replies.take()
            except BatchlineError as error:
                self._results.append(failure(error))
            if self._results[-1].final:
                self._replies = None


def as_parameters(parameters: Mapping[str, Any] | str) -> dict[str, Any]:
    """A dict of the parameters. They may be JSON, which is what `parameters()` returns."""
    if isinstance(decoded := as_text(parameters), str):
        try:
            decoded = json.loads(decoded or "{}")
        except ValueError:
            decoded = None
    if not isinstance(decoded, Mapping):
        raise TritonModelException(
            f"parameters must be a dict or a JSON object, not {brief(parameters)}"
        )
    return dict(decoded)
