"""Reads the location of a store, as the clouds' own tools and Triton spell it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..core.errors import ConfigError

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_BUCKET = r"(?P<bucket>[\w.-]+)"
_PREFIX = r"(?:/(?P<prefix>.*))?"
#: What may follow `<scheme>://`. Triton's spellings are among them: an S3 endpoint's host and port
#: before the bucket, and `as://account/container` for Azure.
_SPELLINGS = {
    "s3": rf"(?:(?P<protocol>https?://)?(?P<host>[\w.-]+:\d+)/)?{_BUCKET}{_PREFIX}",
    "gs": _BUCKET + _PREFIX,
    "az": _BUCKET + _PREFIX,
    "as": rf"(?P<account>\w+)(?:\.blob\.core\.windows\.net)?/{_BUCKET}{_PREFIX}",
}


class BucketPlace(NamedTuple):
    #: As obstore takes it: `s3://name`, `gs://name` or `az://name`.
    bucket: str
    prefix: str
    #: The endpoint or the account that the URL names, as settings for obstore.
    config: dict[str, str]


def is_url(location: str) -> bool:
    return _URL.fullmatch(location) is not None


def absolute(location: str) -> str:
    """The location as a URL that means the same in any working directory."""
    scheme, rest = match.groups() if (match := _URL.fullmatch(location)) else ("file", location)
    if scheme.lower() == "file":
        return f"file://{os.path.normpath(Path(rest).expanduser().absolute())}"
    url = f"{scheme.lower()}://{rest.rstrip('/')}"
    bucket_place(url)  # Raises `ConfigError` if the URL names no store.
    return url


def bucket_place(url: str) -> BucketPlace:
    scheme, _, rest = url.partition("://")
    if scheme not in _SPELLINGS or not (match := re.fullmatch(_SPELLINGS[scheme], rest)):
        raise ConfigError(
            f"{url!r} is not a store: give a folder, or a URL such as s3://bucket/prefix, "
            "gs://bucket/prefix or az://container/prefix"
        )
    parts = match.groupdict()
    config = {}
    if host := parts.get("host"):
        config["endpoint"] = (parts["protocol"] or "http://") + host
    if account := parts.get("account"):
        scheme = "az"
        config["account_name"] = account
    return BucketPlace(f"{scheme}://{parts['bucket']}", parts["prefix"] or "", config)
