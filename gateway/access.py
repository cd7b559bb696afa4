"""Who may call a gateway, and how they know that it is the right one: a bearer token, and TLS."""

import hmac
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from ..core.errors import ConfigError

REFUSAL = "this gateway needs the header 'Authorization: Bearer <token>', with its token"


@dataclass(frozen=True)
class Access:
    """The token that callers must send, and the files for TLS. Each is optional."""

    token: str | None = field(default=None, repr=False)
    certificate: Path | None = None
    key: Path | None = None

    def admits(self, authorization: str | None) -> bool:
        if self.token is None:
            return True
        scheme, _, given = (authorization or "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), self.token.encode())
        return matches and scheme.lower() == "bearer"

    def tls_context(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise ConfigError(
                f"cannot use the certificate {self.certificate} with the key {self.key}; "
                f"both must be PEM files, and the key not encrypted: {error}"
            ) from None
        return context
