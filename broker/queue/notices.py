"""News that must reach a consumer while its model runs: cancellations, and readers' progress."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

import redis

from .. import lua
from ..connection.client import RETRY_PAUSE_S, RedisClient
from ..keys import ModelKeys

log = logging.getLogger(__name__)

#: How often a stream's reader repeats its acknowledgement.
READER_HEARTBEAT_S = 5.0
#: A reader that has been silent for this long is taken for dead.
READER_SILENCE_S = 60.0

_BLOCK_MS = 2000
_REMEMBERED_CANCELLATIONS = 16384


def follow(
    broker: RedisClient,
    stream: str,
    on_fields: Callable[[list[bytes]], None],
    *,
    trim: bool,
    on_turn: Callable[[], None] = lambda: None,
) -> Callable[[], None]:
    """Pass on each entry of a stream, from its start, on a thread. Returns a function that ends
    the thread after its present read.

    With `trim`, entries are deleted once passed on. `on_turn` is called before each read. If Redis
    loses data, entries may be passed on again.
    """
    position = b"0-0"
    spent: list[bytes] = []
    stopped = threading.Event()

    def read() -> None:
        nonlocal position
        if spent:
            broker.call("XDEL", stream, *spent)
            spent.clear()
        on_turn()
        reply = broker.call("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", stream, position)
        for entry, fields in reply[0][1] if reply else ():
            if trim:
                spent.append(entry)
            else:
                position = entry
            try:
                on_fields(fields)
            except (ValueError, KeyError, TypeError) as error:
                log.warning("skipping an entry of %s that is not ours: %r", stream, error)
        # If the entry at `position` is gone, as after a failover, start over: the new server's
        # clock may be behind, and give new entries lower ids.
        if not reply and position != b"0-0" and not broker.call("XRANGE", stream, position, "+"):
            position = b"0-0"

    def run() -> None:
        while not stopped.is_set():
            try:
                read()
            except redis.RedisError:
                time.sleep(RETRY_PAUSE_S)  # The role's own reader reports the outage.

    threading.Thread(target=run, name=stream, daemon=True).start()
    return stopped.set


def ack_text(counts: Iterable[tuple[str, int]]) -> str:
    return " ".join(f"{key}={count}" for key, count in counts)


def announce_cancellations(broker: RedisClient, model: str, tokens: Iterable[str]) -> None:
    broker.run(lua.NOTIFY, broker.model_keys(model).anchor, ("cancel", " ".join(tokens)))


class Notices:
    """Follows one model's notices on a thread of its own, which calls `wake` at any news.

    It sets `tenants_wait` when a tenant's request has been queued behind others.
    """

    def __init__(
        self,
        broker: RedisClient,
        keys: ModelKeys,
        wake: Callable[[], None],
        tenants_wait: threading.Event,
    ) -> None:
        self._wake, self._tenants_wait = wake, tenants_wait
        #: The latest cancelled tokens, oldest first. A notice can come before its request does.
        self.cancelled: OrderedDict[str, None] = OrderedDict()
        #: For the owner to take: a token that was cancelled, with None; or a key, with how many
        #: responses its reader has taken.
        self.news: deque[tuple[str, int | None]] = deque(maxlen=_REMEMBERED_CANCELLATIONS)
        self.close = follow(broker, keys.notices, self._note, trim=False)

    def _note(self, fields: list[bytes]) -> None:
        kind, text = fields
        if kind == b"turns":
            self._tenants_wait.set()
        for word in text.decode().split():
            if kind == b"cancel":
                self.cancelled[word] = None
                self.news.append((word, None))
                if len(self.cancelled) > _REMEMBERED_CANCELLATIONS:
                    self.cancelled.popitem(last=False)
            elif kind == b"ack":
                key, _, count = word.partition("=")
                self.news.append((key, int(count)))
        self._wake()
