"""One POST on a connection of its own, which goes to the URL's host and nowhere else."""

import asyncio
import os
import re
import ssl
from collections.abc import Mapping

import httptools

from ...core.callback_urls import CallbackUrl
from .retries import ReceiverAnswer

#: From looking up the host to the end of the answer's headers. Its body is never read.
ATTEMPT_TIMEOUT_S = 10.0
_MAX_HEAD_BYTES = 16 * 1024


async def post(
    url: CallbackUrl, headers: Mapping[str, str], body: bytes, tls: ssl.SSLContext
) -> ReceiverAnswer | str:
    """The answer, or why there was none."""
    fields = {
        "Host": url.authority,
        "User-Agent": "batchline",
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
        "Connection": "close",
        **headers,
    }
    head = [f"POST {url.target} HTTP/1.1", *map(": ".join, fields.items()), "", ""]
    try:
        async with asyncio.timeout(ATTEMPT_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(
                url.host, url.port, ssl=tls if url.is_tls else None, happy_eyeballs_delay=0.25
            )
            try:
                writer.write("\r\n".join(head).encode() + body)
                return await _read_answer(reader)
            finally:
                writer.transport.abort()  # A polite close would wait for the receiver.
    except TimeoutError:
        return f"no answer within {ATTEMPT_TIMEOUT_S:g} s"
    except ssl.SSLError as error:
        return f"TLS failed: {getattr(error, 'verify_message', error.reason)}"
    except OSError as error:
        # A failed name lookup has a negative code, which `strerror` does not know.
        errno = error.errno or 0
        return f"the connection failed: {os.strerror(errno) if errno > 0 else error}"


async def _read_answer(reader: asyncio.StreamReader) -> ReceiverAnswer | str:
    head = _AnswerHead()
    received = b""
    while head.answer is None:
        if not (room := _MAX_HEAD_BYTES - len(received)):
            return f"the answer's headers are over {_MAX_HEAD_BYTES} bytes"
        if not (chunk := await reader.read(room)):
            return "the receiver hung up without an answer"
        received += chunk
        try:
            head.parser.feed_data(chunk)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            # A valid status line counts even if a header after it is malformed. The parser's code
            # is checked against the raw bytes, since it also reports 200 for a status of "2000".
            if re.search(rb"HTTP/\d\.\d +%d\s" % head.parser.get_status_code(), received):
                head.on_headers_complete()
            return head.answer or "the answer is not HTTP"
    return head.answer


class _AnswerHead:
    """Takes the parser's calls, and passes over interim answers such as `100 Continue`."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.answer: ReceiverAnswer | None = None
        self._retry_after_s = 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"retry-after" and value.strip().isdigit():
            self._retry_after_s = int(value.strip()[:9])

    def on_headers_complete(self) -> None:
        if self.answer is None and (status := self.parser.get_status_code()) >= 200:
            self.answer = ReceiverAnswer(status, self._retry_after_s)
