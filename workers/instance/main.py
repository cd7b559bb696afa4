"""The process of one instance. Its supervisor starts it, and passes a control socket."""

import atexit
import importlib
import logging
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from ...broker.connection.address import Address
from ...broker.connection.client import RedisClient
from ...core.errors import ConfigError
from ...processes.logs import configure_logging
from ...processes.memory import settle_heap
from ...processes.signals import leave_stopping_to_parent
from ..backends import load_backend
from ..backends.base import Backend
from ..bls.redis_caller import RedisModelCaller
from ..devices.gauges import watch_gpu
from ..spec import ControlChannel, InstanceSpec
from .assembly import assemble
from .warmup import warm_up

log = logging.getLogger("batchline.workers.instance")


def join_supervisor() -> tuple[ControlChannel, InstanceSpec, list[str]]:
    """Prepare this process to run a model's code, and wait for the supervisor's `start` message.

    Returns the control channel, and that message's spec and arguments.
    """
    leave_stopping_to_parent()
    control = ControlChannel(int(sys.argv[1]))
    os.set_inheritable(control.fileno(), False)
    sys.argv = [""]  # As in Triton. A model's argparse must not take our arguments for its own.
    if (message := control.receive(block=True)) is None:
        os._exit(1)  # The supervisor has gone.
    _kind, (fields, arguments) = message
    spec = InstanceSpec.from_fields(fields)
    configure_logging(f"{spec.config.name}/{spec.version}")
    return control, spec, arguments


def main() -> int:
    control, spec, (name, url) = join_supervisor()
    try:
        broker = RedisClient(Address.parse(url))
        caller = RedisModelCaller(broker, name, spec.config.name)
        backend = load_backend(spec, caller)
        if spec.gpu is not None:
            _watch_gpu(backend.device, caller)
        _warm_up(backend, caller)
        serve = assemble(name, backend, broker, control)
    except (Exception, SystemExit) as error:
        control.send("failed", describe_failure(error))
        return 1

    settle_heap()
    control.send("ready")
    serve()
    try:
        backend.unload()
    finally:
        caller.close()
    return 0


def _watch_gpu(gpu: Any, caller: RedisModelCaller) -> None:
    def end(error: Exception) -> None:
        # CUDA cannot be reset inside a process. The supervisor hands our work back and starts anew.
        log.error("the GPU has failed, so this instance must end: %s", error)
        os._exit(1)

    gpu.on_fault = end
    watch_gpu(gpu.cuda.bus_id, caller.meter)


def _warm_up(backend: Backend[Any, Any], caller: RedisModelCaller) -> None:
    try:
        warm_up(backend)
    except ConfigError as error:
        if not caller.called_too_early:
            raise
        # The warm-up called a model that had not loaded yet. Models load in no fixed order, so
        # that must not fail this one's load.
        log.warning("the warm-up was cut short: %s", error)
    caller.loading = False


def describe_failure(error: BaseException) -> str:
    """A `ConfigError`'s message, or else the traceback from where the model's code begins."""
    if isinstance(error, ConfigError):
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), importlib.__file__, "<frozen importlib")
    while len(report.stack) > 1 and report.stack[0].filename.startswith(ours):
        del report.stack[0]
    return "\n" + "".join(report.format()).rstrip().encode(errors="backslashreplace").decode()


if __name__ == "__main__":
    status = 1
    try:
        status = main()
    except BaseException:
        log.exception("the instance has failed")
    # Exit by hand: an ordinary exit would wait for any thread or process that the model has left
    # running, and so keep alive an instance that serves nothing.
    for child in multiprocessing.active_children():
        if not child.daemon:  # multiprocessing's exit function would wait for it.
            child.terminate()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
