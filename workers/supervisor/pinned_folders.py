"""Holds a loaded model's files in place while the links in its repository are repointed."""

import os
import tempfile
from collections.abc import Container
from pathlib import Path

from ...core.config import ModelConfig


class PinnedFolders:
    """Owns the temporary folders that show linked models as they were when they were loaded."""

    def __init__(self) -> None:
        #: By pinned folder, the temporary directory that it lies in.
        self._parents: dict[Path, tempfile.TemporaryDirectory[str]] = {}

    def pin(self, folder: Path, config: ModelConfig) -> Path:
        """A folder for the model's instances, whose files stay put if a link is repointed.

        Links cannot just be resolved, since a model may rely on the names in NAME/VERSION, and on
        the folders beside its own.
        """
        has_linked_version = any((folder / str(v)).is_symlink() for v in config.versions)
        if not (has_linked_version or folder.is_symlink()):
            return folder
        parent = tempfile.TemporaryDirectory(prefix="batchline-")
        pinned = Path(parent.name, config.name)
        self._parents[pinned] = parent
        for neighbour in folder.parent.iterdir():
            if neighbour != folder:
                Path(parent.name, neighbour.name).symlink_to(neighbour)
        if has_linked_version:
            pinned.mkdir()
            for entry in folder.iterdir():
                (pinned / entry.name).symlink_to(os.path.realpath(entry))
        else:
            pinned.symlink_to(folder.resolve())
        return pinned

    def remove_all_but(self, in_use: Container[Path]) -> None:
        for pinned in [pinned for pinned in self._parents if pinned not in in_use]:
            self._parents.pop(pinned).cleanup()
