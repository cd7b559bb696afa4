"""An ensemble's request as its caller sent it, or a cohort of them, and how a cohort divides."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from ...core import cohorts
from ...core.config import ModelConfig
from ...core.messages import CohortMember
from .context import Context, Run
from .plan import PlannedStep
from .router import RoutedStep, Router

T = TypeVar("T")


class Root(Struct, Generic[T], eq=False):
    """What stands above a cohort's contexts. The ticket is whatever is needed in order to answer.

    Every context and step under a root is for all of its members and no others.
    """

    ticket: T
    config: ModelConfig
    #: The earliest of the members' deadlines.
    deadline_s: float | None
    #: How long the ticket's first request waited in Redis. 0 once a response has reported it.
    waited_s: float
    context: Context | None = None
    #: Empty for a lone request. `first` is where they begin among the ticket's requests.
    members: Sequence[CohortMember] = ()
    first: int = 0
    #: How many rows each member's request has.
    rows: int = 0
    #: How many responses the root has had.
    sent: int = 0
    #: The root has had its final response, or has handed its members on to `parts`.
    is_retired: bool = False
    parts: "Sequence[Root[T]]" = ()
    #: When each step finished, if the root has a deadline.
    step_ends: list[tuple[PlannedStep, float]] = field(default_factory=list)
    #: Whether the tensors may stay where they were made.
    may_use_arena: bool = True
    #: Whether the one response may have references too, since its caller can read them.
    may_lend: bool = False
    #: These contexts, until they end, are copied if the root divides and discarded if it fails.
    nested_or_streaming: set[Context] | None = None
    #: The unfinished steps, if there are several members.
    steps: dict[Run, RoutedStep] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.members) or 1

    def unfinished(self) -> "Sequence[Root[T]]":
        """This root, or else those of its parts that have yet to be answered.

        Only those are kept as its `parts`, so a cohort that divides often is not searched anew.
        """
        if not self.is_retired:
            return [self]
        self.parts = [each for part in self.parts for each in part.unfinished()]
        return self.parts

    def divide(self, cuts: Sequence[int], router: Router) -> list[Context]:
        """Make `parts`, which go on from where this root is. Returns their contexts."""
        self.parts = parts = [self._part(start, stop) for start, stop in pairwise(cuts)]
        assert self.context is not None
        copies = {
            old: old.divide(cuts) for old in (self.context, *(self.nested_or_streaming or ()))
        }
        for old, contexts in copies.items():
            for at, (part, context) in enumerate(zip(parts, contexts, strict=True)):
                context.root = part
                if (run := old.parent) is None:
                    part.context = context
                    continue
                context.parent = replace(run, context=copies[run.context][at], carrier=context)
                part.nested_or_streaming = {context, *(part.nested_or_streaming or ())}
        for run, step in self.steps.items():
            for context, own in zip(copies[run.context], router.divide(step, cuts), strict=True):
                own.run = replace(run, context=context)
                if own.count > 1:
                    context.root.steps[own.run] = own
        for old in copies:
            old.discard()
        self.is_retired, self.context, self.nested_or_streaming, self.steps = True, None, None, {}
        return [context for contexts in copies.values() for context in contexts]

    def _part(self, start: int, stop: int) -> "Root[T]":
        members = self.members[start:stop]
        return replace(
            self,
            deadline_s=cohorts.deadline_s(members),
            members=members if len(members) > 1 else (),
            first=self.first + start,
            step_ends=self.step_ends.copy(),
            nested_or_streaming=None,
            steps={},
        )
