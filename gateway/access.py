"""Authentication: callers prove who they are with bearer tokens, and the gateway with TLS."""

import hashlib
import secrets
import ssl
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import ConfigError
from .callers import OPERATOR, Caller
from .statuses import Unauthenticated

#: Names a request's tenant, over HTTP and as gRPC metadata.
TENANT_HEADER = "batchline-tenant"


class Access:
    """The tokens that callers must send, and the files for TLS. Each is optional."""

    def __init__(
        self,
        tokens: Mapping[str, str] | None = None,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        """`tokens` maps each token to its tenant's name, or to "" for an operator's token."""
        self.certificate, self.key = certificate, key
        self.needs_token = tokens is not None
        self._secret = secrets.token_bytes(32)
        self._callers = {
            self._digest(token): Caller(tenant, is_confined=bool(tenant))
            for token, tenant in (tokens or {}).items()
        }

    def caller(self, authorization: str | None, tenant: str | None) -> Caller:
        """Identify a caller by its `Authorization` and tenant headers. Raises `InvalidRequest`."""
        caller = OPERATOR
        if self.needs_token:
            scheme, _, given = (authorization or "").partition(" ")
            if scheme.lower() != "bearer" or not given:
                raise Unauthenticated(
                    "this gateway needs the header 'Authorization: Bearer <token>', with its token"
                )
            if (holder := self._callers.get(self._digest(given.strip()))) is None:
                raise Unauthenticated(
                    "this gateway does not know the token in 'Authorization'; "
                    "it has only those that it was given when it started"
                )
            caller = holder
        return caller.naming(tenant) if tenant else caller

    def _digest(self, token: str) -> bytes:
        """Tokens are looked up by keyed digest, so that a look-up's timing reveals no token."""
        return hashlib.blake2s(token.encode(errors="backslashreplace"), key=self._secret).digest()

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
