"""A role that `serve`, or a gateway of several processes, runs as a child and keeps alive."""

import contextlib
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence

from ..core.errors import ConfigError
from ..processes.children import Backoff, Child, describe_exit, kill, spawn_module, stopped_since
from ..processes.scratch import private_directory
from ..processes.signals import PARENT_STOP, SUPERVISED_VARIABLE

log = logging.getLogger(__name__)

#: How long a process may take to exit once its drain is over.
EXIT_GRACE_S = 2.0
#: Child roles do no arithmetic, and OpenBLAS's idle threads would spin while other processes start.
_NO_BLAS = {"OPENBLAS_NUM_THREADS": "1"}

#: How long a live child may go without a call of `tend`.
_TEND_INTERVAL_S = 5.0


class ChildRole:
    """Owns the role's current process, and the temporary folder for that one's sockets."""

    def __init__(
        self,
        role: str,
        flags: Mapping[str, object],
        max_stopped_s: float,
        *,
        env: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._role = role
        #: A process that a signal has stopped for longer than this is killed and replaced.
        self._max_stopped_s = max_stopped_s
        self._env = {**_NO_BLAS, **(env or {})}
        self._pass_fds = pass_fds
        self._stopped_since_s: float | None = None
        #: The role's flags by name, such as `http_port`. A change takes effect at a restart.
        self.flags = dict(flags)
        self._backoff = Backoff()
        self._dead = False
        self._process = self._spawn()

    def announcement(self) -> list[str] | None:
        """The lines after the role's `ready`, once it has printed them. Raises if it has ended."""
        if (status := self._process.poll()) is not None:
            raise ConfigError(f"the {self._role} {describe_exit(status)}")
        assert self._process.stdout is not None
        output = self._process.stdout.read()  # The role's one small write comes whole.
        return output.decode().splitlines()[1:] if output else None

    def tend(self) -> float:
        """Restart the role if it has died. Returns how long it can be left alone."""
        if not self._dead and self.has_ended():
            ending = describe_exit(self._process.returncode)
            log.error("the %s %s; restarting it", self._role, ending)
            self.close()
            self._backoff.died()
            self._dead = True
        if self._dead and not self._backoff.remaining_s:
            try:
                self._process, self._dead = self._spawn(), False
            except OSError as error:  # Such as a lack of files, memory or disk space.
                log.error("the %s could not be started: %s", self._role, error)
                self.close()
                self._backoff.died()
        return self._backoff.remaining_s if self._dead else _TEND_INTERVAL_S

    def stop(self) -> None:
        self._process.send_signal(PARENT_STOP)

    def has_ended(self) -> bool:
        """Kills a process that has been stopped for too long, since it would never end."""
        since_s = self._stopped_since_s = stopped_since(self._process, self._stopped_since_s)
        if since_s and time.monotonic() - since_s > self._max_stopped_s:
            self._stopped_since_s = None
            kill(self._process)
        return self._process.poll() is not None

    def close(self) -> None:
        kill(self._process)
        if self._process.stdout:
            self._process.stdout.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with contextlib.suppress(OSError):
            self._scratch.rmdir()  # Unlike `rmtree`, this needs no descriptor.

    def _spawn(self) -> Child:
        # A role that is killed cannot remove its own sockets, so they go in a folder of ours.
        self._scratch = private_directory()
        # In the environment, because a command line would show a password to every user.
        env = {f"BATCHLINE_{k.upper()}": str(v) for k, v in self.flags.items() if v is not None}
        child = spawn_module(
            "batchline",
            self._role,
            env=env | {"TMPDIR": str(self._scratch), SUPERVISED_VARIABLE: "1"} | self._env,
            pass_fds=self._pass_fds,
            stdout=subprocess.PIPE,
        )
        assert child.stdout is not None
        os.set_blocking(child.stdout.fileno(), False)
        return child
