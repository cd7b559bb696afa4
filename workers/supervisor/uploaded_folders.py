"""The folders of the models whose files came with their orders."""

import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from ...broker.connection.client import RedisClient, RedisError
from ...broker.fleet.uploads import read_upload
from ...core.errors import BatchlineError, ConfigError


class UploadedFolders:
    """Owns a temporary folder for each upload. The repository is never written to."""

    def __init__(self, broker: RedisClient, is_allowed: bool) -> None:
        self._broker = broker
        self._is_allowed = is_allowed
        #: By an upload's name, the model's folder and its configuration.
        self._fetched: dict[str, tuple[Path, str]] = {}

    def fetch(self, model: str, name: str) -> tuple[Path, str]:
        """Copy the upload called `name` from Redis to disk, unless that has been done.

        Returns the model's folder and its configuration. Raises `ConfigError` or `OSError`.
        """
        if not self._is_allowed:
            raise ConfigError(f"model {model!r} came as files, which need --allow-load-files true")
        if name not in self._fetched:
            try:
                upload = read_upload(self._broker, name)
            except (BatchlineError, RedisError) as error:
                raise ConfigError(f"model {model!r}: its files cannot be read: {error}") from None
            if upload is None:
                raise ConfigError(f"model {model!r}: Redis has lost its files; load it again")
            folder = Path(tempfile.mkdtemp(prefix="batchline-"), model)
            try:
                for path, data in upload.files.items():
                    (folder / path).parent.mkdir(parents=True, exist_ok=True)
                    (folder / path).write_bytes(data)
            except OSError:
                shutil.rmtree(folder.parent, ignore_errors=True)
                raise
            self._fetched[name] = folder, upload.config
        return self._fetched[name]

    def remove_all_but(self, names: Collection[str | None], folders: Collection[Path]) -> None:
        """Delete each upload, unless its name is in `names` or its folder is in `folders`."""
        for name, (folder, _) in list(self._fetched.items()):
            if name not in names and folder not in folders:
                shutil.rmtree(folder.parent, ignore_errors=True)
                self._fetched.pop(name, None)
