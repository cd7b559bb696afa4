"""Who sent a request, and what a caller with a tenant's token is not allowed to do."""

import hashlib

from msgspec import Struct

from ..core.errors import InvalidRequest
from ..core.names import NAME_RULE, brief, is_safe_name
from .statuses import Forbidden


class Caller(Struct, frozen=True, gc=False):
    #: The tenant that this caller's requests are marked with. Empty for none.
    tenant: str = ""
    #: The caller used a tenant's token, and so is limited to that tenant. Any other caller is
    #: trusted, and may act for whichever tenant it names.
    is_confined: bool = False

    def may_see(self, tenant: str) -> bool:
        """Whether the caller may see what belongs to `tenant`, which is "" for no tenant."""
        return not self.is_confined or tenant == self.tenant

    def naming(self, tenant: str) -> "Caller":
        """The caller, once it has said for which tenant it acts. Raises `InvalidRequest`."""
        if not is_safe_name(tenant):
            raise InvalidRequest(f"{brief(tenant)} cannot name a tenant; {NAME_RULE}")
        if not self.may_see(tenant):
            raise Forbidden(f"this token is for the tenant {self.tenant!r}, not {brief(tenant)}")
        return Caller(tenant, self.is_confined)

    def require_operator(self) -> None:
        if self.is_confined:
            raise self.refusal("make this call, which concerns every tenant")

    def check_stream(self, name: str) -> None:
        """Refuse a confined caller any `reply_to` stream that is not named `<tenant>.<name>`.

        The name is split at its last dot, because a tenant's name may have dots too.
        """
        if self.is_confined and name.rpartition(".")[0] != self.tenant:
            raise self.refusal(
                f"reply to {brief(name)}; its streams are named like '{self.tenant}.results'"
            )

    def own_sequence(self, sequence_id: int | str) -> int | str:
        """The id that the model sees for this tenant's `sequence_id`, of the same type.

        Models keep state by sequence id, so two tenants that pick the same id must not share it.
        """
        scoped = f"{self.tenant}/{sequence_id}"
        if isinstance(sequence_id, str):
            return scoped
        # 63 bits fit an INT64 as well as a UINT64. An id of 0 would mean "no sequence".
        return int.from_bytes(hashlib.sha256(scoped.encode()).digest()[:8]) >> 1 or 1

    def refusal(self, action: str) -> Forbidden:
        return Forbidden(f"the token of the tenant {self.tenant!r} cannot {action}")


#: Has the operator's token, or calls a gateway that needs none, and names no tenant.
OPERATOR = Caller()
