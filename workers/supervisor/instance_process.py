"""The supervisor's side of one instance: its current process, and what outlasts a restart."""

import contextlib
import functools
import logging
import math
import socket
import tempfile
import threading
import time
from typing import Any, NamedTuple

from ...broker.fleet.membership import new_id
from ...core.errors import ConfigError
from ...processes.children import Backoff, describe_exit, end_group, spawn_module, stopped_since
from ...repository.environments import environment_path
from ...repository.paths import path_problem
from ..spec import ControlChannel, InstanceSpec
from ..watchdog import TIMEOUT_SIGNAL

log = logging.getLogger(__name__)

_INSTANCE_MAIN = "batchline.workers.instance.main"
_ENVIRONMENT_MAIN = "batchline.workers.environments.main"
#: A load may take any time, but after this long the log names the model.
_SLOW_LOAD_S = 60.0
#: Guards `_environments_folder`: `functools.cache` would let two threads each make a folder.
_making_folder = threading.Lock()


@functools.cache
def _environments_folder() -> tempfile.TemporaryDirectory[str]:
    """Where this worker's children unpack their environments. It goes when the worker exits."""
    return tempfile.TemporaryDirectory(prefix="batchline-", ignore_cleanup_errors=True)


class ModelProcess:
    """Owns a process that runs a model's code, its control channel, and what it has reported."""

    def __init__(self, module: str, label: str, spec: InstanceSpec, *arguments: str) -> None:
        """Start `module`, in the model's own environment if it has one, and send it the spec and
        `arguments`. `label` only tells processes apart in `ps`. Raises `ConfigError` or `OSError`.
        """
        if problem := path_problem(spec.model_directory):
            raise ConfigError(problem)
        command = [module]
        if environment := environment_path(spec.config.document, spec.model_directory):
            with _making_folder:
                command = [_ENVIRONMENT_MAIN, str(environment), _environments_folder().name, module]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.child = spawn_module(
                *command,
                str(theirs.fileno()),
                label,
                env={"PYTHONUNBUFFERED": "1"},
                pass_fds=[theirs.fileno()],
                own_group=True,
            )
            self.control = ControlChannel(ours.detach())
        #: The body of each kind of message that has come up the channel.
        self.reports: dict[str, Any] = {}
        self._spec = spec
        self._warn_at_s = time.monotonic() + _SLOW_LOAD_S
        # Sending a large spec blocks until the child reads, and it first unpacks its environment.
        self.control.send_in_background("start", (spec.to_fields(), arguments))

    def poll(self) -> int | None:
        """Take in the process's reports. Returns its exit status, if it has ended."""
        status = self.child.poll()
        while message := self.control.receive():
            kind, body = message
            self.reports[kind] = body
        if not self.reports and time.monotonic() >= self._warn_at_s:
            log.warning("%s is still loading, in process %d", self._spec, self.child.pid)
            self._warn_at_s = math.inf
        return status

    def end(self) -> None:
        end_group(self.child)
        self.control.close()


class ProcessEnding(NamedTuple):
    """How an instance's process ended. `report` says so in words, for the log or an error."""

    had_loaded: bool
    report: str


class InstanceProcess:
    """Owns an instance's current process, and what the worker keeps from one to the next."""

    def __init__(self, spec: InstanceSpec) -> None:
        self.spec = spec
        self.backoff = Backoff()
        self.process: ModelProcess | None = None
        #: The id of the current process, or of the next one while there is none.
        self.id = new_id("instance")
        self.ready = False
        self._was_sent_close = False
        #: The process has answered all the requests that it held when it was sent `close`.
        self.closed = False
        #: Whether the model has called other models, as its process reports once it is `closed`.
        self.calls_models = False
        #: When a retiring instance is killed, never to be restarted. None unless it is retiring.
        self.leave_by_s: float | None = None
        #: When the process was first seen suspended, as by SIGSTOP. None while it runs.
        self.stopped_since_s: float | None = None
        #: The time and size of the model's file when the first process started.
        self._file_stamp: tuple[int, int] | None = None

    def start(self, url: str) -> None:
        self._warn_if_file_changed()
        label = f"{self.spec.config.name}/{self.spec.version}"
        self.process = ModelProcess(_INSTANCE_MAIN, label, self.spec, self.id, url)

    def _warn_if_file_changed(self) -> None:
        """Warn if the model's file was overwritten, since a restart then loads the new one."""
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
        if self.process is not None:
            self.process.control.send(kind, body)

    def close_intake(self) -> None:
        """Tell the process to take no new requests, if it is ready and has not yet been told."""
        if self.ready and not self._was_sent_close:
            self._was_sent_close = True
            self.send("close")

    def check(self) -> ProcessEnding | None:
        """Read the process's reports. If it has ended, back off and return how it ended."""
        if self.process is None:
            return None
        status = self.process.poll()
        reports = self.process.reports
        self.ready = "ready" in reports
        if "closed" in reports:
            self.closed = True
            self.calls_models = reports["closed"]
        if status is None:
            self.stopped_since_s = stopped_since(self.process.child, self.stopped_since_s)
            return None
        what = describe_exit(status)
        if status == -TIMEOUT_SIGNAL and (limit_s := self.spec.config.execution_timeout_s):
            what = f"ran past its execution_timeout_seconds of {limit_s:g}"
        if not self.ready:
            what = f"failed to load: {reports.get('failed') or f'its process {what}'}"
        ending = ProcessEnding(self.ready, f"{self.spec} {what}")
        self.clear()
        self.backoff.died(at_work=ending.had_loaded)
        return ending

    def clear(self) -> None:
        """Kill the process, if there is one, and take a new id for the next."""
        if self.process is not None:
            self.process.end()
        self.process = None
        self.id = new_id("instance")
        self.ready = self._was_sent_close = self.closed = False
        self.stopped_since_s = None
