"""Numbers a sender's calls of the admit script, and so learns what Redis has lost.

Redis keeps the number and the reply of each sender's latest call. A call that is repeated gets
that reply again. A number lower than the sender has seen means that the calls after it are gone.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from ...core.errors import Unavailable
from ..lua import Argument
from .routing import Admission, admit_arguments

#: How often a sender that waits makes sure that Redis still has its calls and its inbox.
AUDIT_S = 1.0

#: How long Redis keeps the latest call of a sender that awaits responses, or has sent sequences.
#: An inbox lasts as long.
_WAITING_TTL_S = 600
#: The same for any other sender, on top of the outage timeout, within which a call may be repeated.
_IDLE_TTL_S = 30
_REMEMBERED_SEQUENCES = 16384
#: The admit script's reply if Redis has lost the sender's inbox.
_INBOX_GONE = -1


class AdmitLog:
    """Owns one sender's call numbers. Each `begin` ends in `confirm`, `rewind` or `give_up`."""

    def __init__(self, name: str, outage_timeout_s: float) -> None:
        self._name = name
        self._idle_ttl_s = _IDLE_TTL_S + math.ceil(outage_timeout_s)
        #: The number of the latest call that was begun.
        self._number = 0
        #: The number of the latest call that Redis is known to have run.
        self._confirmed = 0
        #: Whether a call has created the inbox, so that later ones can check that it is there.
        self._has_inbox = False
        #: Whether the call under way creates it.
        self._is_opening_inbox = False
        #: When a call last created or checked the inbox.
        self._audited_s = -math.inf
        #: When Redis's record of the confirmed call expires, and when that of the next one will.
        self._expires_s = self._next_expires_s = -math.inf
        #: By sequence, the number of the call that had its latest request. Least recent first.
        self._sequences: OrderedDict[str, int] = OrderedDict()
        #: The sequences that lack a request, or may. The next request of each says so.
        self._broken: set[str] = set()

    def needs_audit(self, now_s: float) -> bool:
        """Whether to make a call even though there is nothing to admit."""
        return now_s - self._audited_s >= AUDIT_S

    def begin(self, admissions: list[Admission], now_s: float, *, waiting: bool) -> list[Argument]:
        """The script's arguments. `waiting` is whether anything is expected in the inbox."""
        self._number += 1
        inbox_action = ""
        if waiting and (not self._has_inbox or self.needs_audit(now_s)):
            inbox_action = "check" if self._has_inbox else "open"
            self._audited_s = now_s
        if self._broken:
            self._mark_gaps(admissions)
        ttl_s = _WAITING_TTL_S if waiting or self._sequences else self._idle_ttl_s
        self._next_expires_s = now_s + ttl_s
        self._is_opening_inbox = inbox_action == "open"
        return admit_arguments(
            admissions, (self._name, self._number, self._confirmed, ttl_s, inbox_action)
        )

    def confirm(self, admissions: Sequence[Admission], verdicts: Sequence[object]) -> None:
        """The call has run. Gives each request that it admitted its entry and the call's number."""
        self._confirmed = number = self._number
        self._expires_s = self._next_expires_s
        self._has_inbox |= self._is_opening_inbox
        for admission, verdict in zip(admissions, verdicts, strict=True):
            if type(verdict) is bytes:
                admission.call, admission.entry = number, verdict
                if admission.extras and (name := admission.extras.get("sequence")):
                    self._broken.discard(name)
                    self._remember(name, number)

    def rewind(self, reply: int, now_s: float) -> int:
        """The script has admitted nothing, since Redis has lost something. `reply` is the last call
        that it remembers, or `_INBOX_GONE`. Returns the last call that can still be answered.
        """
        self._has_inbox = False
        if reply != _INBOX_GONE:
            if now_s < self._expires_s:  # Later, the record has merely expired: no request is lost.
                self._broken.update(name for name, at in self._sequences.items() if at > reply)
            self._sequences.update({name: min(at, reply) for name, at in self._sequences.items()})
            self._confirmed = reply
        return max(reply, 0)

    def give_up(self, admissions: Sequence[Admission]) -> None:
        """The call got no reply, and may or may not have run. So its sequences may have gaps."""
        for admission in admissions:
            if name := admission.extras.get("sequence"):
                self._remember(name, 0)
                self._broken.add(name)

    def _mark_gaps(self, admissions: Sequence[Admission]) -> None:
        """Mark the first request here of each broken sequence as `lost`, unless it is a start."""
        marked = set()
        for admission in admissions:
            if (name := admission.extras.get("sequence")) in self._broken and name not in marked:
                marked.add(name)
                admission.extras["lost"] = None if admission.extras["starts"] else "1"

    def _remember(self, name: str, number: int) -> None:
        self._sequences[name] = number
        self._sequences.move_to_end(name)
        if len(self._sequences) > _REMEMBERED_SEQUENCES:
            oldest, _ = self._sequences.popitem(last=False)
            self._broken.discard(oldest)


def lost(model: str) -> Unavailable:
    return Unavailable(f"model {model!r}: Redis has lost the request or its responses")
