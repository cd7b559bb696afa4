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
    """A request or a cohort in flight: owns its ensemble's context, and any nested ones.

    The scheduler never looks at `ticket`. Its user keeps there what it needs in order to answer.
    Every context and step under a root is for all of its members and no others.
    """

    ticket: T
    config: ModelConfig
    #: The earliest of the members' deadlines.
    deadline_s: float | None
    #: How long the ticket's first request waited in Redis. 0 once a response has reported it.
    waited_s: float
    context: Context | None = None
    #: Empty for a lone request.
    members: Sequence[CohortMember] = ()
    #: The position of this root's first request among the ticket's.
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
    #: Whether large tensors may stay in arenas, with only references to them in the steps.
    may_use_arena: bool = True
    #: Whether the response's outputs may be references too, since its caller can read arenas.
    may_lend: bool = False
    #: The unfinished contexts that are nested or that stream. They are copied if the root divides,
    #: and discarded if it fails.
    nested_or_streaming: set[Context] | None = None
    #: The unfinished steps, if there are several members.
    steps: dict[Run, RoutedStep] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.members) or 1

    def unfinished(self) -> "Sequence[Root[T]]":
        """This root, or else those of its parts that have yet to be answered.

        It also prunes `parts` to those, so that the next call need not walk every division again.
        """
        if not self.is_retired:
            return [self]
        self.parts = [each for part in self.parts for each in part.unfinished()]
        return self.parts

    def divide(self, cuts: Sequence[int], router: Router) -> list[Context]:
        """Retire this root in favour of `parts`, one between each two cuts. Each gets its share of
        every context and of every step under way. Returns the new contexts.
        """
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
                # A nested context reports to the same part's copy of the context above it.
                context.parent = replace(run, context=copies[run.context][at], carrier=context)
                part.nested_or_streaming = {context, *(part.nested_or_streaming or ())}
        for run, step in self.steps.items():
            step_parts = router.divide(step, cuts)
            for context, step_part in zip(copies[run.context], step_parts, strict=True):
                step_part.run = replace(run, context=context)
                if step_part.count > 1:
                    context.root.steps[step_part.run] = step_part
        for old in copies:
            old.discard()
        self.is_retired = True
        self.context = self.nested_or_streaming = None
        self.steps = {}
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
