"""REPOSITORY on a command line, which is a folder or a bucket's URL."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ..core.errors import ConfigError
from ..repository.mirror import RepositoryMirror
from ..storage.locations import absolute, is_url


class _FolderOrUrl(click.Path):
    """Gives a `Path` for a folder, and a `str` for a URL."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, str) and is_url(value):
            try:
                if not (value := absolute(value)).startswith("file://"):
                    return value
            except ConfigError as error:
                self.fail(str(error), param, ctx)
            value = value.removeprefix("file://")
        return super().convert(value, param, ctx)


REPOSITORY = _FolderOrUrl(exists=True, file_okay=False, path_type=Path)


def open_mirror(places: Sequence[Path | str], cache: Path | None) -> RepositoryMirror:
    """A mirror of these repositories, which is closed when the command ends."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    places = [place.absolute() if isinstance(place, Path) else place for place in places]
    mirror = RepositoryMirror(places, cache or usual / "batchline" / "repositories")
    click.get_current_context().call_on_close(mirror.close)
    return mirror
