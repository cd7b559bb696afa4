"""What an instance is to run, and the channel over which its supervisor says so."""

import contextlib
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import msgpack

from ..core.config import ModelConfig
from ..core.wire import pack
from ..repository.backends import file_to_load


@dataclass(frozen=True)
class InstanceSpec:
    """One instance of one version of a model, and the device that it runs on."""

    config: ModelConfig
    version: int
    #: The model's folder, which holds the version folders.
    model_directory: Path
    #: As Triton would name it: the group's name and the position in it.
    name: str
    kind: str
    #: The number of its GPU, and whether it may share that one's memory with other instances.
    gpu: int | None = None
    cuda_ipc: bool = False

    def __str__(self) -> str:
        return f"{self.config} version {self.version}"

    @property
    def directory(self) -> Path:
        return self.model_directory / str(self.version)

    @property
    def model_file(self) -> Path:
        return file_to_load(self.config.document, self.directory)

    @property
    def is_default(self) -> bool:
        """Whether it serves the requests that name no version."""
        return self.version == self.config.resolve_version(None)

    def to_fields(self) -> list[Any]:
        model = (self.config.document, self.config.versions)
        place = self.name, self.kind, self.gpu, self.cuda_ipc
        return [model, self.version, str(self.model_directory), *place]

    @classmethod
    def from_fields(cls, fields: list[Any]) -> Self:
        (document, versions), version, directory, *place = fields
        return cls(ModelConfig(document, tuple(versions)), version, Path(directory), *place)


class ControlChannel:
    """Messages between a supervisor and one instance, each a kind and a body.

    To the instance:
        start      the `InstanceSpec`'s fields, and the process's arguments
        fleet      the coordinators to connect to, and whether other instances run this version
        close      leave new requests to others, but go on serving steps and other models' calls
        drain      take nothing new, answer what is held, and exit
        finish     drain once the queues are empty, and ensembles have no older requests; the
                   body has their names, and the seconds until the instance is killed

    To the supervisor:
        ready      the model has loaded and warmed up
        failed     it has not; the body says why
        closed     all that was held at `close` is answered; with whether the model calls others
        completed  from a probe: the model's configuration, as JSON
    """

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        #: The other side has gone.
        self.ended = False
        self._sender: threading.Thread | None = None

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, kind: str, body: object = None) -> None:
        self._write(pack((kind, body)))

    def send_in_background(self, kind: str, body: object) -> None:
        """Send from a thread, since a large message blocks until the other side reads it.

        The caller must send nothing else until the other side has answered. Closing the channel
        waits until the other side has read this, or has ended.
        """
        self._sender = threading.Thread(target=self._write, args=[pack((kind, body))], daemon=True)
        self._sender.start()

    def receive(self, *, block: bool = False) -> tuple[str, Any] | None:
        try:
            if not self.ended and (block or self._connection.poll()):
                kind, body = msgpack.unpackb(self._connection.recv_bytes())
                return kind, body
        except (EOFError, OSError):
            self.ended = True
        return None

    def close(self) -> None:
        if self._sender:
            self._sender.join()
        self._connection.close()

    def _write(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # The other side's death is noticed elsewhere.
            self._connection.send_bytes(message)
