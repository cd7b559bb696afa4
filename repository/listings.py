"""What a bucket's objects mean as model folders."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

from ..core.errors import ConfigError
from ..core.names import brief
from ..storage.store import ObjectInfo
from .files import PBTXT, YAML
from .versions import is_version

#: An outline has the small files from which a configuration is read, and no weights.
_OUTLINE_ENDINGS = (".py", ".txt", ".jinja", "/tokenizer_config.json")
_OUTLINE_DEPTH = 3
_OUTLINE_FILE_BYTES = 8 * 2**20


@dataclass(frozen=True, slots=True)
class ModelListing:
    """The objects below one model's folder, in order, each named from that folder."""

    objects: tuple[ObjectInfo, ...]

    @property
    def digest(self) -> str:
        """Changes if any object does."""
        return digest_of([tuple(found) for found in self.objects])

    @property
    def folders(self) -> set[str]:
        """Its folders at every depth. An empty object named like a version counts as one."""
        paths = [found.name.split("/") for found in self.objects]
        marked = {found.name for found in self.objects if not found.size and is_version(found.name)}
        return marked | {"/".join(path[:end]) for path in paths for end in range(1, len(path))}

    @property
    def versions(self) -> list[int]:
        return sorted(map(int, filter(is_version, self.folders)))

    def files(self, *, whole: bool) -> list[ObjectInfo]:
        """The objects to download as files: all of them if `whole`, or else the outline's.

        Raises `ValueError` if any object's name cannot be a file's inside the model's folder. An
        empty object in the result may yet stand for an empty folder, which only its store can tell.
        """
        folders = self.folders
        for name, size, _ in self.objects:
            if not all(map(_is_file_name, name.split("/"))):
                raise ValueError(f"the object {brief(name)} has a name that no file can have")
            if size and name in folders:
                raise ValueError(f"{brief(name)} is both an object and a folder")
        files = [found for found in self.objects if found.name not in folders]
        return files if whole else list(filter(_is_in_outline, files))


def model_listings(url: str, objects: Iterable[ObjectInfo]) -> dict[str, ModelListing]:
    """Group a bucket's objects by the model folder that each lies in. Raises `ConfigError`."""
    below: dict[str, list[ObjectInfo]] = {}
    at_top = set()
    for found in objects:
        folder, _, name = found.name.partition("/")
        if not name:
            at_top.add(folder)
        elif _is_file_name(folder) and not folder.startswith((".", "__")):
            below.setdefault(folder, []).append(found._replace(name=name))
    if at_top & {PBTXT, YAML} and (not below or any(map(is_version, below))):
        raise ConfigError(f"{url} is one model; give the folder that contains it")
    return {name: ModelListing(tuple(sorted(found))) for name, found in below.items()}


def digest_of(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _is_file_name(part: str) -> bool:
    return part not in ("", ".", "..") and "\0" not in part and len(part.encode()) <= 255


def _is_in_outline(found: ObjectInfo) -> bool:
    depth = found.name.count("/") + 1
    is_read = depth == 1 or (depth <= _OUTLINE_DEPTH and found.name.endswith(_OUTLINE_ENDINGS))
    return is_read and found.size <= _OUTLINE_FILE_BYTES
