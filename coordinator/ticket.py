"""What a coordinator keeps of a cohort's deliveries while its ensemble runs."""

from typing import NamedTuple, TypeAlias

from msgspec import Struct

from ..broker.queue.delivery import QueueDelivery, QueueOrigin
from ..broker.queue.session import QueueSession
from ..core.messages import Result
from ..core.tracing import Parent
from .scheduling.root import Root


class OpenSpan(NamedTuple):
    """A traced request's span, until the request ends and the span is recorded."""

    own: Parent
    parent: Parent
    #: When this coordinator began the request.
    started_s: float


class Ticket(Struct, eq=False):
    """What the scheduler carries along with a cohort, so that its requests can be answered."""

    queue: QueueSession
    origin: QueueOrigin
    cache_key: bytes | None
    #: When a stream's reader last acknowledged anything.
    heard_s: float
    #: How many of the cohort's requests have yet to get their final response.
    unanswered: int
    span: OpenSpan | None = None
    #: When the request was last known to be this coordinator's, once it has a stateful step.
    owned_us: int = 0

    @property
    def delivery(self) -> QueueDelivery:
        """The first delivery. A stream, a sequence's request or a traced one has no other."""
        return self.origin.deliveries[0]

    def is_still_ours(self) -> bool:
        return self.queue.owns(self.delivery)


#: A result that the scheduler has made, and the requests that it is for.
RootResult: TypeAlias = tuple[Root[Ticket], Result]
