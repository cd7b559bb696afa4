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
        """Report the source's checksum as its modification time, which the cache is checked by."""
        source = self.get_data(path)
        return {"mtime": zlib.crc32(source), "size": len(source)}


_new_finder = machinery.FileFinder.path_hook(
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (_ChecksumLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def check_bytecode_in(folder: Path) -> None:
    """Check cached bytecode by checksum in all later imports from this folder or below."""
    _folders.add(folder)
    if _finder_for not in sys.path_hooks:
        sys.path_hooks.insert(0, _finder_for)


def _finder_for(entry: str) -> PathEntryFinder:
    """The `sys.path_hooks` entry: it takes the model's folders, apart from any `site-packages`.

    Installed packages keep Python's own check. Their caches would fail ours, and a read-only
    package would then be compiled at every import.
    """
    path = Path(entry)
    below = (path.relative_to(folder) for folder in _folders if path.is_relative_to(folder))
    if not any("site-packages" not in rest.parts for rest in below):
        raise ImportError("this is no model's own code, so Python's next hook takes it")
    return _new_finder(entry)
