"""What a coordinator keeps of a cohort's deliveries while its ensemble runs."""

from typing import TypeAlias

from msgspec import Struct

from ..broker.queue.delivery import QueueDelivery, QueueOrigin
from ..broker.queue.session import QueueSession
from ..core.messages import Result
from ..core.tracing import Parent
from .scheduling.root import Root


class Ticket(Struct, eq=False):
    """What the scheduler carries along with a cohort, so that its requests can be answered."""

    queue: QueueSession
    origin: QueueOrigin
    cache_key: bytes | None
    #: When a stream's reader last acknowledged anything.
    heard_s: float
    unanswered: int
    #: If the request is traced: its own span, its parent, and when this coordinator took it.
    span: tuple[Parent, Parent, float] | None = None
    #: When the request was last known to be this coordinator's, once it has a stateful step.
    owned_us: int = 0

    @property
    def delivery(self) -> QueueDelivery:
        """The only one, for whatever travels alone: a stream, a sequence or a traced request."""
        return self.origin.deliveries[0]

    def is_still_ours(self) -> bool:
        return self.queue.owns(self.delivery)


#: A result that the scheduler has made, and the requests that it is for.
RootResult: TypeAlias = tuple[Root[Ticket], Result]
