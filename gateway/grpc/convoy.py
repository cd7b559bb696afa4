"""Lets calls that follow each other closely go to Redis together.

Python's gRPC server hands over one call for each turn of the event loop, however many are waiting.
Each would get a write to Redis and a batch of its own, which costs more than the call itself.
"""

import asyncio

#: With fewer calls than this under way, none is held.
_CROWD = 4
#: Held calls go once no other has come for a tick, after the most ticks, or at the most calls.
_TICK_S, _MOST_TICKS, _MOST_CALLS = 0.002, 4, 32


class Convoy:
    """Counts the calls inside its `async with`, and holds new ones at its entry in a crowd."""

    def __init__(self) -> None:
        self._held: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._under_way = 0

    async def __aenter__(self) -> None:
        if self._held or self._under_way >= _CROWD:
            self._held.append(turn := asyncio.get_running_loop().create_future())
            if len(self._held) == _MOST_CALLS:  # Not at once, or this one would go first.
                asyncio.get_running_loop().call_soon(self._release)
            elif self._timer is None:
                self._tick(0, 0)
            await turn
        self._under_way += 1

    async def __aexit__(self, *_: object) -> None:
        self._under_way -= 1

    def _tick(self, ticks: int, held_before: int) -> None:
        if ticks < _MOST_TICKS and (held := len(self._held)) > held_before:
            self._timer = asyncio.get_running_loop().call_later(
                _TICK_S, self._tick, ticks + 1, held
            )
        else:
            self._release()

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        for turn in held:
            if not turn.done():
                turn.set_result(None)
