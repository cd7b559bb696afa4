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
    """The state that one model's `pb_utils` shares with its backend.

    It has the model's way to call others, and tracks which requests are running, so that a call
    can be tied to those that it is for.
    """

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
        #: The event loops that are blocked in a wait for a call. None is a thread with no loop.
        self._blocked_loops: set[asyncio.AbstractEventLoop | None] = set()
        #: The streams of the decoupled batch that this thread or coroutine is running.
        self._current_streams: ContextVar[Sequence[ResponseStream]] = ContextVar(
            "streams", default=()
        )
        #: All of a decoupled model's streams, by `id`.
        self._all_streams: weakref.WeakValueDictionary[int, ResponseStream] = (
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
        """Tie calls to these streams, if made in the body or by an asyncio task that it starts."""
        self._all_streams.update({id(stream): stream for stream in streams})
        token = self._current_streams.set(streams)
        try:
            yield
        finally:
            self._current_streams.reset(token)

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

    def holds_up_instance(self, batch: Sequence[Task]) -> bool:
        """Whether a call that was made during `batch` keeps the instance from starting other work.

        It does while that batch is still running, or while any call blocks an event loop.
        """
        return (bool(batch) and batch is self.batch) or any(self._blocked_loops.copy())

    def begin_call(self, traced: Task | None) -> tuple[Task, ...]:
        """Note that the model is making a call, and return the requests that it may be for.

        `traced` is the request that the call names with `trace=`, if it does.
        """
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
        current = self._current_streams.get()
        # An asyncio task may outlive the batch that made it, and then name another request.
        if current and (traced is None or not all(stream.closed for stream in current)):
            return tuple([s.task for s in current if not s.closed or s.was_stopped])
        # A thread of the model's own could be working for any request, unless it says for which.
        if traced is not None:
            return (traced,)
        streams = [stream for ref in self._all_streams.valuerefs() if (stream := ref())]
        return tuple([stream.task for stream in streams if not stream.closed])
