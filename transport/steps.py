"""An ensemble's step as an instance knows it: what was sent, and whom to answer. No sockets."""

from dataclasses import dataclass, field
from typing import TypeAlias

from ..core.messages import Request

#: A step's id; the id that it had when an instance died holding it, or else 0; when its inputs
#: were complete and its deadline, both on Redis's clock; the seconds that later steps will need;
#: the outputs that may stay on a GPU, or None if all must come as bytes; and the request.
StepRequest: TypeAlias = tuple[
    int, int, float, float | None, float | None, tuple[str, ...] | None, Request
]


@dataclass(slots=True, eq=False)
class LinkSession:
    """The time for which a coordinator counts on this instance for the steps that it has sent."""

    coordinator: str
    over: bool = False


@dataclass(slots=True, unsafe_hash=True)
class StepOrigin:
    session: LinkSession
    step_id: int
    #: Names the step across its attempts, once an instance has died while holding it.
    suspect: str = field(default="", compare=False)
    #: The size of the step's cohort. Its members have the ids from `step_id` on.
    count: int = field(default=1, compare=False)

    def part(self, start: int, stop: int) -> "StepOrigin":
        return StepOrigin(self.session, self.step_id + start, self.suspect, stop - start)
