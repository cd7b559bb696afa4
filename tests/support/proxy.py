"""A TCP proxy in front of a test's own Redis, which can lose a reply, or hold one back."""

import contextlib
import socket
import threading

from . import eventually


class Proxy(contextlib.AbstractContextManager):
    def __init__(self, port):
        self.server_port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._trap = [], None
        self._dropped, self.on_drop = 0, lambda: None
        self._held_words, self._release = [], threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_reply_to(self, *words, reply=b""):
        """Hang up in place of the next successful reply to a command that has all of these."""
        self._await_drop()
        self._trap = ([word.encode() for word in words], reply)

    @contextlib.contextmanager
    def holding_reply_to(self, *words):
        self._held_words, self._release = [word.encode() for word in words], threading.Event()
        try:
            yield
        finally:
            self._held_words = []
            self._release.set()

    @property
    def dropped(self):
        self._await_drop()
        return self._dropped

    def __exit__(self, *_):
        for each in (self._listener, *self._sockets):
            _hang_up(each)
            each.close()

    def _await_drop(self):
        """A response has its own connection, and can overtake the reply to its request."""
        eventually(lambda: self._trap is None, "the reply that is to be dropped")

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self.server_port))
                except ConnectionError:  # Redis is down, and may come back.
                    client.close()
                    continue
                self._sockets += client, server
                last = [b""]
                for pump in (self._forward, self._answer):
                    threading.Thread(target=pump, args=(client, server, last), daemon=True).start()

    def _forward(self, client, server, last):
        with contextlib.suppress(OSError):
            while data := client.recv(2**20):
                last[0] = data
                server.sendall(data)
        _hang_up(server)

    def _answer(self, client, server, last):
        with contextlib.suppress(OSError):
            while data := server.recv(2**20):
                words, reply = self._trap or ([], None)
                is_due = words and all(word in last[0] for word in words) and reply in data
                if is_due and not data.startswith(b"-"):
                    self._dropped += 1
                    self._trap = None
                    self.on_drop()
                    break
                if self._held_words and all(word in last[0] for word in self._held_words):
                    self._release.wait()
                client.sendall(data)
        _hang_up(client)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
