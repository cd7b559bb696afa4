"""Who is alive. Each worker and coordinator holds a lease, renewed by a thread of its own."""

import contextlib
import dataclasses
import json
import logging
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import msgspec
import redis

from ...core.config import ModelConfig
from ...core.stored import PayloadStore
from .. import lua
from ..connection.client import RETRY_PAUSE_S, RedisClient, as_dict
from .registry import await_change

log = logging.getLogger(__name__)

#: A lease is renewed four times in its duration, and at least this often.
_MAX_RENEWAL_INTERVAL_S = 2.0
STARTING, SERVING, DRAINING = "starting", "serving", "draining"


class OrderOutcome(NamedTuple):
    """The last order for a model that a worker has carried out, and the error if that failed."""

    revision: str = ""
    error: str | None = None


class InstanceRecord(TypedDict):
    """What a worker says about one of its instances."""

    model: str
    version: int
    ready: bool


@dataclass(frozen=True)
class Member:
    """What a worker or a coordinator says about itself. Redis holds it as JSON.

    A record from another release may have more fields, which are ignored.
    """

    id: str
    #: A worker's instances by id.
    instances: dict[str, InstanceRecord] = field(default_factory=dict)
    #: Where workers reach a coordinator.
    endpoint: dict[str, str] | None = None
    #: `starting`, `serving` or `draining`.
    state: str = SERVING
    #: The models in a worker's repository, with their version folders.
    index: dict[str, list[int]] = field(default_factory=dict)
    #: How each model's last order went. None unless the worker is under explicit model control.
    outcomes: dict[str, OrderOutcome] | None = None
    #: The models that have ready instances, of which none has reached this coordinator.
    out_of_reach: list[str] = field(default_factory=list)
    #: The ensembles whose queued requests this coordinator still runs, although the ensemble or a
    #: step has been unloaded. A coordinator that cannot run them leaves them to it.
    finishing: list[str] = field(default_factory=list)
    #: Names the shared memory that the member can open; empty for none. A caller whose
    #: `memory_domain` is the same may queue references to its own memory.
    memory: str = ""
    #: Callers may queue entries that several requests share.
    reads_cohorts: bool = False
    #: Why a worker has not loaded these models as their files now are.
    faults: dict[str, str] = field(default_factory=dict)
    #: The worker carries out loads that come with files.
    takes_uploads: bool = False
    #: A worker's `--payload-store`.
    payload_store: PayloadStore | None = None
    #: The member takes references to a payload store, and can write results to one.
    reads_stored: bool = False

    @property
    def takes_orders(self) -> bool:
        """Whether it is a worker under explicit model control."""
        return self.outcomes is not None


@dataclass(frozen=True)
class Fleet:
    """The members that Redis listed at one moment."""

    members: tuple[Member, ...] = ()

    def only(self, ids: Container[str]) -> "Fleet":
        return Fleet(tuple(member for member in self.members if member.id in ids))

    def consumers(self) -> set[str]:
        """The names that may hold work: a coordinator's is its id, and so is an instance's."""
        return {member.id for member in self.members} | self.instances()

    def instances(self) -> set[str]:
        return {name for member in self.members for name in member.instances}

    def ready_models(self) -> set[str]:
        serving = (member for member in self.members if member.state == SERVING)
        return {i["model"] for member in serving for i in member.instances.values() if i["ready"]}

    def readers_of(self, config: ModelConfig) -> list[Member]:
        """The members that read this model's queues, those that start or drain included."""
        if config.is_ensemble:
            return [member for member in self.members if member.endpoint]
        return [
            member
            for member in self.members
            if any(about["model"] == config.name for about in member.instances.values())
        ]

    def endpoints(self) -> dict[str, dict[str, str]]:
        return {member.id: member.endpoint for member in self.members if member.endpoint}

    def instance_counts(self) -> Counter[tuple[str, int]]:
        """By model and version, with those that start or drain."""
        records = (about for member in self.members for about in member.instances.values())
        return Counter((about["model"], about["version"]) for about in records)

    def instances_of(self, model: str) -> dict[str, InstanceRecord]:
        """The entries of `Member.instances` that run this model."""
        everyone = (entry for member in self.members for entry in member.instances.items())
        return {name: about for name, about in everyone if about["model"] == model}


def new_id(role: str) -> str:
    """Never reused, so nothing that a dead process left behind is taken for a new one's."""
    return f"{role}-{secrets.token_hex(6)}"


def read_fleet(broker: RedisClient) -> Fleet:
    """Every listed member. One that has died stays listed until a live one has noticed."""
    records = map(json.loads, broker.call("HVALS", broker.registry_keys.members))
    return Fleet(msgspec.convert(list(records), tuple[Member, ...]))


def read_live_fleet(broker: RedisClient) -> Fleet:
    """Only the members whose leases hold, even if nobody is left to remove the others."""
    broker.refresh_clock()
    fleet = read_fleet(broker)
    leases = broker.call("ZRANGE", broker.registry_keys.leases, 0, -1, "WITHSCORES")
    return fleet.only(live_ids(leases, broker.now()))


def live_ids(leases: list[bytes], now_s: float) -> frozenset[str]:
    """The members whose leases hold. `leases` is a ZRANGE WITHSCORES of ids and expiry times."""
    due_ms = as_dict(leases)
    return frozenset(name.decode() for name in due_ms if float(due_ms[name]) >= now_s * 1000)


def end_all_leases(broker: RedisClient) -> None:
    """For a Redis that has just been started, and whose members cannot have outlived it."""
    broker.call("DEL", broker.registry_keys.members, broker.registry_keys.leases)


class Lease:
    """Keeps a member registered, from a thread that does nothing else.

    `on_change` is called after the registry has changed, and `on_renewal` after a renewal or a
    change. Each runs on a thread of its own, may use Redis, and may take as long as it needs.
    """

    def __init__(
        self,
        broker: RedisClient,
        member: Member,
        duration_s: float,
        on_change: Callable[[Fleet], None],
        on_renewal: Callable[[], None],
    ) -> None:
        self._broker = broker
        self._member = member
        self._duration_s = duration_s
        self._on_change = on_change
        self._on_renewal = on_renewal
        self._lock = threading.Lock()
        self._ended = threading.Event()
        #: These two wake the threads that call `on_change` and `on_renewal`.
        self._changed = threading.Event()
        self._renewed = threading.Event()
        #: The registry's revision at the last renewal.
        self._revision = b""

    def start(self) -> None:
        self.update(self._member)
        for purpose, action, cue in (
            ("renew the lease", self._renew_and_wait, None),
            ("read the registry", self._report_change, self._changed),
            ("recover and expire requests", self._on_renewal, self._renewed),
        ):
            threading.Thread(
                target=self._repeat, args=(purpose, action, cue), name=purpose, daemon=True
            ).start()

    def update(self, member: Member) -> None:
        """Publish a new description now, or else with the next renewal that Redis takes."""
        self._member = member
        with contextlib.suppress(redis.RedisError):
            self._renew()

    def end(self) -> None:
        """Stop the threads, and leave the fleet at once if Redis can be reached."""
        for event in (self._ended, self._changed, self._renewed):
            event.set()
        self.update(self._member)

    def _renew(self) -> bytes:
        """Renew the lease, or give it up if it has ended. Returns the registry's revision."""
        keys = self._broker.registry_keys
        with self._lock:  # Or an older description could overtake a newer one.
            record = json.dumps(dataclasses.asdict(self._member))
            duration_ms = 0 if self._ended.is_set() else round(self._duration_s * 1000)
            revision: bytes = self._broker.run(
                lua.RENEW,
                (keys.members, keys.leases, keys.changes),
                (self._member.id, record, duration_ms),
            )
        return revision

    def _renew_and_wait(self) -> None:
        """Renew, and wait until the registry changes or the next renewal is due."""
        before, self._revision = self._revision, self._renew()
        if self._revision == before:
            self._renewed.set()
        else:
            self._changed.set()  # `_report_change` sets `_renewed` once it is done.
        interval_s = min(self._duration_s / 4, _MAX_RENEWAL_INTERVAL_S)
        await_change(self._broker, self._revision, interval_s)

    def _report_change(self) -> None:
        try:
            self._on_change(read_fleet(self._broker))
        except Exception:
            self._changed.set()  # Try again, since no later renewal would see this change as new.
            raise
        self._renewed.set()

    def _repeat(
        self, purpose: str, action: Callable[[], None], cue: threading.Event | None
    ) -> None:
        """Run `action` over and over until the lease ends. With a `cue`, each run waits for it."""
        failing = False
        while True:
            if cue is not None:
                cue.wait()
                cue.clear()
            if self._ended.is_set():
                return
            try:
                action()
                failing = False
            except Exception as error:  # Whatever went wrong, this thread must not end.
                if not failing and not self._ended.is_set():
                    unexpected = not isinstance(error, redis.RedisError)
                    log.warning("cannot %s: %s", purpose, error, exc_info=unexpected)
                failing = True
                self._ended.wait(RETRY_PAUSE_S)
