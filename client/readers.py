"""Generators that also work in a `with`, so that all of a client's iterators are used alike."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing
from typing import TypeVar

from ..core.errors import Cancelled

T = TypeVar("T")


class Reader(Iterator[T], AbstractContextManager["Reader[T]"]):
    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items = items

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncReader(AsyncIterator[T], AbstractAsyncContextManager["AsyncReader[T]"]):
    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._items = items
        self._is_cut_short = False

    async def __anext__(self) -> T:
        if self._is_cut_short:
            # A cancellation ends a generator. Its StopAsyncIteration would look like a normal end.
            raise Cancelled("this reader ended when a wait for it was cancelled; open another")
        try:
            return await anext(self._items)
        except asyncio.CancelledError:
            self._is_cut_short = True
            raise

    async def aclose(self) -> None:
        await self._items.aclose()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


async def flatten(pages: AsyncGenerator[list[T], None]) -> AsyncGenerator[T, None]:
    async with aclosing(pages):
        async for page in pages:
            for item in page:
                yield item
