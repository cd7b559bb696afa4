"""A coordinator's end of its links: one ROUTER that every instance connects to."""

import logging
import shutil
import socket
from collections import defaultdict, deque
from collections.abc import Iterator, Set

import zmq
from zmq.utils import z85

from ..core.errors import ConfigError
from ..core.tensor import Tensor
from ..processes.scratch import private_directory
from .arena import Claim
from .messages import Loan, Message, Release, Shares, Welcome
from .sharing import Codec, Memory
from .sockets import Socket, arrivals, open_socket

log = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_SNDMORE_NOW = int(zmq.SNDMORE | zmq.NOBLOCK)


class Hub:
    """Listens on a Unix socket in a private folder, and on TCP with CURVE.

    The one key that TCP admits is part of `endpoint`, which is published in Redis. So exactly
    those who have the Redis credentials can connect.
    """

    def __init__(
        self, host: str, port: int, advertised_host: str | None, silence_s: float = 60.0
    ) -> None:
        """A peer whose host has been out of reach for `silence_s` is disconnected."""
        self.memory = Memory()
        #: The peers with which this process shares memory.
        self.neighbours: dict[str, Shares] = {}
        self._codecs: dict[str, Codec] = {}
        #: Borrowed blocks that nothing here refers to any more, each with the peer that lent it.
        #: A `Claim` appends to this from any thread, and `release` then sorts them by peer.
        self._dropped: deque[tuple[str, Loan]] = deque()
        self._unreturned_by_peer: defaultdict[str, list[Loan]] = defaultdict(list)
        self._context = zmq.Context()
        # pyzmq imports a module and opens sockets for its first frame that is not copied. Later,
        # connections to our ports may have taken every file.
        zmq.Frame(b"\0", copy=False)
        #: The peers to which a message could not be sent. The hub's user removes each it handles.
        self.unreachable: set[str] = set()
        self._directory = private_directory()
        self.auth_socket = open_socket(self._context, zmq.REP)
        self.socket: Socket = open_socket(self._context, zmq.ROUTER, silence_s)
        self.socket.router_mandatory = True
        try:
            self.endpoint = self._bind(host, port, advertised_host)
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None

    def send(self, peer: str, message: Message) -> None:
        try:
            self.socket.send(peer.encode(), _SNDMORE_NOW)
        except zmq.ZMQError:
            self.unreachable.add(peer)
        else:
            self.socket.send(self._codec(peer).encode(message), copy=False)

    def welcome(self, peer: str) -> None:
        self.send(peer, Welcome(self.memory.arena.address if self.memory.arena else None))

    def receive(self) -> Iterator[tuple[str, Message]]:
        """All that has arrived. A new connection is greeted, and reported as a `Welcome`."""
        for sender in arrivals(self.socket):
            peer, frame = sender.decode(errors="replace"), self.socket.recv()
            if not frame:  # ZeroMQ announces each connection with an empty message.
                self.unreachable.discard(peer)
                self.welcome(peer)
            codec = self._codec(peer)
            try:
                message = codec.decode(frame) if frame else Welcome()
            except ValueError as error:
                log.error("ignoring a message from %s: %s", peer, error)
                continue
            if not isinstance(message, Shares):
                yield peer, message
            # Open the peer's arena at once, so that its tensors can be read even if the peer dies.
            elif self.memory.open(message.arena):
                codec.shares = True
                self.neighbours[peer] = message

    def share(self, tensor: Tensor) -> Tensor:
        """Copy a large tensor into this process's arena, unless no peer could read it there."""
        return self.memory.share(tensor) if self.neighbours else tensor

    def release(self, peer: str | None = None) -> None:
        """Give back the borrowed blocks that nothing in this process refers to any more.

        With a `peer`, only its own go back. That is cheap just before sending it steps, which
        wake it anyway. With none, all go back, and this process's memory is tidied too.
        """
        while self._dropped:
            owner, loan = self._dropped.popleft()
            self._unreturned_by_peer[owner].append(loan)
        if peer is None:
            self.memory.tidy()
            owners = list(self._unreturned_by_peer)
        else:
            owners = [peer] if peer in self._unreturned_by_peer else []
        for owner in owners:
            loans = self._unreturned_by_peer.pop(owner)
            if owner in self._codecs:
                self.send(owner, Release(loans))

    def unreturned(self) -> int:
        """How many blocks wait for `release`."""
        return len(self._dropped) + sum(map(len, self._unreturned_by_peer.values()))

    def forget_all_but(self, peers: Set[str]) -> None:
        for peer in self._codecs.keys() - peers:
            del self._codecs[peer]
            self.neighbours.pop(peer, None)

    def answer_auth(self) -> None:
        """Call when `auth_socket` is readable: ZeroMQ asks whether to admit a key (ZAP, RFC 27)."""
        version, request_id, *_, key = self.auth_socket.recv_multipart()
        status = b"200" if key == self._admitted_key else b"400"
        self.auth_socket.send_multipart([version, request_id, status, b"", b"", b""])

    def close(self) -> None:
        self._context.destroy()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _codec(self, peer: str) -> Codec:
        if (codec := self._codecs.get(peer)) is None:
            codec = Codec(self.memory, lambda loan: Claim(self._dropped, (peer, loan)))
            self._codecs[peer] = codec
        return codec

    def _bind(self, host: str, port: int, advertised_host: str | None) -> dict[str, str]:
        path = self._directory / "steps"
        self.socket.router_handover = True  # A worker that reconnects replaces its old self.
        self.socket.bind(f"ipc://{path}")

        # Socket options apply only to later binds, so CURVE covers TCP and not the Unix socket.
        # CURVE alone would admit any client's key: `answer_auth` is what refuses the others.
        server_public, server_secret = zmq.curve_keypair()
        client_public, client_secret = zmq.curve_keypair()
        self._admitted_key = z85.decode(client_public)
        self.auth_socket.bind(_ZAP_ENDPOINT)
        self.socket.curve_secretkey = server_secret
        self.socket.curve_server = True
        address = socket.gethostbyname(host)
        self.socket.bind(f"tcp://{address}:{port or '*'}")
        port = int(self.socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        if advertised_host is None:
            advertised_host = socket.gethostname() if address == "0.0.0.0" else host
        return {
            "path": str(path),
            "tcp": f"tcp://{advertised_host}:{port}",
            "server_key": server_public.decode(),
            "client_key": client_public.decode(),
            "client_secret": client_secret.decode(),
        }
