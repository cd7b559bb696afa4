"""An ensemble's step as an instance knows it: what was sent, and whom to answer. No sockets."""

from dataclasses import dataclass, field

from msgspec import Struct

from ..core.messages import Request


class StepRequest(Struct, array_like=True):
    """A step as a link carries it. Times are on Redis's clock."""

    id: int
    #: The id that the step had when an instance died holding it, or else 0.
    suspect_id: int
    #: When its inputs were complete.
    ready_s: float
    deadline_s: float | None
    #: How long the steps after this one will need before the deadline.
    reserve_s: float | None
    #: None if all outputs must come as bytes. Otherwise large ones may stay in the instance's
    #: arena, and those that are named here may stay on its GPU.
    kept: tuple[str, ...] | None
    request: Request


@dataclass(slots=True, eq=False)
class LinkSession:
    """A link from one `Welcome` until the next, or until it breaks. Once a session is `over`, the
    coordinator sends its unanswered steps anew, so this instance drops their results.
    """

    coordinator: str
    over: bool = False


@dataclass(slots=True, unsafe_hash=True)
class StepOrigin:
    """Where a step came from, and so where its results go."""

    session: LinkSession
    step_id: int
    #: Names the step across its attempts, once an instance has died while holding it.
    suspect: str = field(default="", compare=False)
    #: The size of the step's cohort. Its members have the ids from `step_id` on.
    count: int = field(default=1, compare=False)

    def part(self, start: int, stop: int) -> "StepOrigin":
        return StepOrigin(self.session, self.step_id + start, self.suspect, stop - start)
