"""Decides whether instances that wait for each other's calls are deadlocked, and who gives way."""

from collections.abc import Collection, Mapping

from ...broker.fleet.view import FleetView
from ...broker.fleet.waits import CallWait
from .caller import ModelCall

# Redis does not show which instance has a call to an ensemble, a stateful model or an older
# version, so such a call is judged by its age.
#: From this age, it counts as stuck if all instances of a model that it needs are stuck.
_STUCK_BEHIND_ALL_S = 5.0
#: From this age, it counts as stuck if any one of them is.
_STUCK_BEHIND_ANY_S = 30.0


def blockers(
    view: FleetView, call: ModelCall, callers: Collection[str], holders: set[str], age_s: float
) -> list[frozenset[str]]:
    """Sets of instances, such that the call cannot be answered while all of any one set wait.

    `callers` are the instances in the chain of calls that led to this one. `holders` are those
    that may have read it from its queue; if there are none, any instance still could.
    """
    found: set[frozenset[str]] = set()
    for config, instances in view.needed_instances(call.model, call.version, call.outputs):
        is_step = config.name != call.model
        is_newest = call.version in (None, config.versions[-1])
        if is_newest and not (is_step or config.stateful):  # Redis shows who has such a call.
            return [frozenset(holders or instances)]
        if is_step and not config.stateful:  # A coordinator sends no step to the call's callers.
            instances = instances.difference(callers)
        if age_s >= _STUCK_BEHIND_ANY_S:
            found |= {frozenset([name]) for name in instances}
        elif age_s >= _STUCK_BEHIND_ALL_S and instances:
            found.add(frozenset(instances))
    return list(found)


def deadlock_to_break(instance: str, waits: Mapping[str, CallWait]) -> dict[str, CallWait]:
    """The waits of a deadlock in which this instance's call is the newest, or else none.

    Every instance works this out for itself, and only the newest call of a cycle gives way.
    """
    awaited = _awaited_by(instance, _stuck_behind(waits))
    newest = max(awaited, key=lambda name: (waits[name].since_s, name), default=None)
    return {name: waits[name] for name in awaited} if newest == instance else {}


def _stuck_behind(waits: Mapping[str, CallWait]) -> dict[str, set[str]]:
    """The instances whose calls can never be answered, each with those that it waits for."""
    # Assume that all are stuck, then drop each that has no wholly stuck set of blockers. Dropping
    # one may free others, so repeat until none is dropped.
    stuck = set(waits)
    while True:
        blocking = {name: [s for s in waits[name].blockers if s <= stuck] for name in stuck}
        if all(blocking.values()):
            return {name: set().union(*sets) for name, sets in blocking.items()}
        stuck = {name for name, sets in blocking.items() if sets}


def _awaited_by(instance: str, stuck_behind: Mapping[str, set[str]]) -> set[str]:
    """Every instance that this one waits for, directly or not. In a cycle, that includes it."""
    awaited: set[str] = set()
    nearest = stuck_behind.get(instance, set())
    while nearest:
        awaited |= nearest
        nearest = {other for name in nearest for other in stuck_behind[name]} - awaited
    return awaited
