import asyncio

from batchline.gateway.grpc.convoy import Convoy


class Calls:
    """Each stays under way until the test ends."""

    def __init__(self):
        self.convoy, self.gone, self.tasks = Convoy(), [], []

    async def start(self, count):
        """One for each turn of the loop, as gRPC hands them over."""
        for _ in range(count):
            self.tasks.append(asyncio.create_task(self.call(len(self.tasks))))
            await asyncio.sleep(0)

    async def call(self, number):
        async with self.convoy:
            self.gone.append(number)
            await asyncio.Future()

    async def until_gone(self, count):
        async with asyncio.timeout(30):
            for _ in iter(lambda: len(self.gone) >= count, True):
                await asyncio.sleep(0.001)
        return self.gone


def test_only_a_crowd_is_held_and_it_goes_without_another_call():
    async def main():
        calls = Calls()
        await calls.start(5)
        assert calls.gone == [0, 1, 2, 3]
        assert await calls.until_gone(5) == [0, 1, 2, 3, 4]

    asyncio.run(main())


def test_calls_keep_their_order_across_full_convoys():
    async def main():
        calls = Calls()
        await calls.start(200)
        assert await calls.until_gone(200) == list(range(200))

    asyncio.run(main())


def test_a_cancelled_call_does_not_strand_the_others():
    async def main():
        calls = Calls()
        await calls.start(5)
        calls.tasks[4].cancel()
        await calls.start(2)
        assert await calls.until_gone(6) == [0, 1, 2, 3, 5, 6]

    asyncio.run(main())
