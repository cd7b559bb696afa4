"""`/v1/files`: the inputs of batches, and their outputs."""

import re
import time

from ...broker.openai.files import FileRecords, OpenUpload, StoredFile
from ...broker.openai.records import MAX_TTL_S
from ...core.errors import NotFound
from ...core.names import brief
from ..callers import Caller
from ..http.exchange import Exchange
from ..http.replies import Reply, header_lines, json_reply
from ..http.routes import Route
from ..statuses import TooLarge
from .errors import BadParameter
from .fields import OBJECT, TEXT, Json, integer, one_of, optional, refuse_rest, required
from .multipart import FormReader, read_text
from .pages import ID, listed_tenant, page_reply, query_of

MAX_FILE_BYTES = 200 * 2**20
_MOST_LISTED = 10_000
_MAX_FIELD_BYTES = 256
#: An upper bound on a form's bytes other than its file's: boundaries, headers and small fields.
_MAX_FORM_OVERHEAD_BYTES = 2**17
_DOWNLOAD_HEADERS = header_lines(
    {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
)


class FileRoutes:
    def __init__(self, files: FileRecords) -> None:
        self._files = files

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/files", self._upload, is_upload=True),
            Route("GET HEAD", "/v1/files", self._list),
            Route("GET HEAD", f"/v1/files/{ID}", self._get),
            Route("DELETE", f"/v1/files/{ID}", self._delete),
            Route("GET", f"/v1/files/{ID}/content", self._download),
        ]

    async def _upload(self, exchange: Exchange) -> Reply:
        """The file goes to Redis as it comes. The fields about it may come before or after it."""
        head = exchange.target.head
        tenant = exchange.target.caller.tenant
        form = FormReader(head.headers.get("content-type", ""), exchange.read_upload)
        if (head.body_size or 0) > MAX_FILE_BYTES + _MAX_FORM_OVERHEAD_BYTES:
            raise _too_large()
        max_bytes = min(head.body_size or MAX_FILE_BYTES, MAX_FILE_BYTES)
        async with self._files.upload(tenant, max_bytes) as upload:
            filename, fields = await _read_form(form, upload)
            purpose = required(fields, "purpose", one_of("batch"))
            ttl_s = take_lifetime(fields, "expires_after")
            refuse_rest(fields, "/v1/files")
        return json_reply(_describe(await self._files.publish(upload, filename, purpose, ttl_s)))

    async def _list(self, exchange: Exchange) -> Reply:
        query = query_of(exchange)
        limit = optional(query, "limit", integer(1, _MOST_LISTED)) or _MOST_LISTED
        purpose = optional(query, "purpose", TEXT)
        files = self._files.scan(
            listed_tenant(exchange.target.caller),
            query.get("after", ""),
            newest_first=optional(query, "order", one_of("asc", "desc")) != "asc",
        )
        shown = (_describe(f) async for f in files if _exists(f) and purpose in (None, f.purpose))
        return await page_reply(shown, limit)

    async def _get(self, exchange: Exchange) -> Reply:
        return json_reply(_describe(await self._named_file(exchange)))

    async def _delete(self, exchange: Exchange) -> Reply:
        file = await self._named_file(exchange)
        await self._files.delete(file.id)
        return json_reply({"id": file.id, "object": "file", "deleted": True})

    async def _download(self, exchange: Exchange) -> None:
        async for chunk in self._files.read(await self._named_file(exchange)):
            exchange.ensure_streaming(_DOWNLOAD_HEADERS)
            await exchange.send_piece(chunk)

    async def _named_file(self, exchange: Exchange) -> StoredFile:
        return await find_file(self._files, exchange.target.caller, exchange.target.name)


async def find_file(files: FileRecords, caller: Caller, file_id: str) -> StoredFile:
    """Raises `NotFound`, in the same words if the file is another tenant's."""
    file = await files.get(file_id) if re.fullmatch(ID, file_id) else None
    if file is None or not (_exists(file) and caller.may_see(file.tenant)):
        raise NotFound(f"there is no file {brief(file_id)}; it may have been deleted, or expired")
    return file


def take_lifetime(body: Json, name: str) -> int:
    """Removes a member such as `expires_after`. Returns how many seconds the file is to last."""
    if (policy := optional(body, name, OBJECT)) is None:
        return MAX_TTL_S
    required(policy, "anchor", one_of("created_at"), f"{name}.")
    seconds: int = required(policy, "seconds", integer(3600, MAX_TTL_S), f"{name}.")
    refuse_rest(policy, "a file's expiry", f"{name}.")
    return seconds


async def _read_form(form: FormReader, upload: OpenUpload) -> tuple[str, Json]:
    """Writes the form's file to the upload. Returns its name, and the other fields."""
    filename, texts = None, {}
    async for part in form.parts():
        if part.name != "file":
            texts[part.name] = await read_text(part.content, _MAX_FIELD_BYTES, brief(part.name))
            continue
        filename = (part.filename or "upload.jsonl").encode(errors="replace").decode()
        async for piece in part.content:
            if upload.size + len(piece) > MAX_FILE_BYTES:
                raise _too_large()
            await upload.write(piece)
    if filename is None:
        raise BadParameter("file", "'file' is required", "missing_required_parameter")
    if not upload.size:
        raise BadParameter("file", "the file is empty")
    return filename, _fields_of(texts)


def _too_large() -> TooLarge:
    return TooLarge(f"the file has more than {MAX_FILE_BYTES:,} bytes; split it")


def _fields_of(texts: dict[str, str]) -> Json:
    """A form's text fields as JSON: digits become numbers, and `expires_after[x]` is nested."""
    fields: Json = {}
    nested: Json = {}
    for name, text in texts.items():
        value = int(text) if text.isdecimal() else text
        if member := re.fullmatch(r"expires_after\[(\w+)\]", name):
            nested[member[1]] = value
        else:
            fields[name] = value
    return fields | {"expires_after": nested} if nested else fields


def _exists(file: StoredFile) -> bool:
    """A file that a batch reads stays in Redis for a while after it is deleted or has expired."""
    return file.expires_at > time.time()


def _describe(file: StoredFile) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }
