"""Signs callbacks as the Standard Webhooks specification says, with the secrets in a file."""

import base64
import hmac
import logging
from pathlib import Path

from ...core.errors import ConfigError

log = logging.getLogger(__name__)

_SHORTEST_SECRET_BYTES = 24
_LARGEST_FILE_BYTES = 4096
_HOW_TO_MAKE_ONE = "make one with: echo whsec_$(openssl rand -base64 32)"


class Signer:
    """Signs with every secret in the file, so that receivers can change theirs one by one."""

    def __init__(self, path: Path) -> None:
        """Raises `ConfigError`."""
        self._path = path
        self._secrets = _read_secrets(path)
        #: Why the latest reload failed, so that the same fault is not logged again and again.
        self._fault = ""

    def reload(self) -> None:
        """A file that has gone, or has no valid secrets, leaves the secrets as they were."""
        try:
            self._secrets = _read_secrets(self._path)
            self._fault = ""
        except ConfigError as error:
            if str(error) != self._fault:
                log.warning("%s. Callbacks are still signed with the former secrets", error)
            self._fault = str(error)

    def headers(self, callback_id: str, time_s: int, body: bytes) -> dict[str, str]:
        content = f"{callback_id}.{time_s}.".encode() + body
        digests = (hmac.digest(secret, content, "sha256") for secret in self._secrets)
        return {
            "webhook-id": callback_id,
            "webhook-timestamp": str(time_s),
            "webhook-signature": " ".join(f"v1,{base64.b64encode(d).decode()}" for d in digests),
        }


def _read_secrets(path: Path) -> list[bytes]:
    """Raises `ConfigError`, which never quotes the file's content, lest a secret reach a log."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the callback secrets in {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE_BYTES:
        raise ConfigError(f"{path} has over {_LARGEST_FILE_BYTES} bytes, too many for secrets")
    is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell's `>` writes.
    lines = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").splitlines()
    secrets = [
        _decode_secret(text, f"line {number} of {path}")
        for number, line in enumerate(lines, 1)
        if (text := line.strip()) and not text.startswith("#")
    ]
    if not secrets:
        raise ConfigError(f"{path} holds no callback secret; {_HOW_TO_MAKE_ONE}")
    return secrets


def _decode_secret(text: str, place: str) -> bytes:
    encoded = text.removeprefix("whsec_")
    try:
        secret = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except ValueError:
        raise ConfigError(
            f"the callback secret on {place} is not base64; {_HOW_TO_MAKE_ONE}"
        ) from None
    if len(secret) < _SHORTEST_SECRET_BYTES:
        raise ConfigError(
            f"the callback secret on {place} has {len(secret)} bytes, "
            f"and needs {_SHORTEST_SECRET_BYTES}; {_HOW_TO_MAKE_ONE}"
        )
    return secret
