"""An instance's end of its links: one DEALER for each coordinator."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import zmq
from msgspec.structs import replace

from .messages import Goodbye, Message, Offer, Release, Shares, Welcome
from .sharing import Codec, Memory
from .sockets import Socket, open_socket, ready_frames

log = logging.getLogger(__name__)

_GOODBYE_LINGER_MS = 500


@dataclass(slots=True, eq=False)
class LinkSession:
    """The time for which a coordinator counts on this instance for the steps that it has sent."""

    coordinator: str
    codec: Codec
    over: bool = False

    def end(self) -> None:
        """What it had borrowed goes with it."""
        self.over = True
        self.codec.close()


@dataclass(slots=True, unsafe_hash=True)
class StepOrigin:
    session: LinkSession
    step_id: int
    #: Names the step across its attempts, once an instance has died while holding it.
    suspect: str = field(default="", compare=False)


class Links:
    def __init__(self, name: str, offer: Offer, memory: Memory) -> None:
        self._name, self._offer, self._memory = name, offer, memory
        self._context = zmq.Context()
        #: Both by the coordinator's id.
        self.sockets: dict[str, Socket] = {}
        self._sessions: dict[str, LinkSession] = {}

    def follow(self, endpoints: Mapping[str, Mapping[str, str]]) -> None:
        """Be connected to exactly these coordinators."""
        for coordinator in self.sockets.keys() - endpoints.keys():
            self.sockets.pop(coordinator).close()
            self._sessions.pop(coordinator).end()
        for coordinator in endpoints.keys() - self.sockets.keys():
            try:
                self.sockets[coordinator] = self._connect(endpoints[coordinator])
                self._sessions[coordinator] = LinkSession(coordinator, Codec(self._memory))
            except zmq.ZMQError as error:
                log.error("cannot connect to %s: %s", endpoints[coordinator]["tcp"], error)

    def receive(self, coordinator: str) -> Iterator[tuple[LinkSession, Message]]:
        for frame in ready_frames(self.sockets[coordinator]):
            session = self._sessions[coordinator]
            try:
                message = session.codec.decode(frame)
            except ValueError as error:
                log.error("ignoring a message from %s: %s", coordinator, error)
                continue
            if isinstance(message, Release):
                for loan in message.loans:
                    session.codec.loans.pop(loan, None)
                continue
            if isinstance(message, Welcome):
                session = self._renew(session, message)
            yield session, message

    def lends_gpu_memory(self) -> bool:
        """Unlike main memory, that would go with this process."""
        sessions = self._sessions.values()
        return any(block.is_on_gpu for s in sessions for block in s.codec.loans.values())

    def send(self, session: LinkSession, message: Message) -> None:
        """Dropped if the session is over: its steps have gone to others."""
        if not session.over:
            try:
                frame = session.codec.encode(message)
                self.sockets[session.coordinator].send(frame, zmq.NOBLOCK, copy=False)
            except zmq.Again:
                session.over = True  # The link is down, and a new one starts a new session.

    def set_credit(self, rows: int) -> None:
        if rows != self._offer.credit_rows:
            self._offer = replace(self._offer, credit_rows=rows)
            for session in self._sessions.values():
                self.send(session, self._offer)

    def close(self) -> None:
        for session in self._sessions.values():
            self.send(session, Goodbye())
        self._context.destroy(linger=_GOODBYE_LINGER_MS)

    def _renew(self, old: LinkSession, welcome: Welcome) -> LinkSession:
        old.end()
        memory = self._memory
        session = self._sessions[old.coordinator] = LinkSession(old.coordinator, Codec(memory))
        if memory.arena and memory.open(welcome.arena):
            session.codec.shares = True
            self.send(session, Shares(memory.arena.address, memory.gpu, memory.reaches))
        self.send(session, self._offer)
        return session

    def _connect(self, endpoint: Mapping[str, str]) -> Socket:
        socket = open_socket(self._context, zmq.DEALER)
        socket.routing_id = self._name.encode()
        # Announces each connection. Without `immediate`, it would not announce a reconnection.
        socket.probe_router = socket.immediate = True
        try:
            if os.access(endpoint["path"], os.W_OK):  # The path is random, so this is its host.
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
