"""An instance's end of its links: one DEALER for each coordinator."""

import logging
import os
from collections.abc import Iterator, Mapping

import zmq

from . import messages
from .messages import Goodbye, Message, Offer, StepRequest, Steps, Welcome
from .sockets import Socket, open_socket, ready_frames

log = logging.getLogger(__name__)

_GOODBYE_LINGER_MS = 500


class Links:
    def __init__(self, name: str, offer: Offer) -> None:
        self._name, self._offer = name, offer
        self._context = zmq.Context()
        #: By the coordinator's id.
        self.sockets: dict[str, Socket] = {}

    def follow(self, endpoints: Mapping[str, Mapping[str, str]]) -> None:
        """Be connected to exactly these coordinators."""
        for coordinator in self.sockets.keys() - endpoints.keys():
            self.sockets.pop(coordinator).close()
        for coordinator in endpoints.keys() - self.sockets.keys():
            try:
                self.sockets[coordinator] = self._connect(endpoints[coordinator])
            except zmq.ZMQError as error:
                log.error("cannot connect to %s: %s", endpoints[coordinator]["tcp"], error)

    def receive(self, coordinator: str) -> Iterator[StepRequest]:
        for frame in ready_frames(self.sockets[coordinator]):
            try:
                message = messages.decode(frame)
            except ValueError as error:
                log.error("ignoring a message from %s: %s", coordinator, error)
                continue
            if isinstance(message, Steps):
                yield from message.steps
            elif isinstance(message, Welcome):
                self.send(coordinator, self._offer)

    def send(self, coordinator: str, message: Message) -> None:
        """Dropped if the coordinator has gone: its requests are run again by another."""
        if socket := self.sockets.get(coordinator):
            try:
                socket.send(messages.encode(message), zmq.NOBLOCK, copy=False)
            except zmq.Again:
                log.warning("%s has refused this instance's connection", coordinator)

    def set_credit(self, rows: int) -> None:
        if rows != self._offer.credit_rows:
            self._offer = self._offer._replace(credit_rows=rows)
            for coordinator in self.sockets:
                self.send(coordinator, self._offer)

    def close(self) -> None:
        for coordinator in self.sockets:
            self.send(coordinator, Goodbye())
        self._context.destroy(linger=_GOODBYE_LINGER_MS)

    def _connect(self, endpoint: Mapping[str, str]) -> Socket:
        socket = open_socket(self._context, zmq.DEALER)
        socket.routing_id = self._name.encode()
        socket.probe_router = True  # Announces each connection, and so each reconnection.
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
