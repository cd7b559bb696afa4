"""One request and its answer, as a route sees them."""

import asyncio
import copy
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeAlias

from msgspec import Struct, field

from ...core.errors import InvalidRequest
from ..callers import Caller
from .bodies import BodyForm, compress, preferred_coding, would_shrink
from .heads import Head
from .reader import BodyTooLarge
from .replies import EVENT_STREAM, STATUS_LINES, Reply, header_lines

#: A coroutine that answers a request. It gives None if it has sent events, or has set `work`.
ReplyCoroutine: TypeAlias = Coroutine[Any, Any, Reply | None]
#: Returns the reply, a coroutine, or None if it has arranged for `Exchange.send` to be called.
Handler: TypeAlias = Callable[["Exchange"], Reply | ReplyCoroutine | None]
#: Formats an error as the clients of one API, KServe's or OpenAI's, expect it.
ErrorForm: TypeAlias = Callable[[BaseException], Reply]

#: A smaller body fits in one packet as it is, and setting zlib up costs more than all the rest.
_WORTH_COMPRESSING_BYTES = 1024
#: A larger body is compressed on a thread, so that other requests go on.
_INLINE_BYTES = 2**16
#: A body up to this size is joined to its headers, since a socket takes one piece more quickly than
#: several. For a larger one, the copy would cost more than that saves.
_JOINED_BYTES = 2**16


class Target(Struct, frozen=True, gc=False):
    """All that can be worked out from a request's head. It is cached, so requests may share one."""

    head: Head
    handler: Handler
    #: Taken from the path, and empty if it has none. `name` is a job's id, a region's name or such.
    model: str
    version: str
    name: str
    #: The body's layout, or what is wrong with the headers that describe it.
    form: BodyForm | InvalidRequest
    #: The largest body that is read.
    max_bytes: int
    is_compressed: bool
    is_upload: bool
    caller: Caller
    error_reply: ErrorForm
    #: The CORS header lines that every answer to this request must have.
    cors: bytes
    traceparent: str | None = None
    #: The headers that go to a model as parameters.
    forwarded: dict[str, str] = field(default_factory=dict)

    @property
    def is_raw(self) -> bool:
        """The body has no JSON, and is the bytes of the model's one input."""
        return isinstance(self.form, BodyForm) and self.form.json_size == 0


class Outlet(Protocol):
    """What an exchange needs of its `HttpConnection`."""

    closes_after_reply: bool

    def write(self, parts: Sequence[bytes]) -> None: ...
    async def await_room(self) -> None: ...
    async def read_upload(self) -> bytes: ...
    def end_exchange(self) -> None: ...


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Exchange(Struct, eq=False):
    """Owns a request's body until a route takes it, and whatever is under way to answer it.

    A route's handler answers in one of three ways. It returns the reply. Or it returns a coroutine,
    which gives the reply or sends events. Or it sets `work` to a request that it has started, and
    has that request's callback `send` the reply. A coroutine may also end by setting `work`.
    """

    _outlet: Outlet
    target: Target
    #: The body's pieces, or why it could not be expanded. None if it was too large to read.
    _body: list[bytes] | InvalidRequest | None
    #: What is cancelled if the client hangs up.
    work: Cancellable | None = None
    is_streaming: bool = False

    def start(self) -> None:
        if self.target.is_compressed and self._body is not None:
            self._run_task(self._expand())
        else:
            self._handle()

    def take_body(self) -> tuple[bytes, bytes]:
        """The JSON, and any binary data after it. Raises `InvalidRequest`."""
        form, body, self._body = self.target.form, self._body, []
        if isinstance(form, InvalidRequest):
            raise copy.copy(form)  # The cached error must not gather each request's traceback.
        if not isinstance(body, list):
            raise body or form.too_large("the request has")
        return form.split(body)

    async def read_upload(self) -> bytes:
        """The next piece of the body, or b"" at its end. Raises `InvalidRequest`."""
        piece = self.take_body()[0]
        try:
            return piece or await self._outlet.read_upload()
        except BodyTooLarge:
            assert isinstance(self.target.form, BodyForm)
            raise self.target.form.too_large("the request has") from None

    def send(self, reply: Reply) -> None:
        """Write a whole reply, compressed if that is worthwhile, and end the exchange."""
        head, parts = self.target.head, reply.parts
        size = sum(map(len, parts))
        if (
            size >= _WORTH_COMPRESSING_BYTES
            and reply.is_compressible
            and (coding := preferred_coding(head.headers.get("accept-encoding", "")))
            and would_shrink(parts)
        ):
            if size <= _INLINE_BYTES:
                self.send(_compressed(reply, coding))
            else:
                self._run_task(asyncio.to_thread(_compressed, reply, coding))
            return
        opening = b"%s%s%sContent-Length: %d\r\n%s\r\n" % (
            STATUS_LINES[reply.status],
            reply.headers,
            self.target.cors,
            size,
            self._connection_header(),
        )
        parts = [opening] if head.method == "HEAD" else [opening, *parts]
        self._outlet.write([b"".join(parts)] if size <= _JOINED_BYTES else parts)
        self._outlet.end_exchange()

    def ensure_streaming(self, headers: bytes = EVENT_STREAM) -> None:
        """Begin a body that is sent piece by piece, and ends when the route's coroutine does.

        Unless `headers` say otherwise, its pieces are server-sent events.
        """
        if self.is_streaming:
            return
        self.is_streaming = True
        framing = b"Transfer-Encoding: chunked\r\n"
        if self.target.head.is_http_10:  # HTTP/1.0 has no chunks, so closing marks the end.
            self._outlet.closes_after_reply = True
            framing = b""
        ending = self.target.cors + self._connection_header()
        self._outlet.write([STATUS_LINES[200], headers, framing, ending, b"\r\n"])

    async def send_piece(self, piece: bytes) -> None:
        """Send one chunk, then wait while the socket is full. An empty one would end the body."""
        self.ensure_streaming()
        is_unchunked = self.target.head.is_http_10
        self._outlet.write([piece] if is_unchunked else [b"%x\r\n" % len(piece), piece, b"\r\n"])
        await self._outlet.await_room()

    def _handle(self) -> None:
        """Call the route's handler. An error that it raises becomes the answer."""
        try:
            if (outcome := self.target.handler(self)) is None:
                return
        except Exception as error:
            outcome = self.target.error_reply(error)
        if isinstance(outcome, Reply):
            self.send(outcome)
        else:
            self._run_task(outcome)

    def _connection_header(self) -> bytes:
        if self._outlet.closes_after_reply:
            return b"Connection: close\r\n"
        return b"Connection: keep-alive\r\n" if self.target.head.is_http_10 else b""

    def _run_task(self, answering: ReplyCoroutine) -> None:
        self.work = task = asyncio.create_task(answering)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[Reply | None]") -> None:
        """Send the finished coroutine's reply or error, or end the stream that it was sending."""
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if self.work is not task:  # The client has hung up, or the coroutine began other work.
            return
        reply = self.target.error_reply(error) if error else task.result()
        if not self.is_streaming:
            assert reply is not None
            self.send(reply)
            return
        if error:  # Close without the last chunk, so the client sees that the body was cut short.
            self._outlet.closes_after_reply = True
        elif not self.target.head.is_http_10:
            self._outlet.write([b"0\r\n\r\n"])
        self._outlet.end_exchange()

    async def _expand(self) -> None:
        form, body = self.target.form, self._body
        assert isinstance(form, BodyForm)
        assert isinstance(body, list)
        try:
            self._body = await asyncio.to_thread(form.expand, body)
        except InvalidRequest as error:
            self._body = copy.copy(error)  # Without its traceback, which holds the body.
        self._handle()


def _compressed(reply: Reply, coding: str) -> Reply:
    headers = reply.headers + header_lines({"Content-Encoding": coding})
    return Reply(compress(reply.parts, coding), headers, reply.status)
