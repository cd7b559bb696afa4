"""A request as a consumer holds it, and the queues that it comes from. Nothing here does IO."""

import enum
from typing import NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ...core import cohorts
from ...core.errors import Cancelled, DeadlineExceeded, Unavailable
from ...core.messages import Request, Result

#: Ends the keys of the streams from which scripts/turns.lua delivers what it takes out of order.
TAKEN = ":taken"


class QueueKind(enum.Enum):
    SHARED = "any consumer of the model may take its requests"
    STARTS = "the first requests of sequences, each of which needs a free slot"
    OWN = "the requests of the sequences that one instance holds"


class RankedQueue(NamedTuple):
    key: str
    #: Lower ranks are served first.
    rank: int = 0
    kind: QueueKind = QueueKind.SHARED
    #: Whether it is a twin, which has the requests that refer to a payload store.
    is_stored: bool = False
    #: Whether answers that are held to preserve order may be waiting for its requests.
    unblocks_order: bool = False


class NextOwner(enum.Enum):
    """Who gets a sequence's next request. scripts/lib/sequences.lua knows the last three values."""

    THIS_CONSUMER = "own"
    UNCHANGED = "same"
    NOBODY = "none"
    LOST = "lost"


class SharedEntry(Struct, eq=False):
    """An entry that holds a whole cohort. It is acknowledged once each member is settled."""

    key: str
    #: How many members it has.
    size: int
    #: How many of them this consumer has yet to answer or move.
    unsettled: int


class QueueDelivery(Struct, eq=False):
    """A request, and the stream entry that makes it this consumer's to answer.

    If the entry is `shared`, the request is its members from position `first` on, or some of them.
    """

    request: Request
    queue: str
    entry: bytes
    #: What the request counts for in the queue's byte limit; 0 if it was not counted.
    admitted_bytes: int
    #: An earlier consumer went away while it held this request.
    retried: bool
    enqueued_s: float
    #: The request's name in notices. A job's key alone can come round again.
    token: str
    #: For a job, the id of its first entry, then "!" if the admit script made its record. Scripts
    #: compare it with the record, to tell this submission from a later one under the same key.
    job_origin: str = ""
    #: The request's sequence, whose next request waits for this one's final response.
    sequence: str | None = None
    #: Redis has this consumer down as the holder of that sequence.
    sequence_is_ours: bool = False
    #: The state of that sequence is gone.
    lost: bool = False
    #: Who holds the sequence once this request's final response is committed.
    next_owner: NextOwner = NextOwner.UNCHANGED
    #: The size of the responses so far, for a stream that Redis stores.
    stored_bytes: int = 0
    #: The entry was pending when its consumer connected, so it may have had responses already.
    replayed: bool = False
    #: The inputs were dropped to save memory. `QueueSession.restore_inputs` reads them again.
    lacks_inputs: bool = False
    shared: SharedEntry | None = None
    first: int = 0
    #: The queue in which the request waited, if it was moved as it was read: see turns.lua.
    taken_from: str = ""
    #: How often the model has raised `Retry` for this request.
    postponed: int = 0
    #: This is the last of the attempts that the latest `Retry` allowed.
    is_last_attempt: bool = False

    @property
    def source(self) -> str:
        """The queue in which the request waited."""
        return self.taken_from or self.queue

    @property
    def runs_alone(self) -> bool:
        """A retry may have ended its last process, and must not put others at risk. A last attempt
        must not fail because of another request in its batch.
        """
        return self.retried or self.is_last_attempt

    @property
    def deliveries(self) -> "list[QueueDelivery]":
        return [self]

    @property
    def count(self) -> int:
        return len(self.request.members) or 1

    @property
    def tokens(self) -> list[str]:
        return [member.key for member in self.request.members] or [self.token]

    def part(self, start: int, stop: int) -> "QueueDelivery":
        """The delivery of these members. Unless that is all of them, its request has no inputs."""
        if stop - start == self.count:
            return self
        request = cohorts.with_members(self.request, {}, self.request.members[start:stop])
        return replace(self, request=request, token=request.key, first=self.first + start)

    @property
    def deadline_s(self) -> float | None:
        timeout = self.request.timeout
        return None if timeout is None else self.enqueued_s + timeout

    @property
    def is_late(self) -> bool:
        """Whether its queue timeout has passed, under a policy that delays such requests."""
        return self.source.endswith(":late")


class QueueCohort(Struct, eq=False):
    """Requests with an entry each, in one queue, that were read together and travel as one."""

    deliveries: list[QueueDelivery]

    @property
    def enqueued_s(self) -> float:
        return self.deliveries[0].enqueued_s

    @property
    def count(self) -> int:
        return len(self.deliveries)

    @property
    def tokens(self) -> list[str]:
        return [delivery.token for delivery in self.deliveries]

    def part(self, start: int, stop: int) -> "QueueOrigin":
        chosen = self.deliveries[start:stop]
        return chosen[0] if len(chosen) == 1 else QueueCohort(chosen)


QueueOrigin: TypeAlias = QueueDelivery | QueueCohort
Reply: TypeAlias = tuple[QueueOrigin, Result]


def breaks_sequence(result: Result) -> bool:
    """Whether this result leaves it unknown if the request was applied to its sequence's state."""
    return isinstance(result.error, Cancelled | DeadlineExceeded | Unavailable)
