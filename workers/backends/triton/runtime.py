"""What one model's `triton_python_backend_utils` knows of the model and its work."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from ....core.tensor import Array, Tensor, to_array
from ...bls.caller import ModelCaller
from ...scheduling.task import Task
from ...spec import InstanceSpec
from ...streams import ResponseStream
from .errors import TritonModelException


class Runtime:
    """One model's way to other models, and the requests that it is running."""

    def __init__(self) -> None:
        #: None in a process that the model has spawned.
        self.spec: InstanceSpec | None = None
        self.caller = ModelCaller()
        #: Makes the array of an input.
        self.to_array: Callable[[Tensor], Array] = to_array
        #: Told of every call to another model. None until `initialize` has returned.
        self.on_call: Callable[[], None] | None = None
        #: The batch that keeps the instance from starting another, if there is one.
        self.batch: Sequence[Task] = ()
        #: The event loops that are blocked in a wait for a call.
        self._blocked_loops: set[asyncio.AbstractEventLoop | None] = set()
        #: A decoupled model's streams: those of this thread or coroutine, and all of them.
        self._own: ContextVar[Sequence[ResponseStream]] = ContextVar("streams", default=())
        self._streams: weakref.WeakValueDictionary[int, ResponseStream] = (
            weakref.WeakValueDictionary()
        )

    def model(self) -> InstanceSpec:
        if self.spec is None:
            raise TritonModelException(
                "this works only in the model's own process, not in one that it has started"
            )
        return self.spec

    @contextlib.contextmanager
    def serving(self, streams: Sequence[ResponseStream]) -> Iterator[None]:
        self._streams.update({id(stream): stream for stream in streams})
        token = self._own.set(streams)
        try:
            yield
        finally:
            self._own.reset(token)

    @contextlib.contextmanager
    def occupied_by(self, streams: Sequence[ResponseStream]) -> Iterator[None]:
        """Goes around an `execute` that keeps the instance from starting another."""
        self.batch = [stream.task for stream in streams]
        try:
            yield
        finally:
            self.batch = ()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Goes around each wait for a call that blocks its thread."""
        self._blocked_loops.add(loop := asyncio._get_running_loop())
        try:
            yield
        finally:
            self._blocked_loops.discard(loop)

    def blocks(self, batch: Sequence[Task]) -> bool:
        """Whether a call that was made during this batch is holding up the instance."""
        return (bool(batch) and batch is self.batch) or any(self._blocked_loops.copy())

    def begin_call(self, traced: Task | None) -> tuple[Task, ...]:
        """The requests that a call made here and now may be for."""
        decoupled = self.model().config.decoupled
        if self.on_call is None:
            raise TritonModelException(
                "a model can call others only once it has loaded; call from execute"
            )
        self.on_call()
        if not decoupled:
            return tuple(
                [each for task in self.batch if not task.filler for each in task.members()]
            )
        own = self._own.get()
        # An asyncio task may outlive the batch that made it, and then name another request.
        if own and (traced is None or not all(stream.closed for stream in own)):
            return tuple([s.task for s in own if not s.closed or s.was_stopped])
        # A thread of the model's own could be working for any request, unless it says for which.
        if traced is not None:
            return (traced,)
        streams = [stream for ref in self._streams.valuerefs() if (stream := ref())]
        return tuple([stream.task for stream in streams if not stream.closed])
