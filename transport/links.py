"""An instance's end of its links: one DEALER for each coordinator."""

import errno
import logging
import os
from collections.abc import Iterator, Mapping

import zmq
from msgspec.structs import replace

from .messages import Goodbye, Message, Offer, Release, Shares, Welcome
from .sharing import Codec, Memory
from .sockets import Socket, arrivals, open_socket
from .steps import LinkSession

log = logging.getLogger(__name__)

_GOODBYE_LINGER_MS = 500
_NOBLOCK = int(zmq.NOBLOCK)


class Links:
    """Owns a socket for each coordinator, with its current session and the blocks lent to it."""

    def __init__(self, name: str, offer: Offer, memory: Memory) -> None:
        self._name, self._offer, self._memory = name, offer, memory
        self._context = zmq.Context()
        #: Sockets, sessions and codecs are each kept by the coordinator's id.
        self.sockets: dict[str, Socket] = {}
        self._sessions: dict[str, LinkSession] = {}
        self._codecs: dict[str, Codec] = {}

    def follow(self, endpoints: Mapping[str, Mapping[str, str]]) -> bool:
        """Be connected to exactly these coordinators.

        Returns False if a lack of open files prevented that, so that a later call may succeed.
        """
        had_files = True
        for coordinator in self.sockets.keys() - endpoints.keys():
            self.sockets.pop(coordinator).close()
            self._end_session(coordinator)
        for coordinator in endpoints.keys() - self.sockets.keys():
            try:
                self.sockets[coordinator] = self._connect(endpoints[coordinator])
                self._start_session(coordinator)
            except zmq.ZMQError as error:
                log.error("cannot connect to %s: %s", endpoints[coordinator]["tcp"], error)
                had_files &= error.errno not in (errno.EMFILE, errno.ENFILE)
        return had_files

    def receive(self, coordinator: str) -> Iterator[tuple[LinkSession, Message]]:
        for frame in arrivals(self.sockets[coordinator]):
            codec = self._codecs[coordinator]
            try:
                message = codec.decode(frame)
            except ValueError as error:
                log.error("ignoring a message from %s: %s", coordinator, error)
                continue
            if isinstance(message, Release):
                for loan in message.loans:
                    codec.lent_blocks.pop(loan, None)
                continue
            if isinstance(message, Welcome):
                self._answer_welcome(coordinator, message)
            yield self._sessions[coordinator], message

    def lends_gpu_memory(self) -> bool:
        """Whether any block on loan is on a GPU, and so would go with this process."""
        lent = (block for codec in self._codecs.values() for block in codec.lent_blocks.values())
        return any(block.is_on_gpu for block in lent)

    def lends_to(self, session: LinkSession) -> bool:
        """Whether this coordinator holds any reference into our memory."""
        return not session.over and bool(self._codecs[session.coordinator].lent_blocks)

    def send(self, session: LinkSession, message: Message) -> None:
        """The message is dropped if the session is over: its steps have gone to others."""
        if not session.over:
            try:
                frame = self._codecs[session.coordinator].encode(message)
                self.sockets[session.coordinator].send(frame, _NOBLOCK, copy=False)
            except zmq.Again:
                session.over = True  # The link is down, and a new one starts a new session.

    def set_credit(self, rows: int, batch_rows: int) -> None:
        if rows != self._offer.credit_rows or batch_rows != self._offer.batch_rows:
            self._offer = replace(self._offer, credit_rows=rows, batch_rows=batch_rows)
            for session in self._sessions.values():
                self.send(session, self._offer)

    def close(self) -> None:
        for session in self._sessions.values():
            self.send(session, Goodbye())
        self._context.destroy(linger=_GOODBYE_LINGER_MS)

    def _answer_welcome(self, coordinator: str, welcome: Welcome) -> None:
        """Start a new session, since the coordinator has taken back the steps of the old one."""
        self._end_session(coordinator)
        session = self._start_session(coordinator)
        memory = self._memory
        if memory.arena and memory.open(welcome.arena):
            self._codecs[coordinator].shares = True
            self.send(session, Shares(memory.arena.address, memory.gpu, memory.reaches))
        self.send(session, self._offer)

    def _start_session(self, coordinator: str) -> LinkSession:
        self._codecs[coordinator] = Codec(self._memory)
        self._sessions[coordinator] = LinkSession(coordinator)
        return self._sessions[coordinator]

    def _end_session(self, coordinator: str) -> None:
        """The blocks that the coordinator had borrowed go back to their arena."""
        self._sessions.pop(coordinator).over = True
        self._codecs.pop(coordinator).lent_blocks.clear()

    def _connect(self, endpoint: Mapping[str, str]) -> Socket:
        socket = open_socket(self._context, zmq.DEALER)
        socket.routing_id = self._name.encode()
        # `probe_router` sends the coordinator an empty message on connecting, which it answers
        # with a `Welcome`. Without `immediate`, none would be sent on reconnecting.
        socket.probe_router = socket.immediate = True
        try:
            # The Unix socket's path is random, so if it exists the coordinator is on this host.
            if os.access(endpoint["path"], os.W_OK):
                socket.connect(f"ipc://{endpoint['path']}")
            else:
                socket.curve_serverkey = endpoint["server_key"].encode()
                socket.curve_publickey = endpoint["client_key"].encode()
                socket.curve_secretkey = endpoint["client_secret"].encode()
                socket.connect(endpoint["tcp"])
        except zmq.ZMQError:
            socket.close()
            raise
        return socket
