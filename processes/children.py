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
    """Run a Batchline module in a child, with stop signals blocked until it has its handlers.

    `own_group` gives the child its own process group. That is for a child that runs a model's
    code, so that the processes which the model starts can be ended with it: by `end_group`, which
    must be called once, or by the death of this process.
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
    """Replace this process, a child of `spawn_module`, with `module` under another interpreter.

    Signal handlers do not survive exec, so stop signals are blocked until `module` has its own.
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
    """Open a pipe whose closing makes Linux send SIGTERM to this process group.

    The kernel closes the pipe however this process dies, so this works even after a SIGKILL.
    Nothing is written to it: an end in O_ASYNC mode signals its owner when the other end closes.
    This process holds both ends, and either may be closed first, so both are set up that way.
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
    """Kill the leader, and send SIGTERM to the rest of its process group.

    Not SIGKILL: multiprocessing's resource tracker ignores SIGTERM, and so lives on to free the
    group's shared memory.
    """
    kill(leader)
    for end in leader.lifeline:
        fcntl.fcntl(end, fcntl.F_SETFL, 0)  # Clear O_ASYNC, so closing sends no second SIGTERM.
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
    """When the child was first seen suspended, as by SIGSTOP. None if it runs or has ended.

    `waitid` reports each stop or continue only once, so pass the previous result as `known_s`.
    """
    try:
        change = os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WCONTINUED | os.WNOHANG)
    except ChildProcessError:  # The child has died.
        return None
    if change is None:
        return known_s
    return time.monotonic() if change.si_code == os.CLD_STOPPED else None


def describe_exit(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"exited with status {returncode}"


class Backoff:
    """When to restart a child. The delay doubles each time that it dies soon after its start."""

    _FIRST_DELAY_S = 0.05
    _MAX_DELAY_S = 5.0
    _MAX_DELAY_AT_WORK_S = 0.25
    #: A child that ran for this long, plus its last delay, starts again from the first delay.
    _HEALTHY_S = 10.0

    def __init__(self) -> None:
        self._delay_s = 0.0
        self._due_s = 0.0

    def died(self, *, at_work: bool = False) -> None:
        """Schedule the restart. `at_work` means that the child had loaded and was serving.

        Then one bad request is the likely cause and others are waiting, so the delay stays short.
        """
        now = time.monotonic()
        if now - self._due_s > self._HEALTHY_S + self._delay_s:
            self._delay_s = self._FIRST_DELAY_S
        else:
            max_delay_s = self._MAX_DELAY_AT_WORK_S if at_work else self._MAX_DELAY_S
            self._delay_s = min(self._delay_s * 2, max_delay_s)
        self._due_s = now + self._delay_s

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._due_s - time.monotonic())
