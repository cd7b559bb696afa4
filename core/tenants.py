"""What a model's configuration says of tenants, and the order in which their waiting work runs."""

from dataclasses import dataclass, field
from typing import Any, Self

#: In `batchline.tenants`, this stands for each tenant that is not listed.
ANY_TENANT = "*"
#: A `Turns` starts afresh once it knows this many tenants, so that its memory has a bound.
_MAX_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class TenantShare:
    """One tenant's settings."""

    #: How many of its requests run for each one of a tenant whose weight is 1.
    weight: float = 1
    #: The most of its requests that may wait; 0 for no limit.
    max_queue_size: int = 0


_DEFAULT_SHARE = TenantShare()


@dataclass(frozen=True, slots=True)
class Tenants:
    """The section `batchline.tenants`. What a tenant's entry leaves out comes from `ANY_TENANT`."""

    listed: dict[str, TenantShare] = field(default_factory=dict)

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> Self:
        section = document.get("batchline", {}).get("tenants", {})
        listed = {}
        for name, own in section.items():
            given = section.get(ANY_TENANT, {}) | own
            listed[name] = TenantShare(given.get("weight", 1), given.get("max_queue_size", 0))
        return cls(listed)

    def share(self, tenant: str) -> TenantShare:
        """Requests with no tenant have a weight of 1 and no limit."""
        if not tenant:
            return _DEFAULT_SHARE
        return self.listed.get(tenant) or self.listed.get(ANY_TENANT, _DEFAULT_SHARE)

    def weights(self) -> dict[str, float]:
        """Each listed tenant's weight, or nothing if all of those are 1."""
        weights = {name: share.weight for name, share in self.listed.items()}
        return weights if any(weight != 1 for weight in weights.values()) else {}


class Turns:
    """Numbers waiting work, so that tenants take turns if the lowest number runs first.

    This is start-time fair queueing. A tenant's work is numbered on from its earlier work, or from
    the work that last started if that is further on. So a tenant saves nothing up while it is idle.
    """

    def __init__(self) -> None:
        #: The highest number of any work that has started.
        self._virtual_time = 0.0
        #: For each tenant, the least number that its next work can get.
        self._next_turn: dict[str, float] = {}

    @property
    def is_shared(self) -> bool:
        """Whether more than one tenant has had a turn."""
        return len(self._next_turn) > 1

    def take(self, tenant: str, length: float) -> float:
        """The number of a tenant's next work. `length` is its requests divided by the weight."""
        turn = self._next_turn.get(tenant, 0.0)
        if turn < self._virtual_time:
            turn = self._virtual_time
        if len(self._next_turn) > _MAX_REMEMBERED:
            self._next_turn.clear()
        self._next_turn[tenant] = turn + length
        return turn

    def start(self, turn: float) -> None:
        """The work with this number waits no longer."""
        if turn > self._virtual_time:
            self._virtual_time = turn

    def forget(self, tenant: str) -> None:
        """The tenant's work has been withdrawn, so its next need not wait behind that."""
        self._next_turn.pop(tenant, None)

    def reset(self) -> None:
        """Nothing waits, so nobody is ahead or behind."""
        self._virtual_time = 0.0
        self._next_turn.clear()
