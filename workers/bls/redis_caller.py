"""Sends a model's calls through Redis, as a client would, and reports the model's metrics."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ...broker.connection.client import RedisClient, RedisError, describe_fault
from ...broker.fleet.loader import ModelLoader
from ...broker.fleet.membership import Fleet, read_fleet, read_live_fleet
from ...broker.fleet.registry import Catalog
from ...broker.fleet.view import FleetView
from ...broker.telemetry.model_metrics import Meter, Reporter
from ...client.aio import AsyncClient
from ...client.channel import Channel
from ...client.internals import expect_outages, job_board, result_of
from ...client.loop import LoopThread
from ...client.streams import StreamReader
from ...core.errors import Cancelled, DeadlineExceeded, InvalidRequest, Unavailable, Unsupported
from ...core.messages import Result
from ...core.window import DEFAULT_WINDOW
from .caller import ModelCall, ModelCaller, Replies, needs_stream
from .open_calls import OpenCall, OpenCalls, error_if_abandoned

T = TypeVar("T")

#: How long a view of the fleet is used before it is read from Redis again.
_VIEW_MAX_AGE_S = 2.0
#: The timeout of a call during a warm-up, so that models that call each other do not hang.
_WARM_UP_TIMEOUT_S = 60.0
#: How long a call waits out a Redis outage. It is long, as giving up fails the caller's request.
_OUTAGE_S = 300.0


class _CallClient(NamedTuple):
    """What an instance sets up at its model's first call."""

    client: AsyncClient
    loop: LoopThread
    calls: OpenCalls


class RedisModelCaller(ModelCaller):
    """Owns an instance's client, its view of the fleet and the reporter of its model's metrics.

    It starts no thread and opens no connection until the model needs one.
    """

    def __init__(self, broker: RedisClient, instance: str, model: str) -> None:
        self._broker = broker
        self._instance = instance
        self._model = model
        self._lock = threading.Lock()
        self._connected: _CallClient | None = None
        self._meter: Meter | None = None
        self._reporter: Reporter | None = None
        self._catalog = Catalog(broker)
        self._view = FleetView({}, Fleet())
        self._view_read_s = -math.inf
        #: True until the instance takes work. Till then, a call to a model that is not ready fails.
        self.loading = True
        #: Whether a call made while loading has failed because its model was not ready.
        self.called_too_early = False

    @property
    def meter(self) -> Meter:
        with self._lock:
            if self._meter is None:
                meter = Meter()
                self._reporter = Reporter(self._broker, self._model, self._instance, meter)
                self._meter = meter
        return self._meter

    def infer(self, call: ModelCall) -> Future[Result]:
        opened, channel, fields, connected = self._prepare(call, streams=False)

        async def infer() -> Result:
            request = asyncio.ensure_future(channel.infer(call.inputs, fields))
            connected.calls.watch(opened, request.done, request.cancel)
            try:
                return result_of(await request)
            except asyncio.CancelledError as cancelled:
                raise opened.error or cancelled from None

        return connected.loop.start(infer())

    def stream(self, call: ModelCall) -> Replies:
        opened, channel, fields, connected = self._prepare(call, streams=True)
        return _StreamReplies(opened, StreamReader(channel, call.inputs, fields), connected)

    def is_ready(self, model: str, version: int | None) -> bool:
        return self._read_view().can_be_called(model, version)

    def load(self, model: str, config: str | None, files: dict[str, bytes]) -> None:
        self._run_order(lambda loader: loader.load(model, config, files))

    def unload(self, model: str, *, dependents: bool) -> None:
        self._run_order(lambda loader: loader.unload(model, dependents=dependents))

    def close(self) -> None:
        if (connected := self._connected) is not None:
            connected.calls.close()
            connected.loop.close(connected.client.close)
        if self._reporter is not None:
            self._reporter.close()

    def _run_order(self, order: Callable[[ModelLoader], Coroutine[Any, Any, None]]) -> None:
        """Order the fleet to load or unload a model, and wait for the outcome."""
        if self.loading:  # A worker does one load at a time, so this would wait for itself.
            raise Unsupported(
                "a model can load or unload others only once it has loaded; call from execute"
            )
        with ThreadPoolExecutor(1) as pool:  # The model's own thread may be running an event loop.
            pool.submit(asyncio.run, order(ModelLoader(_BlockingAccess(self._broker)))).result()

    def _prepare(
        self, call: ModelCall, *, streams: bool
    ) -> tuple[OpenCall, Channel, dict[str, Any], _CallClient]:
        """Check a call, and connect if this is the first. Raises `BatchlineError`.

        Returns the call to watch, its model's channel, the request's fields and the client.
        """
        ancestors = (name for task in call.tasks for name in task.request.callers)
        callers = tuple(dict.fromkeys([*ancestors, self._instance]))
        view = self._recent_view()
        view_has_all = call.model in view.registered and view.fleet.instances().issuperset(callers)
        if self.loading or not view_has_all:
            view = self._read_view()
        if refusal := self._refusal(view, call, callers, streams):
            # The view may be out of date, so refuse only if a fresh one agrees.
            refusal = self._refusal(self._read_view(), call, callers, streams)
        if refusal:
            self.called_too_early |= self.loading and isinstance(refusal, Unavailable)
            raise refusal
        with self._lock:
            connected = self._connected = self._connected or self._connect()
            channel = job_board(connected.client, call.model).channel
        fields = call.fields | {"callers": callers, "timeout": self._timeout_s(call)}
        return OpenCall(call, callers, self._broker.now()), channel, fields, connected

    def _connect(self) -> _CallClient:
        client = AsyncClient(self._broker.address.url)
        expect_outages(client, _OUTAGE_S)
        calls = OpenCalls(self._broker, self._instance, self._recent_view)
        return _CallClient(client, LoopThread(), calls)

    def _refusal(
        self, view: FleetView, call: ModelCall, callers: tuple[str, ...], streams: bool
    ) -> Exception | None:
        """Why the call cannot be made, going by this view of the fleet, or None if it can."""
        version = call.version
        config = view.registered.get(call.model)
        if self.loading and not view.can_be_called(call.model, version):
            return Unavailable(f"model {call.model!r} is not ready, and a warm-up does not wait")
        if config and config.decoupled and not streams:
            return needs_stream(call.model)
        for needed, instances in view.needed_instances(call.model, version, call.outputs):
            if instances.issubset(callers):
                return InvalidRequest(
                    f"the call to {config} would deadlock, because every instance of {needed} is "
                    "among its callers; raise that model's instance_group count, or break the cycle"
                )
        return None

    def _timeout_s(self, call: ModelCall) -> float | None:
        """The time until the last deadline of the requests that the call is for.

        Raises if that has passed, or if they have all been cancelled.
        """
        if self.loading:
            return _WARM_UP_TIMEOUT_S
        deadline_s = max((task.deadline_s or math.inf for task in call.tasks), default=math.inf)
        if (timeout_s := deadline_s - self._broker.now()) <= 0:
            raise DeadlineExceeded(f"model {call.model!r}: its caller's deadline has passed")
        if error := error_if_abandoned(call):
            raise error
        return timeout_s if timeout_s < math.inf else None

    def _recent_view(self) -> FleetView:
        is_recent = self._broker.now() - self._view_read_s < _VIEW_MAX_AGE_S
        return self._view if is_recent else self._read_view()

    def _read_view(self) -> FleetView:
        def read() -> FleetView:
            with self._lock:
                return FleetView(self._catalog.read(), read_fleet(self._broker))

        due_s = time.monotonic() + _OUTAGE_S
        try:
            view = self._broker.retry(read, give_up=lambda: time.monotonic() > due_s)
        except RedisError as error:
            raise Unavailable(describe_fault(self._broker.address, error)) from None
        self._view, self._view_read_s = view, self._broker.now()
        return view


class _BlockingAccess:
    """A `FleetAccess` that blocks on Redis, for an event loop that runs only one order."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker, self._catalog = broker, Catalog(broker)

    async def current(self) -> FleetView:
        return await self.run(lambda b: FleetView(self._catalog.read(), read_live_fleet(b)))

    async def run(self, action: Callable[[RedisClient], T], *, is_long: bool = False) -> T:
        try:
            return action(self._broker)
        except RedisError as error:
            raise Unavailable(describe_fault(self._broker.address, error)) from None


class _StreamReplies:
    """A decoupled call's stream, which lives on the client's loop, read from another thread."""

    def __init__(self, call: OpenCall, reader: StreamReader, connected: _CallClient) -> None:
        self._call = call
        self._reader = reader
        self._loop = connected.loop
        self._opened = connected.loop.start(self._open(connected.calls))

    def take(self) -> list[Result]:
        self._opened.result()
        try:
            # What is taken counts as read and lets the other model send more, so take only part
            # of a window. At the stream's end the reader gives nothing: make that a final result.
            return self._loop.run(self._reader.take(DEFAULT_WINDOW // 4)) or [Result({})]
        except Cancelled as cancelled:
            raise self._call.error or cancelled from None

    def cancel(self) -> None:
        # Wait until the call has been sent: before that, there is nothing to withdraw.
        self._opened.add_done_callback(lambda _: self._loop.soon(self._reader.cancel))

    async def _open(self, calls: OpenCalls) -> None:
        await self._reader.open()
        calls.watch(self._call, self._reader.has_ended, self._reader.cancel)
