"""Whether a receiver has taken a callback, and if not, when to try again."""

from dataclasses import dataclass

from ...broker.callbacks.claims import ClaimedCallback, Settlement

_FIRST_DELAY_S = 2.0
_LONGEST_DELAY_S = 3600.0
#: Keeps the power of two from overflowing, however many attempts there have been.
_MAX_DOUBLINGS = 32
#: The HTTP status by which a receiver asks for no more attempts.
_GONE = 410


@dataclass(frozen=True, slots=True)
class ReceiverAnswer:
    status: int
    #: From its `Retry-After` header.
    retry_after_s: int = 0


def judge(callback: ClaimedCallback, answer: ReceiverAnswer | str, chance: float) -> Settlement:
    """Decide whether an attempt has delivered its callback, and if not, when to try again.

    `answer` is a string if the receiver gave none, and says why. `chance` is a random number from 0
    to 1, which jitters the delay between half and all of the exponential backoff.
    """
    doubled_s = _FIRST_DELAY_S * 2.0 ** min(callback.attempt - 1, _MAX_DOUBLINGS)
    delay_s = min(doubled_s, _LONGEST_DELAY_S) * (1 + chance) / 2
    if isinstance(answer, str):
        return Settlement(callback.id, callback.attempt, answer, round(delay_s * 1000))
    if 200 <= answer.status < 300:
        return Settlement(callback.id, callback.attempt)
    error = f"the receiver answered {answer.status}"
    if answer.status == _GONE:
        return Settlement(callback.id, callback.attempt, error)
    if 300 <= answer.status < 400:
        error += ", and redirects are not followed"
    delay_s = max(delay_s, min(answer.retry_after_s, _LONGEST_DELAY_S))
    return Settlement(callback.id, callback.attempt, error, round(delay_s * 1000))
