"""A client whose requests leave together, and which shows what it has queued."""

import asyncio
import contextlib
import threading

import msgpack
import pytest

import batchline
from batchline.broker.queue.producer import QueueProducer
from batchline.client import consumer_watch, entries
from batchline.core.cohorts import MAX_SERIES

from . import PATIENCE_S, eventually


class Together(contextlib.ExitStack):
    """Owns an `AsyncClient` on a thread of its own.

    So that no test depends on the machine's speed, an `eager` client takes every model for a light
    one that is answering, and goes by what it learnt of the consumers at its previous request.
    """

    def __init__(self, url, *, eager=True):
        super().__init__()
        self._entries, self._loop = [], asyncio.new_event_loop()
        patch = self.enter_context(pytest.MonkeyPatch.context())
        if eager:
            patch.setattr(entries.SharingPolicy, "pays", lambda *_: True)
            patch.setattr(entries.SharingPolicy, "series_size", lambda _: MAX_SERIES)
            patch.setattr(consumer_watch, "_CHECK_S", 0)
            patch.setattr(consumer_watch, "_MAX_AGE_S", 10 * PATIENCE_S)
        admit = QueueProducer.admit

        async def noting(producer, admissions, *arguments):
            reply = await admit(producer, admissions, *arguments)
            if asyncio.get_running_loop() is self._loop:
                self._entries += [admission.payload for admission in admissions]
            return reply

        patch.setattr(QueueProducer, "admit", noting)
        thread = threading.Thread(target=self._loop.run_forever)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.client = batchline.AsyncClient(url)
        self.callback(lambda: self.run(self.client.close()))

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_S)

    def send(self, model, xs, options=None):
        """A future for each input X, once Redis has them all. `options` go by position."""
        futures = self.start_all(model, xs, options)
        eventually(lambda: sum(self.sizes()) >= len(xs), "the requests to be queued")
        return futures

    def start_all(self, model, xs, options=None):
        """As `send`, but the requests may not have reached Redis yet."""

        async def start():
            self._entries.clear()
            own = [(options or {}).get(at, {}) for at in range(len(xs))]
            calls = (self.client.infer(model, {"X": x}, **o) for x, o in zip(xs, own, strict=True))
            return [asyncio.run_coroutine_threadsafe(call, self._loop) for call in calls]

        return self.run(start())

    def start(self, model, x):
        """A future for one request, which may not have reached Redis yet."""
        return asyncio.run_coroutine_threadsafe(self.client.infer(model, {"X": x}), self._loop)

    def ask(self, model, xs, options=None):
        return outcomes(self.send(model, xs, options))

    def sizes(self):
        """How many requests each entry has, since the last `send` began."""
        return [len(msgpack.unpackb(each).get("members", "1")) for each in self._entries]

    def references(self):
        """For each of those entries, whether its X is a reference."""
        data = [msgpack.unpackb(each)["inputs"]["X"][2] for each in self._entries]
        return [isinstance(each, msgpack.ExtType) for each in data]

    def begin_sharing(self, model, x=((1,),)):
        eventually(lambda: self.ask(model, [x, x]) and self.sizes() == [2], "a shared entry")

    def begin_lending(self, model, x):
        eventually(lambda: self.ask(model, [x]) and self.references() == [True], "a reference")

    def forget_arenas(self, model):
        """As if the client had never opened those of the model's consumers."""
        self.client._boards[model].channel._lender.close()


def outcomes(futures):
    """Each one's response, or its error."""
    return [future.exception(PATIENCE_S) or future.result() for future in futures]


def values(found):
    """The first element of each response's Y, or the class of its error."""
    return [type(r) if isinstance(r, Exception) else int(r["Y"].flat[0]) for r in found]
