"""Explicit model control: which models the fleet has been told to load or unload."""

import json
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Self

import msgspec

from .. import lua
from ..connection.client import RedisClient, as_dict

_WITHDRAW = lua.Script("withdraw_order")
_UPLOAD = re.compile(r'\{"upgrade_to_load_files": "([0-9a-f]+)"\}')


@dataclass(frozen=True)
class Order:
    """The latest call to load or to unload one model. Redis holds it as JSON.

    Unknown fields in a record are ignored. But do not add a field here: release 0.1.0 fails on any
    that it does not know.
    """

    #: False for an order to unload.
    load: bool
    #: A configuration in Triton's JSON form, to use in place of the model's own.
    config: str | None = None
    #: Nobody asked for the model by name: it came as a step of an ensemble.
    implied: bool = False
    #: New with each order, so that workers can say which one they have carried out.
    revision: str = field(default_factory=lambda: secrets.token_hex(8))
    given_s: float = field(default_factory=time.time)

    @classmethod
    def of_upload(cls, name: str) -> Self:
        """An order to load the upload of this name, which it holds in `config`. A worker that
        knows nothing of uploads refuses that configuration, and so does not load the wrong files.
        """
        return cls(True, json.dumps({"upgrade_to_load_files": name}))

    def says_same_as(self, other: "Order") -> bool:
        return (self.load, self.config) == (other.load, other.config)

    @property
    def upload(self) -> str | None:
        """Names the `Upload` that takes the place of the model's folder and configuration."""
        found = _UPLOAD.fullmatch(self.config or "")
        return found[1] if found else None


def give_orders(
    broker: RedisClient, orders: Mapping[str, Order], *, replace: bool = True
) -> dict[str, Order]:
    """Store these orders, by model, and return those that they have replaced.

    Without `replace`, a model that has an order already keeps it.
    """
    records = [part for name, o in orders.items() for part in (name, json.dumps(asdict(o)))]
    keys = (broker.registry_keys.orders, broker.registry_keys.changes)
    return _decode(broker.run(lua.REGISTER, keys, (int(replace), *records)))


def read_orders(broker: RedisClient) -> dict[str, Order]:
    return _decode(broker.call("HGETALL", broker.registry_keys.orders))


def withdraw_order(broker: RedisClient, name: str, order: Order, before: Order | None) -> bool:
    """Put `before` back in the place of `order`. False if a later one has come."""
    record = json.dumps(asdict(before)) if before else ""
    keys = (broker.registry_keys.orders, broker.registry_keys.changes)
    return bool(broker.run(_WITHDRAW, keys, (name, order.revision, record)))


def _decode(flat: list[bytes]) -> dict[str, Order]:
    records = as_dict(flat)
    return {name.decode(): msgspec.convert(json.loads(r), Order) for name, r in records.items()}
