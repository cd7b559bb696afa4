"""One gRPC call: turns its stream's bytes into messages, and its outcome into a status.

`GrpcService` makes an `Rpc` for each HTTP/2 stream, and `Http2Connection` then drives it as that
stream's `StreamHandler`. Each gRPC method is served by a subclass.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from ...core.errors import BatchlineError
from ...core.names import brief
from .. import compression, statuses
from ..callers import OPERATOR
from .framing import (
    Code,
    MessageLimit,
    MessageReader,
    RpcError,
    framed,
    parse_timeout,
    status_headers,
)
from .http2 import STALL_S, Http2Connection
from .receive_budget import ReceiveBudget

log = logging.getLogger(__name__)

Metadata: TypeAlias = dict[bytes, bytes]

#: The most that one connection may have of unfinished messages, and of answers that are not read.
MAX_BACKLOG_BYTES = 2**30
#: `has_room` is false while a call has more than this many bytes of answers unsent.
_ROOM_BYTES = 2**18
#: A compressed message that is larger is expanded on a thread, so that other calls go on.
_INLINE_BYTES = 2**12
#: A timeout as long as this is a client's way to say that it has none.
_NO_TIMEOUT_S = 1e8

_CONTENT_TYPE = (b"content-type", b"application/grpc")
_HEADERS = ((b":status", b"200"), _CONTENT_TYPE)
_OK_TRAILERS = ((b"grpc-status", b"0"),)
_ENCODINGS = (b"grpc-accept-encoding", b"identity,deflate,gzip")


class RpcConnection:
    """What the calls on one connection share."""

    def __init__(self, http2: Http2Connection, max_bytes: int) -> None:
        self.http2 = http2
        self.receive_budget = ReceiveBudget(http2.hold)
        self.loop = asyncio.get_running_loop()
        self.limit = MessageLimit(max_bytes, "the gateway's --max-request-bytes")


class Rpc:
    """The base of every call. A subclass defines the `on_` methods, whose errors fail the call."""

    # These defaults are on the class, so that `__init__` need not set them for each call.
    #: The deadline, on the loop's clock.
    due_s: float | None = None
    is_over = False
    _has_sent_headers = False
    #: The last `check_progress` found the call waiting for its client, and nothing has come since.
    _has_been_quiet = False
    #: The client's last byte has come, and `on_last_message` has yet to be called.
    _is_end_unreported = False
    #: The client still owes a message, so silence times out. Between messages it does not.
    awaits_message = False
    caller = OPERATOR
    _coding: str | None = None
    #: How many calls of `pause` have not had their `resume`.
    _pauses = 0
    #: How many unread bytes the connection's `ReceiveBudget` was last told that this call has.
    _counted_bytes = 0
    _timer: asyncio.TimerHandle | None = None
    _tasks: set[asyncio.Task[None]] | None = None

    def __init__(self, connection: RpcConnection, stream_id: int) -> None:
        self.connection = connection
        self._stream_id = stream_id
        self._reader = MessageReader()
        self.limit = connection.limit

    def open(self, metadata: Metadata) -> None:
        try:
            timeout = metadata.get(b"grpc-timeout")
            if timeout and (left_s := parse_timeout(timeout)) < _NO_TIMEOUT_S:
                self.due_s = self.connection.loop.time() + left_s
            if (coding := metadata.get(b"grpc-encoding", b"identity")) != b"identity":
                self._coding = coding.decode("latin-1")
                if self._coding not in compression.CODINGS:
                    details = f"grpc-encoding must be gzip or deflate, not {brief(self._coding)}"
                    raise RpcError(Code.UNIMPLEMENTED, details)
            self.on_open(metadata)
        except Exception as error:
            self.fail(error)

    # For a subclass to define

    def on_open(self, metadata: Metadata) -> None:
        self.watch_deadline()

    def on_message(self, message: memoryview) -> None:
        raise NotImplementedError

    def on_last_message(self) -> None:
        """The client has said that no more will come."""

    def on_over(self) -> None:
        """The call has ended, in whatever way. This must not raise."""

    # For a subclass to use

    def send(self, parts: list[bytes], *, ends_call: bool = False) -> None:
        """Send one message. With `ends_call`, the status OK follows it."""
        if self.is_over:
            return
        http2 = self.connection.http2
        if http2.unsent() > MAX_BACKLOG_BYTES:
            self.fail(_backlog_error("answers that its client has not read"))
            return
        headers = None if self._has_sent_headers else _HEADERS
        self._has_sent_headers = True
        http2.send(self._stream_id, headers, framed(parts), _OK_TRAILERS if ends_call else None)
        if ends_call:
            self.end()

    def send_status(self, code: Code = Code.OK, details: str = "", http_status: int = 200) -> None:
        if self.is_over:
            return
        http2 = self.connection.http2
        status = status_headers(code, details)
        if self._has_sent_headers:
            http2.send(self._stream_id, None, (), status)
        else:  # gRPC's "trailers-only" response: the status goes in the one block of headers.
            start = (b":status", b"%d" % http_status), _CONTENT_TYPE, _ENCODINGS
            http2.send_only_headers(self._stream_id, [*start, *status])
        self.end()

    def fail(self, error: BaseException) -> None:
        if isinstance(error, RpcError):
            self.send_status(error.code, str(error))
        elif isinstance(error, BatchlineError):
            self.send_status(Code[statuses.grpc_status(error)], statuses.message(error))
        elif isinstance(error, DecodeError):
            self.send_status(Code.INTERNAL, f"the request is not a valid message: {error}")
        else:
            log.error("a gRPC call failed", exc_info=error)
            self.send_status(Code.INTERNAL, statuses.OWN_FAULT)

    def watch_deadline(self) -> None:
        if self.due_s is not None:
            late = Code.DEADLINE_EXCEEDED, "Deadline Exceeded"
            self._timer = self.connection.loop.call_at(self.due_s, self.send_status, *late)

    def has_room(self) -> bool:
        """Whether the client keeps up with reading. If not, `drained` is called once it has."""
        if self.connection.http2.unsent(self._stream_id) <= _ROOM_BYTES:
            return True
        self.connection.http2.notify_when_drained(self._stream_id)
        return False

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run a task that is cancelled when the call ends, and whose error fails the call."""
        task = self.connection.loop.create_task(work)
        self._tasks = self._tasks or set()
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def pause_for(self, work: Coroutine[Any, Any, None]) -> None:
        """Like `spawn`, and the next message waits for it."""
        self.pause()
        self.spawn(work).add_done_callback(lambda _: self.resume())

    def pause(self) -> None:
        """Take no message until `resume` has been called as many times as this."""
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        self._read()

    # For the connection

    def receive(self, data: bytes, ends_stream: bool) -> None:
        self._has_been_quiet = False
        self._is_end_unreported = ends_stream
        if self.is_over:
            return
        # A large message comes in many frames. To save work, `_read` updates the receive budget
        # only each time that the unfinished message has grown by half.
        if (
            self._reader.feed(data)
            or ends_stream
            or len(self._reader.unread) > 1.5 * self._counted_bytes
        ):
            self._read()

    def drained(self) -> None:
        pass

    def wind_down(self) -> None:
        pass

    def check_progress(self) -> None:
        """End the call if two checks in a row find it waiting for a silent client."""
        http2, stream_id = self.connection.http2, self._stream_id
        if self.is_over:  # Once the answer has gone, the client only has to close its side.
            waits_for_client = not http2.unsent(stream_id)
        else:
            is_held = self._pauses or self.connection.receive_budget.is_held(stream_id)
            waits_for_client = not is_held and bool(self._reader.unread or self.awaits_message)
        if not (waits_for_client and self._has_been_quiet):
            self._has_been_quiet = waits_for_client
        elif self.is_over:
            http2.reset(stream_id)
        else:
            self.send_status(Code.CANCELLED, f"no more of the request came for {STALL_S:g} s")

    def end(self) -> None:
        """Stop all work on the call, because it has its status or its stream has closed."""
        if self.is_over:
            return
        self.is_over = True
        self._reader.unread = b""
        if self._counted_bytes:
            self._count_unread()
        if self._timer:
            self._timer.cancel()
        for task in self._tasks or ():
            task.cancel()
        self.on_over()

    def _read(self) -> None:
        """Hand on each whole message and then the stream's end, and count what is left unread."""
        reader = self._reader
        try:
            while reader.unread and not self._pauses and (found := reader.take(self.limit)):
                is_compressed, message = found
                if not is_compressed:
                    self.on_message(message)
                elif len(message) <= _INLINE_BYTES:
                    self.on_message(self._expanded(message))
                else:
                    self.pause_for(self._expand_on_thread(message))
            if self._is_end_unreported and not (self._pauses or self.is_over):
                if reader.unread:
                    raise RpcError(Code.INTERNAL, "the call ends in the middle of a message")
                self._is_end_unreported = False
                self.on_last_message()
            if reader.unread or self._counted_bytes:
                self._count_unread()
                if reader.unread and self.connection.receive_budget.total > MAX_BACKLOG_BYTES:
                    raise _backlog_error("unfinished messages")
        except Exception as error:
            self.fail(error)

    def _count_unread(self) -> None:
        self._counted_bytes = len(self._reader.unread)
        budget = self.connection.receive_budget
        budget.update(self._stream_id, self._counted_bytes, self._pauses > 0)

    def _expanded(self, message: memoryview) -> memoryview:
        if (coding := self._coding) is None:
            raise RpcError(Code.INTERNAL, "a message is compressed, but there is no grpc-encoding")
        if (pieces := compression.expand(message, coding, self.limit.max_bytes)) is None:
            raise self.limit.too_large(f"the {coding} message expands to")
        return memoryview(b"".join(pieces))

    async def _expand_on_thread(self, message: memoryview) -> None:
        self.on_message(await asyncio.to_thread(self._expanded, message))

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        assert self._tasks is not None
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)


class UnaryRpc(Rpc):
    """A call with exactly one request message. A subclass defines `on_request`."""

    awaits_message = True

    def on_request(self, message: memoryview) -> None:
        raise NotImplementedError

    def on_message(self, message: memoryview) -> None:
        if not self.awaits_message:
            raise RpcError(Code.INTERNAL, "this method takes one message, but a second came")
        self.awaits_message = False
        self.on_request(message)

    def on_last_message(self) -> None:
        if self.awaits_message:
            raise RpcError(Code.INTERNAL, "this method takes one message, but none came")


def _backlog_error(what: str) -> RpcError:
    details = f"this connection has more than {MAX_BACKLOG_BYTES} bytes of {what}"
    return RpcError(Code.RESOURCE_EXHAUSTED, details)
