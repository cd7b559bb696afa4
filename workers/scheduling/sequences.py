"""The sequences that an instance holds: their slots, their state, and their control inputs."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...core.config import ModelConfig
from ...core.convert import to_tensor
from ...core.datatypes import BYTES
from ...core.errors import BatchlineError, InvalidRequest, Unavailable
from ...core.messages import Request, Result
from ...core.scheduling import Control
from ...core.tensor import Tensor
from .task import Task, control_flag


@dataclass(slots=True)
class _Sequence:
    slot: int
    #: `request.state`, and the implicit state by its input's name.
    state: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: When the sequence expires. Infinite while it has a request here.
    idle_until_s: float = math.inf


class Sequences:
    """Owns the slots, and the state of the sequence in each. `initial` is the implicit state that
    a sequence starts with, by input.
    """

    def __init__(self, config: ModelConfig, initial: dict[str, Tensor]) -> None:
        assert config.sequencing is not None
        self._config, self._settings, self._initial = config, config.sequencing, initial
        self._held: dict[str, _Sequence] = {}
        self._free = list(range(self._settings.slots))

    def __contains__(self, name: object) -> bool:
        return name in self._held

    def __len__(self) -> int:
        return len(self._held)

    @property
    def free_slots(self) -> int:
        return len(self._free)

    def has_room_for(self, name: str) -> bool:
        return bool(self._free) or name in self._held

    def enter(self, name: str, task: Task, *, is_ours: bool, was_lost: bool) -> None:
        """Give a task its slot and its hidden inputs. `is_ours` is whether Redis agrees on that."""
        request, sequence = task.request, self._held.get(name)
        if not request.sequence_start and (sequence is None or not is_ours):
            self.drop(name)
            raise self._not_started(request, was_lost or is_ours)
        tensors = sequence.tensors if sequence and not request.sequence_start else {}
        add_sequence_inputs(task, self._initial | tensors)
        if sequence is None or request.sequence_start:
            slot = sequence.slot if sequence else heapq.heappop(self._free)
            sequence = self._held[name] = _Sequence(slot)
        sequence.idle_until_s = math.inf
        task.slot, task.state = sequence.slot, sequence.state

    def keep_state(self, name: str, task: Task, result: Result) -> None:
        """Move the implicit state out of a response, and into its sequence."""
        for state in self._settings.states:
            if (tensor := result.outputs.get(state.output)) is not None:
                if sequence := self._held.get(name):
                    sequence.tensors[state.input] = tensor
                if _is_hidden(state.output, task):
                    del result.outputs[state.output]

    def rest(self, name: str, now_s: float) -> None:
        """Start the time for which a sequence may be idle."""
        if sequence := self._held.get(name):
            sequence.idle_until_s = now_s + self._settings.idle_s

    def drop(self, name: str) -> None:
        if sequence := self._held.pop(name, None):
            heapq.heappush(self._free, sequence.slot)

    def next_expiry_s(self) -> float:
        return min((sequence.idle_until_s for sequence in self._held.values()), default=math.inf)

    def idle(self, now_s: float) -> list[str]:
        return [name for name, sequence in self._held.items() if sequence.idle_until_s <= now_s]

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
