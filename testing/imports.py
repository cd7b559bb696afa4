"""Lets models whose modules have the same names take turns in one process."""

import contextlib
import site
import sys
import threading
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from ..repository.backends import is_python_based
from ..workers.backends.triton import pb_utils
from ..workers.spec import InstanceSpec

_LIBRARIES = [*site.getsitepackages(), site.getusersitepackages()]


@contextlib.contextmanager
def without_arguments() -> Iterator[None]:
    """Hides the test runner's command line from a model that is loading, as an instance does."""
    arguments, sys.argv = sys.argv, [""]
    try:
        yield
    finally:
        sys.argv = arguments


class Imports:
    """One model's share of `sys.modules` and `sys.path`. Only one model's is active at a time.

    In a server each model has its own process, so two may each have a `utils.py`. Here `activate`
    swaps this model's modules in, and they stay until it is deactivated or another is activated.
    """

    _lock: ClassVar = threading.RLock()
    _active: ClassVar["Imports | None"] = None

    def __init__(self, spec: InstanceSpec) -> None:
        self._root = spec.model_directory
        self._folders = [str(spec.directory), str(spec.model_directory)]
        if is_python_based(spec.config.document):
            self._root = spec.model_file.parent
            self._folders = [str(self._root)]
        entries = (path for folder in self._folders for path in Path(folder).glob("*"))
        siblings = {path.name.partition(".")[0] for path in entries if _is_module(path)}
        siblings.add(spec.directory.name)
        #: The top-level module names that belong to this model.
        self._names = {name for name in siblings if not _is_library(name)} | {*pb_utils.MODULES}
        #: The model's modules and its entries of `sys.path`, saved while it is not active.
        self._modules: dict[str, ModuleType] = {}
        self._path: list[str] = []
        #: The process's own modules and path, as they were when this turn began.
        self._modules_before: dict[str, ModuleType] = {}
        self._path_before: list[str] = []

    def activate(self) -> None:
        with self._lock:
            if Imports._active is self:
                return
            if Imports._active is not None:
                Imports._active.deactivate()
            Imports._active = self
            self._modules_before, self._path_before = sys.modules.copy(), sys.path.copy()
            for name, module in self._modules_before.items():
                # A module that the test imported from this folder is shared, so it can be patched.
                if self._owns_name(name) and not self._owns_module(module):
                    del sys.modules[name]
            sys.modules.update(self._modules)
            sys.path += self._path
            sys.meta_path.insert(0, self)

    def deactivate(self) -> None:
        with self._lock:
            if Imports._active is not self:
                return
            Imports._active = None
            before = self._modules_before
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)
            self._modules = {
                name: sys.modules.pop(name)
                for name, module in sys.modules.copy().items()
                if module is not before.get(name)
                and (self._owns_name(name) or self._owns_module(module))
            }
            sys.modules.update({name: m for name, m in before.items() if self._owns_name(name)})
            added = [path for path in sys.path if path not in self._path_before]
            self._path = [p for p in added if p == pb_utils.FOLDER or self._owns_path(p)]
            sys.path[:] = [path for path in dict.fromkeys(sys.path) if path not in self._path]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Finds the model's modules ahead of the test's own, which a server would not see."""
        is_ours = path is None and name in self._names
        return PathFinder.find_spec(name, [pb_utils.FOLDER, *self._folders]) if is_ours else None

    def _owns_name(self, name: str) -> bool:
        return name.partition(".")[0] in self._names

    def _owns_module(self, module: object) -> bool:
        # Asking the module for `__file__` would make a lazy module load.
        return self._owns_path(getattr(module, "__dict__", {}).get("__file__"))

    def _owns_path(self, path: object) -> bool:
        """A virtual environment inside the model's folder is no part of the model."""
        if not isinstance(path, str | Path) or str(path).startswith(tuple(_LIBRARIES)):
            return False
        return Path(path).is_relative_to(self._root)


def _is_module(path: Path) -> bool:
    return path.suffix in (".py", ".so") or (path.is_dir() and any(path.glob("*.py")))


def _is_library(name: str) -> bool:
    """Whether a library has this name. It then wins over a model's own file, as in a server."""
    found = PathFinder.find_spec(name, _LIBRARIES)
    return name in sys.stdlib_module_names or bool(found and found.origin)
