"""Lends a worker's packages to a model's own Python environment, so an instance can run there.

To lend a package is to link it into a folder on the instance's `PYTHONPATH`. Batchline is always
lent, so that worker and instance run the same release. A package that Batchline needs is lent if
the environment lacks it and can import the worker's copy. The model sees no other of the worker's.
"""

import importlib.metadata
import importlib.util
import operator
import re
import shlex
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...core.errors import ConfigError

_OLDEST_PYTHON = (3, 11)
#: The third-party packages that an instance imports.
_PACKAGES = ("hiredis", "ml-dtypes", "msgpack", "msgspec", "numpy", "pyzmq", "redis")
#: The operators of a version specifier that `_fits` checks. It ignores any other.
_COMPARE = {">=": operator.ge, "==": operator.eq, "<=": operator.le, "<": operator.lt}
#: The subpackages of Batchline that are lent.
_FOLDERS = (
    "broker",
    "client",
    "core",
    "processes",
    "repository",
    "storage",
    "transport",
    "workers",
)


class Interpreter(msgspec.Struct):
    """What an environment's Python says of itself."""

    version: tuple[int, int, int]
    #: Each installed package's version.
    packages: dict[str, str]
    #: Its environment variables, after activation.
    variables: dict[str, str]
    #: Its SOABI tag. The worker's compiled packages can be lent only if the tags are the same.
    abi: str | None = None


def packages_to_lend(interpreter: Interpreter, environment: str) -> list[str]:
    """The packages to lend. Raises `ConfigError`, with what to install, if that is not enough."""
    python = f"Python {interpreter.version[0]}.{interpreter.version[1]}"
    if interpreter.version < _OLDEST_PYTHON:
        raise ConfigError(f"{environment} has {python}; build it again with 3.11 or later")
    present = {_canonical(name): version for name, version in interpreter.packages.items()}
    has_same_abi = interpreter.abi == sysconfig.get_config_var("SOABI")
    needed = list(_PACKAGES)
    if interpreter.version < (3, 11, 3):
        needed.append("async-timeout")  # redis-py imports it on these versions.
    lent, to_install = [], []
    for name in needed:
        specifier = _specifier(name)
        if name not in present and _can_lend(name, has_same_abi):
            lent.append(name)
        elif name not in present or not _fits(present[name], specifier):
            to_install.append(name + specifier)
    if to_install:
        raise ConfigError(
            f"{environment}, with {python}, lacks packages that an instance needs, or has the "
            f"wrong versions. In that environment, run: pip install {shlex.join(to_install)}"
        )
    return lent


def link_packages(names: Sequence[str], folder: Path) -> None:
    """Fill a folder for `PYTHONPATH` with links to Batchline and to these packages."""
    (package := folder / "batchline").mkdir()
    for module in _folder_of("batchline").glob("*.py"):
        (package / module.name).symlink_to(module)
    for name in _FOLDERS:  # In an editable install, these are not inside the package's folder.
        (package / name).symlink_to(_folder_of(f"batchline.{name}"))
    for distribution in map(importlib.metadata.distribution, names):
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            (folder / top).symlink_to(str(distribution.locate_file(top)))


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent


def _can_lend(name: str, has_same_abi: bool) -> bool:
    try:
        files = importlib.metadata.files(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    return files is not None and (has_same_abi or all(file.suffix != ".so" for file in files))


def _specifier(name: str) -> str:
    """The versions of a package that Batchline asks for, such as `>=1.26`."""
    for requirement in importlib.metadata.requires("batchline") or ():
        found = re.fullmatch(r"([\w.-]+)(?:\[.*\])?([^;]*)", requirement)
        if found and _canonical(found[1]) == name:
            return found[2].strip(" ()")
    return ""


def _fits(version: str, specifier: str) -> bool:
    bounds = re.findall(rf"({'|'.join(_COMPARE)})([\d.]+)", specifier)
    return all(_COMPARE[sign](_numbers(version), _numbers(bound)) for sign, bound in bounds)


def _numbers(version: str) -> list[int]:
    """Major, minor and patch, so `1.26` gives [1, 26, 0]."""
    return [*map(int, re.findall(r"\d+", version)), 0, 0][:3]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
