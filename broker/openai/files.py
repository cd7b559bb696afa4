"""The files of the OpenAI API, kept in chunks so that no command or reader handles a whole one."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from msgspec import Struct

from ...core.errors import BatchlineError, InvalidRequest, NotFound, Unavailable
from .. import lua
from ..connection.async_client import AsyncRedisClient
from .records import MAX_STORED, MAX_STORED_BYTES, IndexedRecords, new_id

CHUNK_BYTES = 2**18
_CHUNKS_PER_READ = 4
#: An unfinished upload expires this long after its last write, in case its gateway has died.
_UPLOAD_TTL_S = 300

_OPEN = lua.Script("open_file")
_WRITE = lua.Script("write_file")
_PUBLISH = lua.Script("publish_file")
_DELETE = lua.Script("delete_file")
_LOST = "Redis has lost a part of the file; upload it again"


class StoredFile(Struct, frozen=True):
    id: str
    tenant: str
    #: The file's size. During an upload, how much of the tenant's quota is reserved for it.
    bytes: int
    chunks: int = 0
    filename: str = ""
    purpose: str = ""
    created_at: int = 0
    #: 0 while the file is being written, and once it is deleted but a batch still reads it.
    expires_at: int = 0


def storage_is_full() -> InvalidRequest:
    return InvalidRequest(
        f"a tenant may keep {MAX_STORED:,} files, with {MAX_STORED_BYTES:,} bytes in all; "
        "delete some"
    )


class OpenUpload:
    """A file that is being written. It holds less than a chunk between calls."""

    def __init__(self, file_id: str, store: Callable[[int, bytes], Awaitable[None]]) -> None:
        self.id = file_id
        self._store = store
        self._buffer = bytearray()
        self.size = self.chunks = 0

    async def write(self, piece: bytes) -> None:
        self._buffer += piece
        self.size += len(piece)
        while len(self._buffer) >= CHUNK_BYTES:
            await self.flush()

    async def flush(self) -> None:
        if chunk := bytes(self._buffer[:CHUNK_BYTES]):
            del self._buffer[:CHUNK_BYTES]
            await self._store(self.chunks, chunk)
            self.chunks += 1


class FileRecords(IndexedRecords[StoredFile]):
    def __init__(self, broker: AsyncRedisClient) -> None:
        super().__init__(broker, "file", StoredFile)

    @contextlib.asynccontextmanager
    async def upload(self, tenant: str, max_bytes: int) -> AsyncIterator[OpenUpload]:
        """Nobody sees the file until `publish`, and an error in the block deletes it.

        Raises `InvalidRequest` if the tenant has no room for `max_bytes`.
        """
        file_id = new_id("file-")
        limits = (MAX_STORED, MAX_STORED_BYTES, _UPLOAD_TTL_S)
        try:
            if not await self._run(_OPEN, file_id, tenant, max_bytes, *limits):
                raise storage_is_full()
            upload = OpenUpload(file_id, partial(self._store_chunk, file_id))
            yield upload
            await upload.flush()
        except BaseException:
            with contextlib.suppress(BatchlineError):
                await self.delete(file_id)
            raise

    async def publish(
        self, upload: OpenUpload, filename: str, purpose: str, ttl_s: int
    ) -> StoredFile:
        about = (upload.size, upload.chunks, filename, purpose, ttl_s)
        if not (fields := await self._run_durably(_PUBLISH, upload.id, *about)):
            raise Unavailable(_LOST)
        return self._decode(fields)

    async def read(self, file: StoredFile) -> AsyncIterator[bytes]:
        """The file's chunks. Raises `NotFound` if it is deleted or expires while it is read."""
        key = f"{self._key(file.id)}:data"
        for start in range(0, file.chunks, _CHUNKS_PER_READ):
            wanted = range(start, min(start + _CHUNKS_PER_READ, file.chunks))
            [chunks] = await self._broker.call(("HMGET", key, *wanted), retry_key=key)
            for chunk in chunks:
                if chunk is None:
                    raise NotFound(f"the file {file.id!r} is gone")
                yield chunk

    async def delete(self, file_id: str) -> None:
        await self._run(_DELETE, file_id)

    async def _store_chunk(self, file_id: str, index: int, chunk: bytes) -> None:
        if not await self._run(_WRITE, file_id, index, chunk, _UPLOAD_TTL_S):
            raise Unavailable(_LOST)
