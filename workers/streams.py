"""Carries a decoupled model's responses to the instance's loop, with backpressure.

The model calls `ResponseStream.send`, and the loop takes the responses with `OpenStreams.collect`.
Each stream has a window, which shuts when its reader is too far behind. The sender then waits, or
if that could hold up other streams, its responses go to a temporary file: the spool.

A step here is one call that advances some of a model's streams, not a step of an ensemble.
"""

import math
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import IO

from ..core import wire
from ..core.config import ModelConfig
from ..core.errors import BatchlineError
from ..core.messages import Result, as_cost, failure
from ..core.window import DEFAULT_WINDOW, Window
from .scheduling.sequences import hidden_outputs
from .scheduling.task import Task
from .watchdog import NO_WATCHDOG, Watchdog

#: The defaults of `max_streams`.
_FEW_STREAMS, _MANY_STREAMS = 32, 256
_MAX_SPOOL_BYTES = 4 * 2**30
#: How often a `send` that waits for its reader checks whether it now holds up another stream.
_RECHECK_S = 0.5


def max_streams(config: ModelConfig, *, has_generators: bool) -> int:
    """How many streams an instance works on at once, apart from those that wait for their readers.

    A model with threads or coroutines may batch inside itself, as an LLM engine does, and so needs
    many. But generators share one thread, and a wait inside the model counts against its timeout.
    """
    needs_few = has_generators or config.execution_timeout_s
    return config.max_streams or (_FEW_STREAMS if needs_few else _MANY_STREAMS)


class _Spool:
    """Responses that wait on disk, in order."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        #: Each response's offset in the file, and its length.
        self._spans: deque[tuple[int, int]] = deque()
        #: The file's length, which includes responses that were popped, until all of them are.
        self.size = 0

    def __bool__(self) -> bool:
        return bool(self._spans)

    def push(self, payload: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (closed by `clear`)
        self._file.seek(self.size)
        self._file.write(payload)
        self._spans.append((self.size, len(payload)))
        self.size += len(payload)

    def pop(self) -> bytes:
        assert self._file is not None
        start, length = self._spans.popleft()
        self._file.seek(start)
        payload = self._file.read(length)
        if not self._spans:
            self.clear()
        return payload

    def clear(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.size = None, 0
        self._spans.clear()


class ResponseStream:
    """One request's responses. The model calls `send`, from any thread."""

    def __init__(self, streams: "OpenStreams", task: Task, queue_s: float) -> None:
        self._streams = streams
        self.task = task
        #: The request's time in the queue, until its first response has been billed for it.
        self._queue_s = queue_s
        self.window = Window(task.request.window or DEFAULT_WINDOW)
        self.spool = _Spool()
        #: How many responses have been passed to the loop. Spooled or held ones do not count yet.
        self.count = 0
        #: The model has sent its last response, or is no longer listened to.
        self.closed = False
        #: The request was cancelled or late when the stream closed.
        self.was_stopped = False
        #: The latest response was an error.
        self.has_just_failed = False
        #: Whether the model has taken its sender. Until then the request is safe to start again.
        self.touched = False
        #: For an ensemble's step: whether its coordinator has been told that it needs no credit.
        self.announced = False
        #: The thread that last sent a response, and every thread that has sent one.
        self.last_thread: threading.Thread | None = None
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        #: Whether a `send` is waiting for the reader now.
        self.waiting = False
        #: When the reader last acknowledged, and when `send` last passed a response on.
        self.heard_s = self._last_send_s = time.monotonic()
        #: Whether the stream goes on only through the model's steps. Then no `send` waits.
        self.takes_steps = False
        #: Whether only the model's own threads can go on with the stream.
        self.is_left_to_threads = False
        #: Whether the stream may have made a step fail, and so takes its steps alone.
        self.is_suspect = task.alone
        #: When the window shut, or infinity while it is open.
        self.stalled_since_s = math.inf
        #: When the window last opened again.
        self.resumed_s = 0.0
        #: The outputs that are a sequence's implicit state, and that the reader does not get. Their
        #: bytes do not count against the window.
        self.hidden = hidden_outputs(task)
        #: The responses of the step that is under way, which leave when it ends. Otherwise None.
        self.held: list[Result] | None = None
        #: The stream's share of the time of the steps since its last response.
        self.unbilled_s = 0.0

    @property
    def has_ended(self) -> bool:
        """Like `closed`, but counts a last response that is held until its step is over."""
        held = self.held
        return self.closed or bool(held and held[-1].final)

    @property
    def silent_s(self) -> float:
        """How long the model has been free to send its next response."""
        if self.waiting or not (self.closed or self.window.is_open):
            return 0.0
        return time.monotonic() - max(self._last_send_s, self.resumed_s)

    def send(self, result: Result) -> None:
        """Waits while the reader is behind. After the final response, it does nothing."""
        streams = self._streams
        self.has_just_failed = result.error is not None
        with streams.lock:
            if self.held is not None:
                if not self.has_ended:
                    self.held.append(result)
                return
            self.bill(result, 0.0 if self.takes_steps else time.monotonic() - self._last_send_s)
            streams.emit_or_spool(self, result, prefers_spool=self.takes_steps)
        streams.watchdog.restart()
        self._last_send_s = streams.last_sent_s = time.monotonic()

    def is_partial(self, result: Result) -> bool:
        """Whether a response has some of the outputs that its reader asked for, but not all."""
        sent = len(result.outputs.keys() - self.hidden if self.hidden else result.outputs)
        return 0 < sent < len(self.task.outputs) - len(self.hidden)

    def close(self) -> None:
        self.was_stopped = self.task.cancelled
        self.closed = True

    def bill(self, result: Result, compute_s: float = 0.0) -> Result:
        """Set a response's cost to the queue and compute time that no earlier one has reported."""
        compute_s += self.unbilled_s
        result.cost = as_cost((compute_s, compute_s, self._queue_s, 0.0, 0.0))
        self._queue_s = self.unbilled_s = 0.0
        return result


class OpenStreams:
    """Owns an instance's open streams, and the responses that its loop has yet to collect.

    The model's threads send, and call `wake` to wake the loop. The loop adds, acknowledges, aborts
    and collects.
    """

    def __init__(
        self, version: int, wake: Callable[[], None], watchdog: Watchdog = NO_WATCHDOG
    ) -> None:
        self._version = version
        self._wake = wake
        self.watchdog = watchdog
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.open: dict[Hashable, ResponseStream] = {}
        self._uncollected: list[tuple[Task, Result]] = []
        #: The batch whose `execute` has not returned.
        self.executing: Sequence[ResponseStream] = ()
        #: When the model last sent a response, for any stream.
        self.last_sent_s = 0.0
        #: Whether other work is waiting for this instance.
        self._contended = False
        #: The thread that calls `execute`, which is the one that has loaded the model.
        self._model_thread = threading.current_thread()

    @property
    def execute_awaits_reader(self) -> bool:
        """Whether `execute` may be waiting for a reader."""
        return any(stream.waiting for stream in self.executing)

    def add(self, name: Hashable, task: Task, now_s: float) -> ResponseStream:
        stream = ResponseStream(self, task, now_s - task.arrived_s)
        if task.filler:
            stream.closed = True
        else:
            self.open[name] = stream
        return stream

    def emit_or_spool(self, stream: ResponseStream, result: Result, *, prefers_spool: bool) -> None:
        """Pass a response to the loop, or spool it if the reader is behind. Call with `lock` held.

        It waits for the reader instead if that harms no other stream, or if the spool is full. A
        response with no outputs never waits, and is spooled only to stay behind earlier ones.
        """
        if (thread := threading.current_thread()) is not stream.last_thread:
            stream.last_thread = thread
            stream.threads.add(thread)
        while not stream.closed:
            if not stream.spool.size and (stream.window.is_open or not result.outputs):
                self._emit(stream, result)
            elif not result.outputs or self._must_not_wait(stream, prefers_spool):
                stream.spool.push(wire.encode_response(stream.task.request, result))
            else:
                if not stream.waiting:
                    stream.waiting = True
                    self._wake()
                with self.watchdog.paused():
                    self.changed.wait(_RECHECK_S)
                continue
            if result.final:
                stream.close()
            break
        stream.waiting = False

    def send_held(self, streams: Sequence[ResponseStream]) -> None:
        """End a step. The loop gets its responses all at once, so they leave in one commit."""
        with self.lock:
            for stream in streams:
                held, stream.held = stream.held or (), None
                for result in held:
                    self.emit_or_spool(stream, stream.bill(result), prefers_spool=True)

    def _must_not_wait(self, stream: ResponseStream, prefers_spool: bool) -> bool:
        """Whether waiting could hold up other work, which may be what the reader is waiting for."""
        if stream.spool.size >= _MAX_SPOOL_BYTES:
            return False
        if prefers_spool or (self._contended and stream in self.executing):
            return True
        # This thread may be the model's event loop. A batch that is starting may need that loop to
        # get through `execute`, even if its streams are cancelled.
        if stream not in self.executing and any(s.last_thread is None for s in self.executing):
            return True
        return any(
            other.window.is_open and not other.closed and self._may_share_thread(other, stream)
            for other in list(self.open.values())
        )

    def _may_share_thread(self, other: ResponseStream, stream: ResponseStream) -> bool:
        """Whether the next response of `other` may be up to the thread that serves `stream`.

        A model does not say who serves what, so this goes by who last sent for `other`: nobody, a
        thread that has sent for `stream` too, or one that has ended or left `execute` since.
        """
        if (last := other.last_thread) is None or last in stream.threads or not last.is_alive():
            return True
        return last is self._model_thread and other not in self.executing

    def acknowledge(self, name: Hashable, count: int) -> None:
        """The reader has taken `count` responses in all. Pass on the spooled ones that now fit."""
        if (stream := self.open.get(name)) is None:
            return
        with self.changed:
            stream.heard_s = time.monotonic()
            stream.window.acknowledge(count)
            if stream.window.is_open and stream.stalled_since_s < math.inf:
                stream.stalled_since_s = math.inf
                stream.resumed_s = stream.heard_s
            while stream.spool and stream.window.is_open:
                self._emit(stream, wire.decode_response(stream.spool.pop())[2])
            self.changed.notify_all()

    def abort(self, stream: ResponseStream, error: BatchlineError) -> None:
        """End a stream with an error, unless its last response has been passed on already."""
        with self.changed:
            if not stream.closed or stream.spool:
                stream.close()
                stream.spool.clear()
                self._emit(stream, stream.bill(failure(error)))
                self.changed.notify_all()

    def set_contended(self, contended: bool) -> None:
        """Say whether other work is waiting for this instance."""
        if contended != self._contended:
            with self.changed:
                self._contended = contended
                self.changed.notify_all()

    def collect(self) -> list[tuple[Task, Result]]:
        with self.lock:
            collected, self._uncollected = self._uncollected, []
        return collected

    def _emit(self, stream: ResponseStream, result: Result) -> None:
        result.index, result.version = stream.count, self._version
        stream.count += 1
        size = result.size
        for name in stream.hidden:
            size -= len(result.outputs[name].data) if name in result.outputs else 0
        stream.window.add(size)
        if not stream.window.is_open:
            stream.stalled_since_s = min(stream.stalled_since_s, time.monotonic())
        if not self._uncollected:
            self._wake()
        self._uncollected.append((stream.task, result))
