"""One place in an instance group, and the processes that fill it one after another."""

import contextlib
import logging
import socket
from typing import NamedTuple

from ...broker.fleet.membership import new_id
from ...processes.children import (
    Backoff,
    Child,
    describe_exit,
    end_group,
    spawn_module,
    stopped_since,
)
from ..spec import ControlChannel, InstanceSpec
from ..watchdog import TIMEOUT_SIGNAL

log = logging.getLogger(__name__)


def spawn_controlled(module: str, label: str) -> tuple[Child, ControlChannel]:
    """Start a process for a model's code. `label` only tells the processes apart in `ps`."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = spawn_module(
            module,
            str(theirs.fileno()),
            label,
            env={"PYTHONUNBUFFERED": "1"},
            pass_fds=[theirs.fileno()],
            own_group=True,
        )
        return child, ControlChannel(ours.detach())


class Ending(NamedTuple):
    had_loaded: bool
    report: str


class InstanceProcess:
    """Owns an instance's current process and control channel, and what that has reported."""

    def __init__(self, spec: InstanceSpec) -> None:
        self.spec = spec
        self.backoff = Backoff()
        self.process: Child | None = None
        self.control: ControlChannel | None = None
        #: The id of the current process, or of the next one while there is none.
        self.id = new_id("instance")
        self.ready = False
        #: The process has answered all the requests that it held when it was sent `close`.
        self.closed = False
        self.calls_models = False
        #: When a retiring instance is killed, never to be restarted. None unless it is retiring.
        self.leave_by_s: float | None = None
        #: Set while a signal has the process stopped.
        self.stopped_since_s: float | None = None
        self._failure: str | None = None
        #: The time and size of the model's file when the first process started.
        self._file_stamp: tuple[int, int] | None = None

    def start(self, url: str) -> None:
        self._check_file()
        label = f"{self.spec.config.name}/{self.spec.version}"
        self.process, self.control = spawn_controlled("batchline.workers.instance.main", label)
        self.control.send("start", (self.id, url, self.spec.to_fields()))

    def _check_file(self) -> None:
        """A file that was replaced where it lay is the one change that a restart cannot avoid."""
        with contextlib.suppress(OSError):  # The process will say what is missing.
            status = self.spec.model_file.stat()
            stamp = status.st_mtime_ns, status.st_size
            self._file_stamp = self._file_stamp or stamp
            if stamp != self._file_stamp:
                log.warning(
                    "%s restarts from %s, which has changed since the model was loaded",
                    self.spec,
                    self.spec.model_file,
                )

    def send(self, kind: str, body: object = None) -> None:
        if self.control is not None:
            self.control.send(kind, body)

    def check(self) -> Ending | None:
        """Take in the process's news. If it has ended, returns what happened."""
        if self.process is None or self.control is None:
            return None
        status = self.process.poll()
        while message := self.control.receive():
            kind, body = message
            if kind == "ready":
                self.ready = True
            elif kind == "failed":
                self._failure = body
            elif kind == "closed":
                self.closed, self.calls_models = True, body
        if status is None:
            self.stopped_since_s = stopped_since(self.process, self.stopped_since_s)
            return None
        what = describe_exit(status)
        if status == -TIMEOUT_SIGNAL and (limit_s := self.spec.config.execution_timeout_s):
            what = f"ran past its execution_timeout_seconds of {limit_s:g}"
        if not self.ready:
            what = f"failed to load: {self._failure or f'its process {what}'}"
        ending = Ending(self.ready, f"{self.spec} {what}")
        self.clear()
        self.backoff.died(at_work=ending.had_loaded)
        return ending

    def clear(self) -> None:
        if self.process is not None and self.control is not None:
            end_group(self.process)
            self.control.close()
        self.process = self.control = self._failure = None
        self.id, self.ready, self.stopped_since_s = new_id("instance"), False, None
