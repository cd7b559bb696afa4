"""The sequences that an instance holds: their slots, their state, and their control inputs."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeGuard

from ...broker.queue.delivery import NextOwner, QueueDelivery, breaks_sequence
from ...core.config import ModelConfig
from ...core.convert import to_tensor
from ...core.datatypes import BYTES
from ...core.errors import BatchlineError, InvalidRequest, Unavailable
from ...core.messages import Request, Result
from ...core.scheduling import Control, State
from ...core.shapes import fits, reshaped
from ...core.tensor import Tensor
from .task import Origin, Task, control_flag


@dataclass(slots=True)
class _Sequence:
    slot: int
    #: `request.state`, and the implicit state by its input's name.
    state: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Sequences:
    """Owns the slots, and the state of the sequence in each. `initial` is the implicit state that
    a sequence starts with, by input.

    A request goes through `make_current` and `enter`, and its result through `keep_state` and
    `conclude`.
    """

    def __init__(self, config: ModelConfig, initial: dict[str, Tensor]) -> None:
        assert config.sequencing is not None
        self._config = config
        self._settings = config.sequencing
        self._initial = initial
        self._held: dict[str, _Sequence] = {}
        #: A heap, so that the lowest slot is used first and a direct batch has few empty rows.
        self._free_slots = list(range(self._settings.slots))
        #: For each sequence that has a request here, the latest delivery of one.
        self._current: dict[str | None, QueueDelivery] = {}
        #: When each of the other sequences expires, the earliest first.
        self._expiries_s: OrderedDict[str, float] = OrderedDict()

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __len__(self) -> int:
        return len(self._held)

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def has_slot_for(self, start: QueueDelivery) -> bool:
        """Whether a sequence can start here. Starts are read only while a slot is free, but one
        that was taken back from a dead instance comes by the retry queue, which is always read.
        """
        return bool(self._free_slots) or not start.sequence or start.sequence in self._held

    def make_current(self, delivery: QueueDelivery) -> QueueDelivery | None:
        """Make a delivery its sequence's latest. Returns the one before, if that is still here.

        Redis releases one request of a sequence at a time. So the earlier one has been taken back,
        and must neither run nor have a say in what becomes of the sequence.
        """
        stale = self._current.get(delivery.sequence)
        self._current[delivery.sequence] = delivery
        return stale

    def enter(self, delivery: QueueDelivery, task: Task) -> None:
        """Give a task its slot, its implicit state and its control inputs.

        Raises if the request continues a sequence that this instance does not hold.
        """
        name = delivery.sequence or ""
        is_ours = delivery.sequence_is_ours
        request = task.request
        sequence = self._held.get(name)
        if not request.sequence_start and (sequence is None or not is_ours):
            self.drop(name)
            raise self._not_started(request, delivery.lost or delivery.retried or is_ours)
        tensors = sequence.tensors if sequence and not request.sequence_start else {}
        add_sequence_inputs(task, self._initial | tensors)
        if sequence is None or request.sequence_start:
            slot = sequence.slot if sequence else heapq.heappop(self._free_slots)
            sequence = self._held[name] = _Sequence(slot)
        self._expiries_s.pop(name, None)
        task.slot, task.state = sequence.slot, sequence.state

    def keep_state(self, task: Task, result: Result) -> None:
        """Move the implicit state out of a response, and into its sequence."""
        if not self._is_current(origin := task.origin):
            return
        for state in self._settings.states:
            if (tensor := result.outputs.get(state.output)) is not None:
                if sequence := self._held.get(origin.sequence or ""):
                    sequence.tensors[state.input] = _as_input(task.config, state, tensor)
                if _is_hidden(state.output, task):
                    del result.outputs[state.output]

    def conclude(self, origin: Origin, final: Result, now_s: float) -> None:
        """End the request's sequence, or else claim its next request for this instance."""
        if not self._is_current(origin):
            return
        del self._current[origin.sequence]
        name = origin.sequence or ""
        if origin.request.sequence_end or breaks_sequence(final):
            self.drop(name)
        elif name in self._held:
            self.start_idle_timer(name, now_s)
            origin.next_owner = NextOwner.THIS_CONSUMER

    def start_idle_timer(self, name: str, now_s: float) -> None:
        """Start the time for which a sequence may be idle."""
        if name in self._held:
            self._expiries_s[name] = now_s + self._settings.idle_s
            self._expiries_s.move_to_end(name)

    def drop(self, name: str) -> None:
        self._expiries_s.pop(name, None)
        if sequence := self._held.pop(name, None):
            heapq.heappush(self._free_slots, sequence.slot)

    def next_expiry_s(self) -> float:
        return next(iter(self._expiries_s.values()), math.inf)

    def expired(self, now_s: float) -> list[str]:
        return list(takewhile(lambda name: self._expiries_s[name] <= now_s, self._expiries_s))

    def _is_current(self, origin: Origin | None) -> TypeGuard[QueueDelivery]:
        return isinstance(origin, QueueDelivery) and self._current.get(origin.sequence) is origin

    def _not_started(self, request: Request, was_lost: bool) -> BatchlineError:
        if was_lost:
            return self._config.sequence_lost(request.sequence_id)
        return InvalidRequest(
            f"{self._config}: sequence {request.sequence_id!r} has not started, has ended or was "
            "idle for too long; its first request needs the START flag, sequence_start=True"
        )


def hidden_outputs(task: Task) -> list[str]:
    """The implicit state that the task's caller does not get."""
    states = task.config.sequencing.states if task.config.sequencing else ()
    return [state.output for state in states if _is_hidden(state.output, task)]


def _as_input(config: ModelConfig, state: State, tensor: Tensor) -> Tensor:
    """Undoes the `reshape` of the state's output, if the model's own shape fits the state."""
    spec = config.outputs.get(state.output)
    if spec is None or spec.dims == spec.model_dims:
        return tensor
    shape = reshaped(tensor.shape, spec.full_dims, spec.full_model_dims)
    dims = shape[1:] if config.max_batch_size else shape
    return tensor.with_shape(shape) if fits(state.dims, dims) else tensor


def _is_hidden(output: str, task: Task) -> bool:
    return output not in (task.request.outputs or task.config.outputs)


def loss_of_sequences(tasks: Sequence[Task], raised: Exception) -> Unavailable | None:
    """If a batch that raised had several sequences in it, the error for each of its requests.

    Nobody knows how far it got with each, and a second run could apply a request twice.
    """
    if sum(task.config.stateful and not task.filler for task in tasks) < 2:
        return None
    return Unavailable(
        f"{tasks[0].config}: a request in this batch raised {type(raised).__name__}, "
        "so the sequence's state is lost; start it again"
    )


def add_sequence_inputs(task: Task, state: dict[str, Tensor]) -> None:
    """Add the inputs that a caller does not send: the implicit state, and the controls."""
    config = task.config
    assert config.sequencing is not None
    task.batch_key = (task.batch_key, *(tensor.shape for tensor in state.values()))
    controls = control_inputs(config, config.sequencing.controls, task.request)
    task.inputs = task.inputs | state | controls
    state_outputs = (each.output for each in config.sequencing.states)
    task.outputs = tuple(dict.fromkeys((*task.outputs, *state_outputs)))


def control_inputs(
    config: ModelConfig, controls: tuple[Control, ...], request: Request
) -> dict[str, Tensor]:
    shape = (1, 1) if config.max_batch_size > 0 else (1,)
    flags = {"START": request.sequence_start, "END": request.sequence_end, "READY": True}
    return {
        control.name: _id_tensor(config, control, request).with_shape(shape)
        if control.kind == "CORRID"
        else control_flag(control, flags[control.kind], shape)
        for control in controls
    }


def _id_tensor(config: ModelConfig, control: Control, request: Request) -> Tensor:
    value = str(request.sequence_id) if control.datatype == BYTES else request.sequence_id
    try:
        return to_tensor(value, control.datatype)
    except ValueError as error:
        raise InvalidRequest(
            f"{config}: as the control {control.name!r}, sequence_id {error}"
        ) from None
