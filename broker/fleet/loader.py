"""Has the fleet load and unload models, for a gateway or for a model, and waits until it has."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from ...core.errors import BatchlineError, InvalidRequest, NotFound, Unavailable, Unsupported
from ...core.names import brief, is_safe_name
from ..connection.client import RedisClient
from .control import Order, give_orders, read_orders, withdraw_order
from .membership import OrderOutcome
from .uploads import Upload, delete_upload, store_upload
from .view import FleetView

T = TypeVar("T")

#: Begins the name of a load's parameter that holds a file.
FILE_PREFIX = "file:"
#: A `./` that is a whole part of a path.
_SAME_FOLDER = re.compile(r"(?<![^/])\./")
#: How often a call looks whether the workers have carried out its order.
_POLL_S = 0.05
#: How long a load waits for a later, failed one to be withdrawn. That one's caller may have died.
_WITHDRAWAL_S = 60.0


class FleetAccess(Protocol):
    """How a `ModelLoader` reaches Redis. Both methods raise `Unavailable`."""

    async def current(self) -> FleetView:
        """The registry as it is after this call was made."""

    async def run(self, action: Callable[[RedisClient], T], *, is_long: bool = False) -> T:
        """Run an action that blocks on Redis. With `is_long`, it has no overall timeout."""


def files_among(parameters: Mapping[str, Any]) -> dict[str, bytes]:
    """The files in a load's parameters, by path."""
    files: dict[str, bytes] = {}
    for name, data in parameters.items():
        if not name.startswith(FILE_PREFIX):
            continue
        if not isinstance(data, bytes):
            raise InvalidRequest(f"the parameter {brief(name)} must hold a file's bytes")
        if (path := _SAME_FOLDER.sub("", name.removeprefix(FILE_PREFIX))) in files:
            raise InvalidRequest(f"the file {brief(path)} is given twice")
        files[path] = data
    return files


class ModelLoader:
    """Gives workers their orders. Its methods raise `BatchlineError`.

    Each model has one standing order. A load replaces it, and waits for every worker's outcome.
    If the load fails, it withdraws its order, which puts back the one that it replaced.

    So the replaced order's upload must stay until the load, or a later one, has succeeded, and is
    deleted then. A load that fails deletes its own upload.
    """

    def __init__(self, fleet: FleetAccess) -> None:
        self._fleet = fleet

    async def load(self, name: str, config: str | None, files: dict[str, bytes]) -> None:
        """Returns once every worker that has the model serves it, as its files now are.

        With `files`, every worker has the model, and they take the place of its folder.
        """
        view, orders = await self._prepare(name)
        upload = _checked_upload(view, config, files) if files else None
        # Shielded, so that a caller that hangs up leaves no failed order for later workers.
        await asyncio.shield(self._load(name, config, upload, orders))

    async def unload(self, name: str, *, dependents: bool) -> None:
        """Returns once the model takes no new requests. Workers finish those that are queued."""
        view, orders = await self._prepare(name)
        names = [name]
        if dependents:
            # Also unload the steps that were loaded only as steps, unless another model uses them.
            implied = {step for step in view.steps(name) if step in orders and orders[step].implied}
            others = view.models.keys() - implied - {name}
            names += implied.difference(*(view.steps(other) for other in others))
        # Shielded, so that a caller that hangs up leaves no uploaded files in Redis.
        await asyncio.shield(self._carry_out({each: Order(load=False) for each in names}))

    async def _load(
        self, name: str, config: str | None, upload: Upload | None, earlier: dict[str, Order]
    ) -> None:
        """Carry out a load. `earlier` has every model's standing order from before this call."""
        order = Order(load=True, config=config)
        if upload is not None:
            stored = await self._fleet.run(
                lambda broker: store_upload(broker, upload), is_long=True
            )
            order = Order.of_upload(stored)
        before = (await self._give({name: order})).get(name)
        view, errors = await self._await_outcomes({name: order}, before)
        if errors or name not in view.models:
            await self._withdraw(name, order, before)
            await self._forget_upload(order)
            if errors:
                raise errors[0].within(f"failed to load {name!r}")
            raise NotFound(f"failed to load {name!r}: no worker's repository has such a model")
        await self._forget_upload(before)
        # The steps get orders too, for later workers, and so that they outlast their ensemble.
        steps = [s for s in sorted(view.steps(name)) if not (s in earlier and earlier[s].load)]
        await self._carry_out({step: Order(load=True, implied=True) for step in steps})

    async def _withdraw(self, name: str, order: Order, before: Order | None) -> None:
        """Put `before` back in the place of the failed `order`, unless a later call succeeds."""
        while not await self._fleet.run(lambda broker: withdraw_order(broker, name, order, before)):
            if not await self._await_reinstatement(name, order, before):
                return

    async def _await_reinstatement(self, name: str, order: Order, before: Order | None) -> bool:
        """Wait for the calls that have overtaken `order`, and return whether they have all failed
        and put it back. If one succeeds, this deletes the upload of `before`, which nobody needs.
        """
        due_s = time.monotonic() + _WITHDRAWAL_S
        while (standing := (await self._fleet.run(read_orders)).get(name)) != order:
            if standing is None or standing == before or time.monotonic() > due_s:
                return False
            errors = _errors_once_done(await self._fleet.current(), {name: standing})
            # An unload is never withdrawn, and nor is a load that has succeeded.
            if not standing.load or (errors == [] and name in (await self._fleet.current()).models):
                await self._forget_upload(before)
                return False
            if errors is None:  # Workers are still loading, so no withdrawal is overdue yet.
                due_s = time.monotonic() + _WITHDRAWAL_S
            await asyncio.sleep(_POLL_S)
        return True

    async def _forget_upload(self, order: Order | None) -> None:
        """Delete the order's upload, unless the order stands again, as it may after a failover."""
        upload = order.upload if order else None
        if upload and order not in (await self._fleet.run(read_orders)).values():
            await self._fleet.run(lambda broker: delete_upload(broker, upload))

    async def _prepare(self, name: str) -> tuple[FleetView, dict[str, Order]]:
        """Check that the call is allowed. Returns the fleet and its standing orders."""
        view = await self._fleet.current()
        if not any(worker.takes_orders for worker in view.workers):
            raise Unavailable(
                "explicit model load / unload is not allowed unless the workers run with "
                "--model-control-mode explicit"
            )
        if not is_safe_name(name):
            raise NotFound(f"there is no model {brief(name)}")
        return view, await self._fleet.run(read_orders)

    async def _carry_out(self, orders: dict[str, Order]) -> None:
        """Give orders that are never withdrawn, and wait until workers have carried them out."""
        for before in (await self._give(orders)).values():
            await self._forget_upload(before)
        await self._await_outcomes(orders)

    async def _give(self, orders: dict[str, Order]) -> dict[str, Order]:
        return await self._fleet.run(lambda broker: give_orders(broker, orders))

    async def _await_outcomes(
        self, orders: dict[str, Order], before: Order | None = None
    ) -> tuple[FleetView, list[BatchlineError]]:
        """Wait until the live workers have carried these out. Returns their errors.

        `before` is the order that a load has replaced.
        """
        while True:
            # A later order that says the same is as good as ours.
            standing = await self._fleet.run(read_orders)
            for name, ours in orders.items():
                later = standing.get(name, Order(load=False))
                if ours.implied or later.says_same_as(ours):
                    continue
                if not (ours.load and await self._await_reinstatement(name, ours, before)):
                    raise Unavailable(f"another call has loaded or unloaded {name!r} meanwhile")
                standing[name] = ours
            awaited = {name: standing[name] for name in orders.keys() & standing.keys()}
            if (errors := _errors_once_done(await self._fleet.current(), awaited)) is not None:
                # Read again: a view reads models before outcomes, so its models may be older.
                return await self._fleet.current(), errors
            await asyncio.sleep(_POLL_S)


def _errors_once_done(view: FleetView, orders: Mapping[str, Order]) -> list[BatchlineError] | None:
    """The workers' errors with these orders. None while any worker has yet to carry one out."""
    if not any(worker.takes_orders for worker in view.workers):
        return [Unavailable("every worker has stopped meanwhile")]
    outcomes = [
        (worker.outcomes.get(name, OrderOutcome()), order.revision)
        for worker in view.workers
        if worker.outcomes is not None
        for name, order in orders.items()
    ]
    if any(done.revision != revision for done, revision in outcomes):
        return None
    return [InvalidRequest(done.error) for done, _ in outcomes if done.error]


def _checked_upload(view: FleetView, config: str | None, files: dict[str, bytes]) -> Upload:
    if not all(worker.takes_uploads for worker in view.workers if worker.takes_orders):
        raise Unsupported(
            "a load cannot carry files unless every worker runs with --allow-load-files true"
        )
    if not config:
        raise InvalidRequest("a load that carries files also needs the parameter 'config'")
    return Upload(config, files)
