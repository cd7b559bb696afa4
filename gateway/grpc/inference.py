"""`ModelInfer` and `ModelStreamInfer`. Ending either call cancels its unfinished requests."""

import asyncio
import contextlib
from collections import deque
from functools import partial

from msgspec import Struct

from ...client.pending import Pending
from ...core.errors import QUEUE_TIMEOUT_PASSED, BatchlineError, DeadlineExceeded, Unavailable
from .. import statuses
from ..calls import Answer, Call
from ..forwarding import Forwarding
from ..inference import AnswerOrError, Inference
from . import codec
from .codec import ParsedRequest
from .framing import Code
from .open_sequences import OpenSequences
from .rpc import Metadata, Rpc, RpcConnection, UnaryRpc

#: With this many requests unfinished, a stream is not read, and so its client waits.
MAX_OPEN_REQUESTS = 4096


class _InferRpc(Rpc):
    """The base of both calls: decodes each message into a `Call`, and passes it to `_start`.

    It creates no asyncio task, unless the model has to be looked for in Redis.
    """

    _traceparent: str | None = None
    _forwarded: dict[str, str] | None = None

    def __init__(
        self,
        inference: Inference,
        forwarding: Forwarding | None,
        connection: RpcConnection,
        stream_id: int,
    ) -> None:
        Rpc.__init__(self, connection, stream_id)
        self._inference = inference
        self._forwarding = forwarding

    def on_open(self, metadata: Metadata) -> None:
        """Unlike `Rpc.on_open`, sets no timer: `ModelInfer` makes the deadline a timeout."""
        if traceparent := metadata.get(b"traceparent"):
            self._traceparent = traceparent[:100].decode("latin-1")
        if self._forwarding:
            self._forwarded = self._forwarding.parameters(
                (name.decode(), value.decode(errors="replace")) for name, value in metadata.items()
            )

    def _begin_request(self, message: memoryview) -> None:
        request = codec.parse(message)
        outline = request.outline
        try:
            if call := self._inference.open_now(
                outline.model, outline.version, self._traceparent, self.caller
            ):
                self._decode_and_start(call, request)
            else:
                self.pause_for(self._open_and_start(request))
        except BatchlineError as error:
            self._refuse(request, error)

    async def _open_and_start(self, request: ParsedRequest) -> None:
        outline = request.outline
        try:
            call = await self._inference.open(
                outline.model, outline.version, self._traceparent, self.caller
            )
            self._decode_and_start(call, request)
        except BatchlineError as error:
            self._refuse(request, error)

    def _decode_and_start(self, call: Call, request: ParsedRequest) -> None:
        with self._inference.counting_refusals(call):
            codec.decode(call, request)
        if self._forwarded:
            call.forward(self._forwarded)
        self._start(call, request)

    def _start(self, call: Call, request: ParsedRequest) -> None:
        raise NotImplementedError

    def _refuse(self, request: ParsedRequest, error: BatchlineError) -> None:
        self.fail(error)


class ModelInfer(_InferRpc, UnaryRpc):
    """One request, whose deadline is the call's."""

    _pending: Pending | None = None

    on_request = _InferRpc._begin_request  # An alias, to save a call for each request.

    def on_over(self) -> None:
        if self._pending:
            self._pending.cancel()
            self._pending = None

    def _start(self, call: Call, request: ParsedRequest) -> None:
        if self.due_s is not None:  # A timeout must be positive, even if the deadline has passed.
            call.options["timeout"] = max(self.due_s - self.connection.loop.time(), 1e-3)
        self._pending = self._inference.start(call, self._respond)

    def _respond(self, ending: AnswerOrError) -> None:
        self._pending = None
        try:
            if isinstance(ending, Answer):
                self.send(codec.encode(ending), ends_call=True)
            elif self.due_s is not None and _is_past_deadline(ending):
                self.send_status(Code.DEADLINE_EXCEEDED, statuses.message(ending))
            else:
                self.fail(ending)
        except Exception as error:
            self.fail(error)


class _AnswerSlot(Struct):
    """A request's place in the order of a stream's answers."""

    request_id: str
    pending: Pending | None = None
    ending: AnswerOrError | None = None


class ModelStreamInfer(_InferRpc):
    """A bidirectional stream of any number of requests, for any models.

    They enter their queues in the order in which they came. Those of models that are not decoupled
    are also answered in that order: each takes an `_AnswerSlot`, and its answer waits there for
    the earlier ones. A decoupled model's responses are sent as they come, by a `_relay` task.
    """

    def __init__(
        self,
        inference: Inference,
        forwarding: Forwarding | None,
        drain_timeout_s: float,
        connection: RpcConnection,
        stream_id: int,
    ) -> None:
        super().__init__(inference, forwarding, connection, stream_id)
        self._drain_timeout_s = drain_timeout_s
        self._sequences = OpenSequences()
        self._has_all_requests = False
        self._is_stopping = False
        self._is_paused = False
        #: The client wants the first error to end the call, as its status.
        self._ends_at_error = False
        #: The requests that have been read and are not finished.
        self._unfinished = 0
        self._slots: deque[_AnswerSlot] = deque()
        #: Wakes the `_relay` tasks when the client has caught up with reading.
        self._client_caught_up = asyncio.Event()

    def on_open(self, metadata: Metadata) -> None:
        super().on_open(metadata)
        self._ends_at_error = metadata.get(b"triton_grpc_error") == b"true"
        self.watch_deadline()

    def on_message(self, message: memoryview) -> None:
        if self._is_stopping:  # The stop came while this message was being decompressed.
            return
        self._unfinished += 1
        self._begin_request(message)
        self._end_or_throttle()

    def on_last_message(self) -> None:
        self._has_all_requests = True
        self._end_or_throttle()

    def on_over(self) -> None:
        while self._slots:
            if pending := self._slots.pop().pending:
                pending.cancel()

    def drained(self) -> None:
        self._client_caught_up.set()
        self._end_or_throttle()

    def wind_down(self) -> None:
        if self._sequences.are_active(has_unanswered=self._unfinished > 0):
            self.spawn(self._stop_after_sequences())
        else:
            self._stop_reading()

    async def _stop_after_sequences(self) -> None:
        # The other half of the time is for answering the requests that have been read by then.
        await self._sequences.wait_for_ends(self._drain_timeout_s / 2, lambda: self._unfinished > 0)
        self._stop_reading()

    def _stop_reading(self) -> None:
        self._is_stopping = True
        self._end_or_throttle()

    def _start(self, call: Call, request: ParsedRequest) -> None:
        if call.config.stateful:
            self._sequences.note(call)
        if call.config.decoupled:
            self.spawn(self._relay(call, request.outline.wants_empty_final))
        else:
            slot = _AnswerSlot(request.id)
            receiver = partial(self._fill_slot, slot)
            slot.pending = self._inference.start(call, receiver, keeps_order=True)
            self._slots.append(slot)

    def _refuse(self, request: ParsedRequest, error: BatchlineError) -> None:
        self._slots.append(slot := _AnswerSlot(request.id))
        self._fill_slot(slot, error)

    def _fill_slot(self, slot: _AnswerSlot, ending: AnswerOrError) -> None:
        """Store a request's answer or error, and send all that no earlier request holds up."""
        slot.pending, slot.ending = None, ending
        try:
            while self._slots and (next_ending := self._slots[0].ending):
                self._unfinished -= 1
                self._reply(self._slots.popleft().request_id, next_ending)
        except Exception as error:
            self.fail(error)
        self._end_or_throttle()

    async def _relay(self, call: Call, wants_empty_final: bool) -> None:
        """Send a decoupled model's responses, no faster than the client reads them."""
        shows_end = call.config.is_ensemble and not wants_empty_final
        stream = self._inference.stream(call, shows_end=shows_end)
        try:
            async with contextlib.aclosing(stream) as answers:
                async for answer in answers:
                    while not self.has_room():
                        self._client_caught_up.clear()
                        await self._client_caught_up.wait()
                    if isinstance(answer, BatchlineError):
                        self._reply(call.id, answer, is_final=False)
                    elif wants_empty_final or not answer.is_bare_end:
                        self._reply(call.id, answer)
        except BatchlineError as error:
            self._reply(call.id, error)
        self._unfinished -= 1
        self._end_or_throttle()

    def _reply(self, request_id: str, ending: AnswerOrError, *, is_final: bool = True) -> None:
        self._sequences.note_answer()
        if isinstance(ending, Answer):
            self.send(codec.encode_streamed(ending))
        elif self._ends_at_error:
            self.fail(ending)
        else:
            self.send(codec.encode_streamed_error(request_id, statuses.message(ending), is_final))

    def _end_or_throttle(self) -> None:
        """End the call if nothing is left to do. Else decide whether to read more of it."""
        if self._has_all_requests and not self._unfinished:
            self.send_status()
        elif self._is_stopping and not self._unfinished:
            self.fail(
                Unavailable("the gateway is stopping; send what has had no answer on a new stream")
            )
        must_pause = (
            self._is_stopping or self._unfinished >= MAX_OPEN_REQUESTS or not self.has_room()
        )
        if must_pause != self._is_paused:
            self._is_paused = must_pause
            if must_pause:
                self.pause()
            else:  # Later, so that reading never starts from inside the handling of a message.
                self.connection.loop.call_soon(self.resume)


def _is_past_deadline(error: BatchlineError) -> bool:
    """Whether the call's own deadline passed. A queue's timeout is UNAVAILABLE, as in Triton."""
    return isinstance(error, DeadlineExceeded) and QUEUE_TIMEOUT_PASSED not in str(error)
