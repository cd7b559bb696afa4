"""Which of a model's queues a request belongs in, and which queues a consumer reads."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from ...core import wire
from ...core.config import ModelConfig
from ...core.errors import InvalidRequest, Overloaded
from ...core.messages import Request, Result
from ...core.scheduling import rank
from ...core.stored import has_references
from .. import lua
from ..keys import ModelKeys, sequence_name
from .delivery import QueueKind, RankedQueue

#: What one model may have unfinished before new requests are refused.
MAX_QUEUED_REQUESTS = 1_000_000
MAX_QUEUED_BYTES = 2**30

#: What scripts/admit.lua says of a request:
#:   bytes   it was admitted, and this is the id of its entry
#:   int     it was refused for its size, or because a limit is reached
#:   [word]  for a job: the digest of the job that has its id already, or why it is refused;
#:           for a step that may no longer be its coordinator's: the time to send it again with
Verdict: TypeAlias = bytes | int | list[bytes]
#: The verdict on a request that is over the server's `proto-max-bulk-len`.
OVERSIZED = -2
#: The verdict on a request whose tenant has reached its `max_queue_size`.
_TENANT_IS_FULL = -3


def queues_to_read(
    keys: ModelKeys, config: ModelConfig, consumer: str, version: int | None = None
) -> list[RankedQueue]:
    """What a consumer of this version reads, in order. A coordinator serves every version."""
    is_default = version in (None, config.resolve_version(None))
    # The default version also serves the requests that name no version, here None.
    pins = list(dict.fromkeys([version, None] if is_default else [version]))
    starts = RankedQueue(keys.starts(None if is_default else version), kind=QueueKind.STARTS)
    found = []
    if config.sequencing:
        found += [starts, RankedQueue(keys.own_queue(consumer), kind=QueueKind.OWN)]
    if is_default:
        found.append(RankedQueue(keys.retry, unblocks_order=config.queueing.preserves_order))
    if config.is_ensemble and config.stateful:
        found.append(starts)
    found += [RankedQueue(keys.queue(pin)) for pin in pins]
    queueing = config.queueing
    for level in range(1, queueing.levels + 1) or [0]:  # Level 0 stands for a model with no levels.
        if level:
            found += [RankedQueue(keys.queue(pin, level), rank(level)) for pin in pins]
        if queueing.policy(level).delays:
            late = rank(level, late=True)
            found += [RankedQueue(keys.queue(pin, level, late=True), late) for pin in pins]
    return [each for queue in found for each in _with_twin(keys, queue)]


def successor(keys: ModelKeys, config: ModelConfig, queue: str) -> str | None:
    """Where to move the requests of a shared queue that no consumer reads under this configuration.
    None if the queue is read, or is for a version that is not served.

    A queue goes unread once a reload has dropped its priority level, its delays or its sequences.
    """
    version = None if config.is_ensemble else keys.pinned_version(queue)
    if version not in (None, *config.versions):
        return None
    is_read = any(each.key == queue for each in queues_to_read(keys, config, "", version))
    return None if is_read else keys.queue(version)


def _with_twin(keys: ModelKeys, queue: RankedQueue) -> list[RankedQueue]:
    if queue.kind is not QueueKind.SHARED:  # No request of a sequence refers to a store.
        return [queue]
    return [queue, queue._replace(key=keys.stored(queue.key), is_stored=True)]


def _belongs_in_twin(config: ModelConfig | None, request: Request) -> bool:
    """Whether a job goes to its queue's twin, as it must if an input is in a payload store.

    Order holds only within a queue, so if the model preserves order, small jobs go there too.
    """
    if request.result_store is None or request.sequence_id:
        return False
    return has_references(request.inputs) or bool(config and config.queueing.preserves_order)


def home(keys: ModelKeys, config: ModelConfig, request: Request, *, late: bool = False) -> str:
    """The queue of the request's version and priority level. An ensemble's versions share one."""
    version = None if config.is_ensemble else request.version
    return keys.queue(version, config.queueing.level(request.priority), late=late)


def takes_turns(config: ModelConfig) -> bool:
    """Whether tenants take turns. They do not if requests must keep the order of their arrival."""
    return not (config.stateful or config.queueing.preserves_order)


def lane(config: ModelConfig | None, request: Request) -> str:
    """The tenant in whose turn the request is taken, if any. A model's call needs no turn."""
    is_ordered = request.callers or (config is not None and not takes_turns(config))
    return "" if is_ordered else request.tenant


def sequence_route(
    keys: ModelKeys, config: ModelConfig, request: Request
) -> tuple[str, str] | None:
    """For a request of a sequence: the sequence's name, and the queue of starts if the request is
    its first, or else "". None for any other request.
    """
    if not (config.stateful and request.sequence_id):
        return None
    # Naming the newest version and naming none must come to the same sequence.
    is_default = config.is_ensemble or request.version == config.resolve_version(None)
    version = None if is_default else request.version
    starts = keys.starts(version) if request.sequence_start else ""
    return sequence_name(version, request.sequence_id), starts


class Admission(Struct):
    """A request on its way into a queue. scripts/admit.lua explains `extras`."""

    key: str
    queue: str
    payload: bytes
    extras: dict[str, Any]
    #: How long the request may wait before it is refused.
    queue_timeout_s: float | None = None
    #: The version in whose statistics it counts, if no consumer ever sees it.
    version: int | None = None
    #: Set on admission: the entry, and the number of the call in its sender's `AdmitLog`.
    entry: bytes | None = None
    call: int = 0
    #: How many responses its sender has had.
    responses: int = 0
    #: The request is a part of work that has begun, which a full Redis must let finish.
    is_begun: bool = False
    #: If the entry is shared, the keys of the requests in it.
    members: Sequence[str] = ()
    #: The requests whose callers have left before it was admitted, each with the reason.
    abandoned: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(
        cls, keys: ModelKeys, config: ModelConfig | None, request: Request, rows: int
    ) -> "Admission":
        """Encode a request and choose its queue. With no `config`, that is the intake, and a
        consumer moves the request to where it belongs.
        """
        payload = wire.encode_request(request)
        if len(payload) > wire.MAX_MESSAGE_BYTES:
            largest = max(request.inputs, key=lambda n: len(request.inputs[n].data), default="")
            raise InvalidRequest(
                f"model {keys.model!r}: the request has {len(payload)} bytes but the limit is "
                f"{wire.MAX_MESSAGE_BYTES}; its largest input is {largest!r}"
            )
        self = cls(request.key, keys.intake, payload, {}, is_begun=bool(request.callers))
        if request.sequence_id:
            self.extras["in_sequence"] = True
        if request.members:
            self.members = [member.key for member in request.members]
            self.extras["members"] = len(self.members)
        if request.tenant and lane(config, request):
            self.extras["lane"] = request.tenant
        if config is not None:
            self._route(keys, config, request, rows)
        if _belongs_in_twin(config, request):
            self.queue = keys.stored(self.queue)
        return self

    def _route(self, keys: ModelKeys, config: ModelConfig, request: Request, rows: int) -> None:
        self.version = config.versions[-1] if request.version is None else request.version
        if config.stateful and (route := sequence_route(keys, config, request)):
            self.extras["sequence"], starts = route
            self.extras["starts"] = starts or None
        elif request.callers:  # A model's call is work under way: first, even in a drain.
            self.queue = keys.retry
        elif request.version is not None or config.queueing.levels:
            self.queue = home(keys, config, request)
        limit = 0 if request.callers else config.tenants.share(request.tenant).max_queue_size
        if limit:
            self.extras |= {"limited": request.tenant, "max_queued": limit}
        if limit or config.queueing.has_policies:
            self._apply_policy(config, request, rows)

    def make_job(self, request: Request, digest: str, note: str | None = None) -> None:
        extras = self.extras
        extras |= {"key": request.key, "id": request.id, "reply": request.reply, "digest": digest}
        if self.version is not None:
            extras["version"] = str(self.version)
        if note is not None:
            extras["note"] = note
        if request.timeout:
            extras["timeout_ms"] = math.ceil(request.timeout * 1000)
        if self.queue_timeout_s:
            extras["queue_timeout_ms"] = math.ceil(self.queue_timeout_s * 1000)

    @property
    def is_job(self) -> bool:
        return "digest" in self.extras

    def is_next(self, result: Result) -> bool:
        """Count a response. False at a gap or a repeat, which a Redis that lost data can cause.
        An error is accepted at an earlier index too.
        """
        expected, self.responses = self.responses, self.responses + 1
        return result.index == expected or (result.index < expected and result.error is not None)

    def _apply_policy(self, config: ModelConfig, request: Request, rows: int) -> None:
        queueing = config.queueing
        if 0 < queueing.max_rows < rows:
            raise InvalidRequest(
                f"{config}: the request has {rows} rows but max_enqueued_batches lets only "
                f"{queueing.max_rows} wait"
            )
        level = queueing.level(request.priority)
        policy = queueing.policy(level)
        self.extras |= {
            "key": request.key,
            "level": level,
            "rows": rows,
            "max_size": policy.max_size,
            "max_rows": queueing.max_rows,
        }
        if not policy.delays:
            self.queue_timeout_s = policy.timeout_s(request.queue_timeout)


def admit_arguments(
    admissions: list[Admission], sender: lua.Command = ("", 0, 0, 0, "")
) -> list[lua.Argument]:
    """The arguments of scripts/admit.lua. `sender` has the five that `AdmitLog.begin` makes. By
    default the call has no sender, so Redis cannot tell a repeat of it.
    """
    arguments: list[lua.Argument] = [MAX_QUEUED_REQUESTS, MAX_QUEUED_BYTES, *sender]
    for item in admissions:
        arguments += item.queue, item.payload, wire.pack(item.extras) if item.extras else b""
    return arguments


def refusal(model: str, verdict: int) -> Overloaded:
    """The error for a verdict of scripts/admit.lua."""
    limit = f"{MAX_QUEUED_REQUESTS:,} requests or {MAX_QUEUED_BYTES:,} bytes"
    if verdict == _TENANT_IS_FULL:
        limit = "this tenant's max_queue_size in batchline.tenants"
    elif verdict:
        limit = "max_queue_size or max_enqueued_batches"
    return Overloaded(f"model {model!r}: the queue is full ({limit}); try again later")
