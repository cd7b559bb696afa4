"""Keeps a model from running the cached bytecode of its earlier source.

Python trusts that cache if the source has the same size and was changed in the same second. A
quick edit, or a build that gives all files one date, can leave both as they were.
"""

import sys
import zlib
from importlib import machinery
from importlib.abc import PathEntryFinder
from pathlib import Path

_folders: set[Path] = set()


class _ChecksumLoader(machinery.SourceFileLoader):
    def path_stats(self, path: str) -> dict[str, int]:
        """The source's checksum takes the place of its time."""
        source = self.get_data(path)
        return {"mtime": zlib.crc32(source), "size": len(source)}


_new_finder = machinery.FileFinder.path_hook(
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (_ChecksumLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def check_bytecode_in(folder: Path) -> None:
    """Applies to what is imported from now on, from this folder or any inside it."""
    _folders.add(folder)
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)


def _finder_for(entry: str) -> PathEntryFinder:
    """Installed packages keep Python's own check, or a read-only one would compile each time."""
    path = Path(entry)
    below = (path.relative_to(folder) for folder in _folders if path.is_relative_to(folder))
    if not any("site-packages" not in rest.parts for rest in below):
        raise ImportError("this is no model's own code, so Python's next hook takes it")
    return _new_finder(entry)
