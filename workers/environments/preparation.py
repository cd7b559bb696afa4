"""Unpacks and activates an environment, and sees that it has what an instance needs."""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from ...core.errors import ConfigError
from ...repository.environments import environment_problem
from .lending import Interpreter, link_packages, packages_to_lend

#: A script for the environment's Python, which may be of any version. Its last line of output is
#: an `Interpreter` as JSON.
_SURVEY = """
import sys
sys.path = [folder for folder in sys.path if folder]  # An instance does not search the current one.
import json, os
found = dict(version=sys.version_info[:3], packages={}, variables=dict(os.environ))
if sys.version_info >= (3, 11):
    import importlib.metadata, sysconfig
    every = reversed(list(importlib.metadata.distributions()))
    found["packages"] = {str(d.metadata["Name"]): str(d.version) for d in every}
    found["abi"] = sysconfig.get_config_var("SOABI")
print("\\n" + json.dumps(found))
"""
_ACTIVATE = 'source "$1/bin/activate" >&2; shift; exec "$@"'


def prepare(path: Path, scratch: Path) -> tuple[Path, dict[str, str]]:
    """The interpreter, and the variables to run it with. Raises `ConfigError` or `OSError`."""
    if problem := environment_problem(path):
        raise ConfigError(problem)
    prefix = path
    if not path.is_dir():
        status = path.stat()
        identity = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)
        prefix = _made_once(scratch, identity, partial(_unpack, path))
    interpreter = _survey(prefix, path)
    lent = packages_to_lend(interpreter, str(path))
    links = _made_once(scratch, lent, partial(link_packages, lent))
    return prefix / "bin" / "python", _prepend(interpreter.variables, "PYTHONPATH", links)


def _made_once(scratch: Path, identity: object, fill: Callable[[Path], None]) -> Path:
    """The folder in `scratch` for this `identity`. The first of a worker's processes to ask calls
    `fill` to make it, while the others wait.
    """
    folder = scratch / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            shutil.rmtree(unfinished, ignore_errors=True)  # A killed process may have left it.
            unfinished.mkdir()
            try:
                fill(unfinished)
                unfinished.rename(folder)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """`tar` is quicker than Python's module, and writes nothing outside the folder."""
    _run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], f"{archive} cannot be unpacked")
    if environment_problem(folder):
        raise ConfigError(f"{archive} has no bin/python at its top, as conda-pack's archives have")


def _survey(prefix: Path, path: Path) -> Interpreter:
    """Activate the environment in the folder `prefix`, and have its Python describe itself.

    `path` is the folder or archive that the model named, for error messages.
    """
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    variables = _prepend(variables | {"PYTHONNOUSERSITE": "1"}, "PATH", prefix / "bin")
    command: list[str | Path] = [prefix / "bin" / "python", "-c", _SURVEY]
    if (prefix / "pyvenv.cfg").exists():
        variables["VIRTUAL_ENV"] = str(prefix)
    else:  # As Triton does for conda's environments, whose packages have activation scripts.
        variables = _prepend(variables, "LD_LIBRARY_PATH", prefix / "lib")
        if (prefix / "bin" / "activate").exists():
            command = ["bash", "-c", _ACTIVATE, "bash", prefix, *command]
    output = _run(command, f"the Python in {path} does not run", variables)
    try:
        return msgspec.convert(json.loads(output.rstrip().rpartition("\n")[2]), Interpreter)
    except ValueError:
        raise ConfigError(f"bin/python in {path} does not behave as Python") from None


def _run(
    command: list[str | Path],
    complaint: str,
    variables: dict[str, str] | None = None,
) -> str:
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        raise ConfigError(f"{complaint}: {ended.stderr.strip()[-1000:]}")
    return ended.stdout


def _prepend(variables: dict[str, str], name: str, folder: Path) -> dict[str, str]:
    """A copy of the variables, with `folder` at the front of the search path `name`."""
    return variables | {name: os.pathsep.join(filter(None, [str(folder), variables.get(name)]))}
