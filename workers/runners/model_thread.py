"""Runs a decoupled model on one thread, while the instance's loop runs on another."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ...core.errors import BatchlineError
from ...core.messages import failure
from ..backends.base import EXITS, Backend, explain
from ..streams import MAX_RUNNABLE, OpenStreams, ResponseStream

#: How many streams may be open, counting those that wait for their readers.
_MAX_OPEN = 1024


class ModelThread:
    """Owns the batch that is being started, and the generators that take turns."""

    def __init__(
        self, backend: Backend[Any, Any], streams: OpenStreams, wake: Callable[[], None]
    ) -> None:
        self._backend, self._streams, self._wake = backend, streams, wake
        self._batch: list[ResponseStream] | None = None
        self._turns: deque[tuple[ResponseStream, Iterator[None]]] = deque()
        #: For the loop to take: streams whose batch no longer occupies the model.
        self.launched: deque[ResponseStream] = deque()
        self._stopped = False

    def can_start(self) -> bool:
        streams = self._streams.open.values()
        if self._batch is not None or len(streams) >= _MAX_OPEN:
            return False
        return len(streams) < MAX_RUNNABLE or sum(s.window.is_open for s in streams) < MAX_RUNNABLE

    def start(self, batch: list[ResponseStream]) -> None:
        with self._streams.changed:
            self._batch = batch
            self._streams.changed.notify_all()

    def occupying(self) -> list[ResponseStream]:
        return self._batch or []

    def stop(self) -> None:
        with self._streams.changed:
            self._stopped = True
            self._streams.changed.notify_all()

    def close_generators(self) -> None:
        """After `serve` has returned: those of the streams that it had not come back to."""
        self._turns.clear()

    def serve(self) -> None:
        """Run the model on the calling thread, until `stop`."""
        while True:
            with self._streams.changed:
                self._streams.changed.wait_for(self._has_work)
            if self._stopped:
                return
            if (batch := self._batch) is not None:
                self._launch(batch)
                self.launched += batch
                self._batch = None
                self._wake()
            for _ in range(len(self._turns)):
                stream, turns = self._turns.popleft()
                if self._take_turn(stream, turns):
                    self._turns.append((stream, turns))

    def _has_work(self) -> bool:
        ready = any(stream.closed or stream.window.is_open for stream, _ in self._turns)
        return ready or self._stopped or self._batch is not None

    def _launch(self, batch: list[ResponseStream]) -> None:
        self._streams.executing = batch
        try:
            with self._streams.watchdog:
                self._turns += self._backend.begin(batch)
            self._backend.wait_until_free()
            return
        except (Exception, *EXITS) as raised:
            # A request that the model has not touched cannot be to blame, and can start afresh.
            again = [stream for stream in batch if not stream.touched and len(batch) > 1]
            error = self._explain(raised, batch)
        finally:
            self._streams.executing = ()
        for stream in batch:
            if stream in again and not self._backend.config.stateful:
                self._launch([stream])
            else:
                stream.send(failure(error))

    def _explain(self, raised: BaseException, batch: list[ResponseStream]) -> BatchlineError:
        tasks = (stream.task for stream in batch)
        return explain(self._backend, self._backend.as_exception(raised), tasks)

    def _take_turn(self, stream: ResponseStream, turns: Any) -> bool:
        """Returns whether the generator has more to do."""
        try:
            if stream.closed:
                with self._streams.watchdog:
                    turns.close()
                return False
            if stream.window.is_open:
                stream.resume()
                with self._streams.watchdog:
                    next(turns)
            return True
        except StopIteration:
            return False
        except (Exception, *EXITS) as raised:
            stream.send(failure(self._explain(raised, [stream])))
            return False
