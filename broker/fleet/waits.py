"""For finding deadlocks: which instances wait on a call to another model, and who holds it."""

import msgspec

from .. import lua
from ..connection.client import RedisClient, as_dict
from ..keys import GROUP, entry_time_s

#: An instance renews its record several times a second, so an older one is a dead instance's.
_RECORD_TTL_S = 5
_EXCHANGE = lua.Script("exchange_waits")


class CallWait(msgspec.Struct, frozen=True):
    """An instance's oldest open call. The instance starts no other work until it is answered."""

    #: When the call was made, and when it was last seen to be open, on Redis's clock.
    since_s: float
    seen_s: float
    #: Sets of instances. The call cannot be answered while all of any one set are held up.
    blockers: list[frozenset[str]]


def exchange_waits(broker: RedisClient, instance: str, wait: CallWait) -> dict[str, CallWait]:
    """Publish one instance's wait, and return those of all instances."""
    arguments = instance, msgspec.json.encode(wait), _RECORD_TTL_S
    records = as_dict(broker.run(_EXCHANGE, (broker.registry_keys.waits,), arguments)).items()
    waits = {name.decode(): msgspec.json.decode(text, type=CallWait) for name, text in records}
    dead = [name for name, other in waits.items() if other.seen_s < wait.seen_s - _RECORD_TTL_S]
    for name in dead:
        end_wait(broker, name)
        del waits[name]
    return waits


def end_wait(broker: RedisClient, instance: str) -> None:
    broker.call("HDEL", broker.registry_keys.waits, instance)


def call_holders(broker: RedisClient, model: str, before_s: float) -> set[str]:
    """The instances that have read the calls made to a model before this time, and have not
    answered them. Empty if one of those calls may be unread, and so open to any instance.
    """
    queue = broker.model_keys(model).retry  # Calls between models go by this queue.
    if not (length := broker.call("XLEN", queue)):
        return set()
    for group in map(as_dict, broker.call("XINFO", "GROUPS", queue)):
        all_read = group[b"pending"] >= length
        if group[b"name"] == GROUP.encode() and (
            all_read or entry_time_s(group[b"last-delivered-id"]) > before_s
        ):
            pending = broker.call("XPENDING", queue, GROUP, "-", round(before_s * 1000), length)
            return {consumer.decode() for _, consumer, *_ in pending}
    return set()
