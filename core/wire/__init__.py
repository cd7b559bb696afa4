"""The versioned MessagePack codec. docs/wire-format.md is its specification."""

from .packing import (
    FORMAT_VERSION,
    LENT_BYTES,
    MAX_MESSAGE_BYTES,
    NEEDS_BYTES,
    REFERENCE,
    STORED,
    Lent,
    decode_stored,
    pack,
    plain,
    unpack,
)
from .requests import MalformedRequest, Resolver, decode_request, encode_request, may_refer
from .responses import (
    decode_response,
    decode_responses,
    encode_response,
    encode_responses,
    error_fields,
    may_have_stored_outputs,
    stored_outputs,
    with_outputs,
)

__all__ = [
    "FORMAT_VERSION",
    "LENT_BYTES",
    "MAX_MESSAGE_BYTES",
    "NEEDS_BYTES",
    "REFERENCE",
    "STORED",
    "Lent",
    "MalformedRequest",
    "Resolver",
    "decode_request",
    "decode_response",
    "decode_responses",
    "decode_stored",
    "encode_request",
    "encode_response",
    "encode_responses",
    "error_fields",
    "may_have_stored_outputs",
    "may_refer",
    "pack",
    "plain",
    "stored_outputs",
    "unpack",
    "with_outputs",
]
