"""Child processes that cannot outlive their parent, and when to start them again.

A child is tied to the thread that starts it, so that thread must outlive it.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from .signals import PARENT_STOP, STOP_SIGNALS

_LAUNCHER = Path(__file__).with_name("launch.py")


class Child(subprocess.Popen[bytes]):
    #: A group leader's pipe, whose closing ends the group. See `_open_lifeline`.
    lifeline: Sequence[int] = ()


def spawn_module(
    module: str,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    stdout: int | None = None,
    own_group: bool = False,
) -> Child:
    """Run one of our own modules. Stop signals wait until it has installed its `Signals`.

    `own_group` is for one that runs a model's code, so that what the model starts can be ended
    with it: by `end_group`, which must be called once, or by the death of this process.
    """
    blocked = [*STOP_SIGNALS, PARENT_STOP]
    if own_group:  # To a terminal the group is in the background, and printing must not stop it.
        blocked.append(signal.SIGTTOU)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)  # A child inherits this thread's.
    try:
        child = Child(
            _launch(module, *arguments),
            stdin=subprocess.DEVNULL,
            env={**os.environ, **(env or {})},
            stdout=stdout,
            pass_fds=pass_fds,
            process_group=0 if own_group else None,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if own_group:
        child.lifeline = _open_lifeline(child.pid)
    return child


def become_module(python: Path, module: str, *arguments: str, env: Mapping[str, str]) -> NoReturn:
    """For a child of `spawn_module`: go on as this module, in another interpreter. That has none
    of this one's handlers, so stop signals wait again.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, PARENT_STOP])
    command = [str(python), "-P", str(_LAUNCHER), str(os.getppid()), module, *arguments]
    os.execve(python, command, env)


def spawn_server(command: Sequence[str], output: int, pass_fds: Sequence[int] = ()) -> Child:
    """Run a program in its own session, so that Ctrl-C leaves it up while its users drain."""
    return Child(
        _launch("--exec", *command),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def _launch(*arguments: str) -> list[str]:
    # -P keeps the launcher's folder, and the modules in it, off sys.path.
    return [sys.executable, "-P", str(_LAUNCHER), str(os.getpid()), *arguments]


def _open_lifeline(group: int) -> Sequence[int]:
    """A pipe that has Linux send the group SIGTERM when it is closed, even by our being killed.

    Nothing is written to it. An end in O_ASYNC mode signals its owner when the other end closes.
    Only this process holds the two, and either may be closed first.
    """
    if sys.platform != "linux":
        return ()
    ends = os.pipe()
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGTERM)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends


def kill(child: Child) -> None:
    child.kill()
    child.wait()


def end_group(leader: Child) -> None:
    """Kill the leader. The rest of its group gets SIGTERM, which
    multiprocessing's tracker outlives to free shared memory.
    """
    kill(leader)
    for end in leader.lifeline:
        fcntl.fcntl(end, fcntl.F_SETFL, 0)  # Or the group would get the signal twice.
    for end in leader.lifeline:
        os.close(end)
    _signal_group(leader, signal.SIGTERM)


def suspend_with(leaders: Sequence[Child]) -> None:
    """Stop this process and these groups, until this process is continued."""
    for leader in leaders:
        _signal_group(leader, signal.SIGSTOP)
    signal.raise_signal(signal.SIGSTOP)
    for leader in leaders:
        _signal_group(leader, signal.SIGCONT)


def _signal_group(leader: Child, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, number)


def stopped_since(child: Child, known_s: float | None) -> float | None:
    """Since when a signal has had the child stopped, given the last answer. None if it runs."""
    with contextlib.suppress(ChildProcessError):  # The child has just died.
        if change := os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG):
            return time.monotonic() if change.si_code == os.CLD_STOPPED else None
    return known_s


def describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"exited with status {returncode}"


class Backoff:
    """When to restart a child: soon at first, and later each time that it dies young."""

    _FIRST_S, _AT_WORK_S, _LONGEST_S, _HEALTHY_S = 0.05, 0.25, 5.0, 10.0

    def __init__(self) -> None:
        self._delay_s = 0.0
        self._due_s = 0.0

    def died(self, *, at_work: bool = False) -> None:
        """A death `at_work` is most likely one request's doing, and others are waiting."""
        now = time.monotonic()
        if now - self._due_s > self._HEALTHY_S + self._delay_s:
            self._delay_s = self._FIRST_S
        else:
            self._delay_s = min(self._delay_s * 2, self._AT_WORK_S if at_work else self._LONGEST_S)
        self._due_s = now + self._delay_s

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._due_s - time.monotonic())
