"""One HTTP/2 connection. This is the only module that knows ngh2, which wraps libnghttp2.

"The engine" is the `ngh2.Connection`. It does no IO: it turns the bytes that it is fed into events,
and what is sent through it into bytes for the socket.
"""

import asyncio
import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, cast

import ngh2

from ...processes.open_files import MAX_SILENCE_S
from ..port import Port

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

MAX_STREAMS = 16_384
MAX_HEADER_BYTES = 2**16
#: Each stream's flow-control window: how much a client may send before we must grant it more.
WINDOW_BYTES = 2**20
#: How long a peer may leave a request unfinished or its socket unread. Also how often we check.
STALL_S = 60.0
#: How long a connection may have no stream open.
IDLE_S = 600.0

#: How long a peer has to acknowledge a GOAWAY, and then to close its end.
_GOAWAY_TIMEOUT_S = 1.0
#: Header compression can swell input a thousandfold, so the engine gets only this much at a time.
_FEED_BYTES = 2**16
#: How much output is taken from the engine at a time, so that a full socket stops it soon.
_WRITE_BYTES = 2**18
#: A connection that brings more than this in `STALL_S` is busy, and not merely sending pings.
_BUSY_BYTES = 2**16
#: The largest flow-control window that HTTP/2 allows.
_MAX_WINDOW_BYTES = 2**31 - 1
_SETTINGS = {
    ngh2.Setting.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    ngh2.Setting.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
    ngh2.Setting.MAX_FRAME_SIZE: WINDOW_BYTES,  # A message that is one frame is never joined.
    ngh2.Setting.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
    ngh2.Setting.NO_RFC7540_PRIORITIES: 1,
}
_ENGINE_CONFIG = ngh2.Configuration(
    max_inbound_header_list_size=MAX_HEADER_BYTES,
    # libnghttp2 takes many resets, or many frames for closed streams, for an attack. Here both are
    # ordinary, since clients cancel calls. Each limit is (burst, rate per second).
    stream_reset_rate_limit=(2**32, 2**32),
    glitch_rate_limit=(100_000, 10_000),
)
#: The priority of large and streamed responses. They are sent after all others, and take turns.
_BULK_PRIORITY = ngh2.Priority(urgency=4, incremental=True)
#: All connections share this buffer, since each has finished with it before the next one reads.
_READ_BUFFER = memoryview(bytearray(2**20))


class _Phase(enum.Enum):
    """How far a connection has come. Each phase has its own limit on time."""

    OPENING = "the peer has yet to send its settings"
    OPEN = "it takes new streams"
    ANNOUNCED = "the peer has been told of the close, and has a ping to answer"
    DRAINING = "its last streams are ending"
    HALF_CLOSED = "the peer has yet to close its end"
    LINGERING = "its last bytes are being written"


class StreamHandler(Protocol):
    """What a connection tells the handler of one of its streams. None of these may raise."""

    def receive(self, data: bytes, ends_stream: bool) -> None: ...

    def drained(self) -> None:
        """All that was sent has been written. Called once for each `notify_when_drained`."""

    def check_progress(self) -> None:
        """Time the stream out if it is stuck. Called every `STALL_S`, unless the peer is busy."""

    def wind_down(self) -> None:
        """The gateway is stopping."""

    def end(self) -> None:
        """The stream has ended, whether by its answer, by a reset or with its connection."""


#: Makes the handler of a stream from its id and its request's headers.
Opener: TypeAlias = Callable[[int, Headers], StreamHandler]


class Http2Connection(asyncio.BufferedProtocol):
    """Owns a socket, its engine and its streams' handlers.

    What the handlers send in one turn of the loop is written together. Sending on a stream that
    has closed does nothing, because the engine can know of that before the handler does.
    """

    def __init__(self, port: Port, opener_for: Callable[["Http2Connection"], Opener]) -> None:
        self._port = port
        self._open = opener_for(self)
        self._engine = ngh2.Connection(ngh2.Role.SERVER, _ENGINE_CONFIG)
        self._streams: dict[int, StreamHandler] = {}
        self._awaiting_drain: set[int] = set()
        self._is_flush_due = False
        #: The gateway is stopping. Streams that are open may still finish.
        self._is_stopping = False
        #: The streams have been dropped, and nothing more goes through the engine.
        self._is_closing = False
        #: How much has been read since the socket became full. None while it is not full.
        self._read_while_full: int | None = None
        #: How much has been read since the last check.
        self._read_bytes = 0
        #: How much has ever been written to the transport, which buffers what the socket refuses.
        self._written_bytes = 0
        #: How many written bytes the socket had taken at the last check. None if it had taken all.
        self._taken_bytes: int | None = None
        self._idle_s = 0.0
        self._phase = _Phase.OPENING
        self.patience_s = MAX_SILENCE_S

    # For the streams' handlers

    def send(
        self,
        stream_id: int,
        headers: Headers | None,
        data: Sequence[bytes],
        trailers: Headers | None,
    ) -> None:
        """Queue part of a response: the headers that start it, data, the trailers that end it.

        A response gets low priority if it is streamed (its headers come without trailers) or
        large (its data is in several pieces), so that small ones overtake it.
        """
        engine = self._engine
        try:
            if headers:
                engine.send_response(stream_id, headers)
            for piece in data:
                engine.send_data(stream_id, piece)
            if trailers:
                engine.send_trailers(stream_id, trailers)
            if headers and (not trailers or len(data) > 1):
                engine.set_stream_priority(stream_id, _BULK_PRIORITY)
        except ngh2.NGH2Error:
            return
        self._flush_soon()

    def send_only_headers(self, stream_id: int, headers: Headers) -> None:
        self._call_engine(self._engine.send_response, stream_id, headers, end_stream=True)

    def reset(self, stream_id: int) -> None:
        self._call_engine(self._engine.reset_stream, stream_id, ngh2.ErrorCode.NO_ERROR)

    def hold(self, stream_id: int, is_held: bool) -> None:
        """Stop or resume granting a stream flow-control window. What it has, it may still use."""
        size = 0 if is_held else WINDOW_BYTES
        self._call_engine(self._engine.set_local_window_size, size, stream_id=stream_id)

    def unsent(self, stream_id: int | None = None) -> int:
        """How many bytes of one stream's data wait for the peer to read, or of all streams'."""
        return self._engine.queued_body_size(stream_id)

    def notify_when_drained(self, stream_id: int) -> None:
        self._awaiting_drain.add(stream_id)

    # For the port

    def wind_down(self) -> None:
        self._is_stopping = True
        for stream in list(self._streams.values()):
            stream.wind_down()
        if self._phase is _Phase.OPEN:
            self._announce_close()
        elif self._phase is _Phase.OPENING:
            self._abort()

    def turn_away(self) -> None:
        self._abort()

    def time_out(self) -> None:
        match self._phase:
            case _Phase.OPENING:
                self._abort()
            case _Phase.OPEN | _Phase.DRAINING | _Phase.LINGERING:
                self._check_timeouts()
            case _Phase.ANNOUNCED:
                self._refuse_new_streams()
            case _Phase.HALF_CLOSED:
                self._transport.close()  # This waits for what is still to be written.
                self._enter(_Phase.LINGERING, STALL_S)

    # For the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._engine.initiate_connection(_SETTINGS)
        # Flow control is left to the streams. If the connection's own window could fill up, one
        # stalled stream would stop all the others.
        self._engine.set_local_window_size(_MAX_WINDOW_BYTES)
        self.flush()
        self._port.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._drop_streams()
        self._port.remove(self)
        del self._open  # It refers back to us, and that cycle would keep the engine's buffers.

    def get_buffer(self, size_hint: int) -> memoryview:
        return _READ_BUFFER

    def buffer_updated(self, size: int) -> None:
        start = 0
        self._read_bytes += size
        while start < size and not self._is_closing:
            end = min(start + _FEED_BYTES, size)
            try:
                self._engine.receive_data(_READ_BUFFER[start:end])
            except (ngh2.NGH2Error, ValueError):
                self._abort()
                return
            self._handle_events()
            start = end
        if self._is_closing:
            return
        if self._read_while_full is not None:
            # The peer is not reading our output. Read on a little, to hear of cancellations, but
            # then stop, or the replies to what it sends would pile up.
            self._read_while_full += size
            if self._read_while_full > WINDOW_BYTES:
                self._transport.pause_reading()
        elif self._engine.want_write:
            self._flush_soon()

    def pause_writing(self) -> None:
        self._read_while_full = 0

    def resume_writing(self) -> None:
        self._read_while_full = None
        if not self._transport.is_closing():
            self._transport.resume_reading()
        self._flush_soon()

    # Events and output

    def _handle_events(self) -> None:
        streams = self._streams
        event: Any
        for event in self._engine.events():
            kind = type(event)
            if kind is ngh2.DataReceived:
                if stream := streams.get(event.stream_id):
                    stream.receive(event.data, event.end_stream)
            elif kind is ngh2.RequestReceived:
                stream = streams[event.stream_id] = self._open(event.stream_id, event.headers)
                self._idle_s = 0.0
                if event.end_stream:
                    stream.receive(b"", True)
                if self._is_stopping:
                    stream.wind_down()
            elif kind is ngh2.StreamClosed:
                if stream := streams.pop(event.stream_id, None):
                    stream.end()
            elif kind is not ngh2.WindowUpdated:
                self._handle_rare_event(event)

    def _handle_rare_event(self, event: ngh2.Event) -> None:
        match event:
            case ngh2.TrailersReceived() if event.stream_id in self._streams:
                self._streams[event.stream_id].receive(b"", True)
            case ngh2.SettingsReceived() if self._phase is _Phase.OPENING:
                self._enter(_Phase.OPEN, STALL_S)
            case ngh2.PingAcknowledged() if self._phase is _Phase.ANNOUNCED:
                self._refuse_new_streams()
            case ngh2.ConnectionClosed():
                self._close()

    def _call_engine(self, method: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Call a method of the engine and flush soon. It fails quietly, as on a closed stream."""
        with contextlib.suppress(ngh2.NGH2Error):
            method(*arguments, **options)
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self._port.flush_soon(self)

    def flush(self) -> None:
        self._is_flush_due = False
        if self._is_closing or self._transport.is_closing():
            return
        while self._read_while_full is None:
            try:
                data = self._engine.data_to_send(_WRITE_BYTES)
            except ngh2.NGH2Error:
                self._abort()
                return
            self._transport.write(data)
            self._written_bytes += len(data)
            if len(data) < _WRITE_BYTES or self._transport.is_closing():
                break
        self._handle_events()
        if self._awaiting_drain:
            for stream_id in [each for each in self._awaiting_drain if not self.unsent(each)]:
                self._awaiting_drain.remove(stream_id)
                if stream := self._streams.get(stream_id):
                    stream.drained()

    # Limits on time, and the end

    def _enter(self, phase: _Phase, patience_s: float) -> None:
        self._phase, self.patience_s = phase, patience_s

    def _check_timeouts(self) -> None:
        """Runs every `STALL_S`, to end a stalled connection, stuck streams or a long idleness."""
        self.patience_s = STALL_S
        is_busy = self._read_bytes > _BUSY_BYTES
        self._read_bytes = 0
        if self._is_stalled():
            self._abort()
        elif self._streams:
            # On a busy link, a silent stream may only be waiting for its turn.
            if not is_busy:
                for stream in list(self._streams.values()):
                    stream.check_progress()
        elif self._idle_s >= IDLE_S and self._phase is _Phase.OPEN:
            self._announce_close()
        else:
            self._idle_s += STALL_S

    def _is_stalled(self) -> bool:
        """Whether output waits, and the socket has taken none of it since the previous call."""
        before = self._taken_bytes
        buffered = self._transport.get_write_buffer_size()
        self._taken_bytes = self._written_bytes - buffered if buffered else None
        return before is not None and before == self._taken_bytes

    def _announce_close(self) -> None:
        """Begin HTTP/2's graceful shutdown: send a first GOAWAY that refuses nothing, and a ping.

        Once the ping is answered, every stream that the peer opened before the GOAWAY has arrived.
        """
        self._call_engine(self._engine.send_shutdown_notice)
        self._call_engine(self._engine.ping)
        self._enter(_Phase.ANNOUNCED, _GOAWAY_TIMEOUT_S)

    def _refuse_new_streams(self) -> None:
        """Send the final GOAWAY. The engine reports a close once the open streams have ended."""
        self._call_engine(self._engine.send_goaway)
        self._enter(_Phase.DRAINING, STALL_S)

    def _close(self) -> None:
        """Shut down our writing side, and give the peer time to close first.

        Bytes that came after a full close would reset the socket, and could lose the last answers.
        """
        self._drop_streams()
        self._enter(_Phase.HALF_CLOSED, _GOAWAY_TIMEOUT_S)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()

    def _abort(self) -> None:
        self._drop_streams()
        self._transport.abort()

    def _drop_streams(self) -> None:
        self._is_closing = True
        while self._streams:
            self._streams.popitem()[1].end()
