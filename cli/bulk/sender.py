"""Gets an outcome for every row, waiting out whatever is not the row's own fault."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...client.aio import AsyncClient
from ...core.errors import BatchlineError, DeadlineExceeded, NotFound, Overloaded, Unavailable
from ...core.tensor import Array
from .rows import Arrays, Row, size_of
from .watch import CHECK_INTERVAL_S, Watch

_FULL_PAUSE_S = 0.05
_MAX_ATTEMPTS = 3
#: How much each successful request raises the throttle's limit: by one in every twenty.
_RECOVERY = 0.05

_Responses: TypeAlias = list[Mapping[str, Array]]


class _Throttle:
    """Limits the requests under way, and lets those that wait go in their order.

    There is no limit until a request finds the queue full or times out in it. Then the limit drops
    to the number of others under way, and each success raises it a little.
    """

    def __init__(self) -> None:
        self.active = 0
        self._limit = float("inf")
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def __aenter__(self) -> None:
        if self.active + 1 <= self._limit and not self._waiting:
            self.active += 1
            return
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The turn had been granted, so pass it on.
                self._leave()
            raise

    async def __aexit__(self, kind: object, error: object, _traceback: object) -> None:
        if isinstance(error, Overloaded | DeadlineExceeded):
            self._limit = max(1, min(self._limit, self.active - 1))
        elif kind is None:
            self._limit += _RECOVERY
        self._leave()

    def _leave(self) -> None:
        self.active -= 1
        while self._waiting and self.active + 1 <= self._limit:
            if not (turn := self._waiting.popleft()).done():
                self.active += 1
                turn.set_result(None)


class Sender:
    """Turns rows into requests and responses into rows, with retries and a throttle."""

    def __init__(
        self,
        client: AsyncClient,
        watch: Watch,
        options: Mapping[str, Any],
        say_once: Callable[[str], None],
    ) -> None:
        self._client = client
        self._watch = watch
        self._config = watch.config
        self._options = {name: value for name, value in options.items() if value is not None}
        self._say_once = say_once
        self._throttle = _Throttle()

    async def answer(self, rows: Sequence[Row], on_growth: Callable[[int], None]) -> None:
        """Sends the rows as one request. If that fails, its halves are tried, down to one row.

        `on_growth` is given a stream's size so far, in bytes, after each of its responses.
        Raises `Stopped` if another version of the model answers.
        """
        try:
            responses = await self._send_with_retries(self._stack(rows), on_growth)
        except BatchlineError as error:
            if len(rows) == 1:
                rows[0].fail(f"{type(error).__name__}: {error}")
                return
        else:
            if len(rows) == 1:
                rows[0].outputs = self._outputs_of_one_row(responses)
                return
            if self._share_out(responses[0], rows):
                return
        middle = len(rows) // 2
        await asyncio.gather(
            self.answer(rows[:middle], on_growth), self.answer(rows[middle:], on_growth)
        )

    async def _send_with_retries(
        self, inputs: Arrays, on_growth: Callable[[int], None]
    ) -> _Responses:
        attempts = 0
        while True:
            try:
                async with self._throttle:
                    alone = self._throttle.active == 1
                    return await self._send(inputs, on_growth)
            except Overloaded as error:
                self._say_once(f"waiting: {error}".removesuffix("; try again later"))
                await asyncio.sleep(_FULL_PAUSE_S)
            except DeadlineExceeded:
                # A queue timeout is no fault of a row that waited behind our other rows.
                if alone:
                    attempts += 1
                if attempts == _MAX_ATTEMPTS:
                    raise
                await asyncio.sleep(_FULL_PAUSE_S)
            except (Unavailable, NotFound):
                checks = self._watch.good_checks
                await asyncio.sleep(2 * CHECK_INTERVAL_S)
                # A failure counts against the row only if Redis and the model were well meanwhile.
                if self._watch.good_checks > checks:
                    attempts += 1
                if attempts == _MAX_ATTEMPTS:
                    raise

    async def _send(self, inputs: Arrays, on_growth: Callable[[int], None]) -> _Responses:
        if not self._config.decoupled:
            response = await self._client.infer(self._config.name, inputs, **self._options)
            self._watch.check_version(response)
            return [response]
        responses: _Responses = []
        size = 0
        async with self._client.stream(self._config.name, inputs, **self._options) as stream:
            async for response in stream:
                self._watch.check_version(response)
                responses.append(response)
                on_growth(size := size + size_of(response))
        return responses

    def _stack(self, rows: Sequence[Row]) -> Arrays:
        specs, first = self._config.inputs, rows[0].inputs
        if len(rows) == 1:
            return {
                n: array[np.newaxis] if specs[n].batched else array for n, array in first.items()
            }
        return {name: np.stack([row.inputs[name] for row in rows]) for name in first}

    def _share_out(self, response: Mapping[str, Array], rows: Sequence[Row]) -> bool:
        """Gives each row its slice of the outputs. False if an output has another row count."""
        if any(array.shape[:1] != (len(rows),) for array in response.values()):
            self._say_once(f"{self._config} does not answer row for row; drop --rows-per-request")
            return False
        for index, row in enumerate(rows):
            row.outputs = {name: array[index, ...] for name, array in response.items()}
        return True

    def _outputs_of_one_row(self, responses: _Responses) -> Arrays:
        """The outputs of a request of one row, with no batch dimension. A stream's are stacked."""
        batches = self._config.max_batch_size > 0
        parts: dict[str, list[Array]] = {}
        for response in responses:
            for name, array in response.items():
                one_row = batches and array.shape[:1] == (1,)
                parts.setdefault(name, []).append(array[0, ...] if one_row else array)
        if self._config.decoupled:
            return {name: _stack_responses(arrays) for name, arrays in parts.items()}
        return {name: arrays[0] for name, arrays in parts.items()}


def _stack_responses(arrays: list[Array]) -> Array:
    """A stream's responses along a new first dimension, as objects if their shapes differ."""
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return np.fromiter(arrays, object, len(arrays))
