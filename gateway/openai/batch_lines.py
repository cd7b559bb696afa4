"""The lines of a batch's input file, what makes that file valid, and the lines of its answers."""

import codecs
import hashlib
import math
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from ...core.errors import InvalidRequest
from ...core.names import brief
from ..http.json_values import dump, load_object
from .errors import BadParameter
from .fields import OBJECT, TEXT, FieldRule, Json, one_of, refuse_rest, required

#: The most lines in a file, and also the most `input` or `prompt` texts in all its lines together.
MAX_REQUESTS = 50_000
_MAX_ERRORS = 100
#: Also takes in the blank lines that follow, so that a run of them is skipped in one match.
_LINE_END = re.compile(rb"\n\s*")
_CUSTOM_ID = FieldRule(
    lambda value: type(value) is str and 0 < len(value) <= 512, "a string of 1 to 512 characters"
)
_NOT_RUN = {
    "cancelled": "the batch was cancelled before this request was answered",
    "expired": "the batch's completion window ended before this request was answered",
}


class InputLine(NamedTuple):
    #: From 1, counting blank lines, as an editor does.
    number: int
    text: bytes


async def split_lines(
    chunks: AsyncIterator[bytes], max_bytes: float = math.inf
) -> AsyncIterator[InputLine]:
    """The lines that are not blank.

    To bound memory, a line of over `max_bytes` may be truncated. What is left is still over
    `max_bytes`, so the caller can tell.
    """
    number = 1
    line = bytearray()
    async for chunk in chunks:
        start = 0
        for end in _LINE_END.finditer(chunk):
            if text := _trimmed(line + chunk[start : end.start()], max_bytes):
                yield InputLine(number, text)
            number += end[0].count(b"\n")
            line = bytearray()
            start = end.end()
        if len(line) <= max_bytes:
            line += chunk[start:]
    if text := _trimmed(line, max_bytes):
        yield InputLine(number, text)


def _trimmed(line: bytearray, max_bytes: float) -> bytes:
    """Any line may start with a byte order mark, since files are often joined with `cat`."""
    text = bytes(line)
    return text if len(text) > max_bytes else text.removeprefix(codecs.BOM_UTF8).strip()


class InputCheck:
    """Finds what fails a batch as a whole. A fault inside a `body` fails only its own line."""

    def __init__(self, endpoint: str, max_line_bytes: int) -> None:
        self._endpoint = endpoint
        self._max_line_bytes = max_line_bytes
        #: The number of the first line with each `custom_id`. Keyed by digest, to bound memory.
        self._line_of_id: dict[bytes, int] = {}
        self._text_count = 0
        #: How many lines have been checked.
        self.total = 0
        #: The batch's model, and the number of the first line that names it (0 until then).
        self.model = ""
        self.model_line = 0
        self.errors: list[Json] = []

    def check(self, line: InputLine) -> bool:
        """Returns whether to read on."""
        self.total += 1
        if line.text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\0")):
            problem = "the file is UTF-16 or binary; save it as UTF-8"
            self.fail(BadParameter(None, problem, "invalid_json_line"), line.number)
            return False
        try:
            self._check_request(self._parse(line.text), line.number)
        except BadParameter as error:
            self.fail(error, line.number)
        if max(self.total, self._text_count) > MAX_REQUESTS:
            problem = f"a batch may have {MAX_REQUESTS:,} requests, and as many texts; split it"
            self.fail(BadParameter(None, problem, "too_many_tasks"), line.number)
            return False
        return len(self.errors) < _MAX_ERRORS

    def finish(self) -> None:
        if not self.total:
            self.fail(BadParameter(None, "the file has no requests", "empty_file"), None)

    def fail(self, error: BadParameter, line: int | None) -> None:
        self.errors.append(batch_error(error, line))

    def _parse(self, text: bytes) -> Json:
        if len(text) > self._max_line_bytes:
            problem = f"the line has over {self._max_line_bytes} bytes, the --max-json-bytes"
            raise BadParameter(None, problem, "invalid_request")
        try:
            return load_object(text)
        except InvalidRequest as error:
            cause = (
                str(error).replace("the body", "this line", 1).replace("line 1 column", "column")
            )
            problem = f"{cause}; a file has one JSON object on each line, in UTF-8"
            raise BadParameter(None, problem, "invalid_json_line") from None

    def _check_request(self, request: Json, number: int) -> None:
        custom_id = required(request, "custom_id", _CUSTOM_ID)
        digest = hashlib.sha256(custom_id.encode(errors="surrogatepass")).digest()[:16]
        if (first := self._line_of_id.setdefault(digest, number)) != number:
            problem = f"line {first} has the same custom_id, {brief(custom_id)}"
            raise BadParameter("custom_id", problem, "duplicate_custom_id")
        required(request, "method", one_of("POST"))
        if (url := required(request, "url", TEXT)) != self._endpoint:
            problem = f"'url' is {brief(url)}, but the batch's endpoint is {self._endpoint!r}"
            raise BadParameter("url", problem, "url_mismatch")
        body = required(request, "body", OBJECT)
        refuse_rest(request, "a line of a batch")

        model = required(body, "model", TEXT, "body.")
        if not self.model_line:
            self.model, self.model_line = model, number
        elif model != self.model:
            problem = (
                f"a batch is for one model, and line {self.model_line} has {brief(self.model)}"
            )
            raise BadParameter("body.model", problem, "model_mismatch")
        texts = body.get("input") or body.get("prompt")
        self._text_count += len(texts) if type(texts) is list else 1


def batch_error(error: BadParameter, line: int | None) -> Json:
    """One of the `errors` of a batch that has failed."""
    return {"code": error.reason, "message": str(error), "param": error.param, "line": line}


class OutputLine(NamedTuple):
    text: bytes
    #: Whether the line goes to the error file, instead of the output file.
    has_failed: bool
    #: The counts of input tokens and output tokens, if the model has reported them.
    tokens: tuple[int, int] | None = None


def answered(line_id: str, custom_id: str, status: int, body: Json) -> OutputLine:
    response = {"status_code": status, "request_id": line_id, "body": body}
    usage = body.get("usage")
    tokens = (usage["prompt_tokens"], usage.get("completion_tokens", 0)) if usage else None
    return OutputLine(_line(line_id, custom_id, response, None), status != 200, tokens)


def unanswered(line_id: str, custom_id: str, stop_reason: str) -> OutputLine:
    """`stop_reason` is `cancelled` or `expired`."""
    error = {"code": f"batch_{stop_reason}", "message": _NOT_RUN[stop_reason]}
    return OutputLine(_line(line_id, custom_id, None, error), True)


def _line(line_id: str, custom_id: str, response: Json | None, error: Json | None) -> bytes:
    fields = {"id": line_id, "custom_id": custom_id, "response": response, "error": error}
    return dump(fields) + b"\n"
