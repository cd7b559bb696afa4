"""An ensemble's graph, worked out once so that each request only has to follow it."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.config import ModelConfig, Step
from ...core.errors import InvalidRequest
from ...core.graph import check_ensemble, needed_steps
from ...core.normalize import Normalizer
from ...core.shapes import Shape, across_batching
from ...core.stored import references
from ...core.tensor import Tensor, with_data


class Read(NamedTuple):
    """An ensemble tensor, as one step's input or as the ensemble's output."""

    name: str
    tensor: str
    #: Set if only one of the tensor's writer and reader has a batch dimension, so that `adapt`
    #: must reshape it: the reader's dims, and whether the reader is the one that batches.
    crossing: tuple[Shape, bool] | None
    #: A decoupled step writes the tensor, or feeds the step that does.
    is_streamed: bool
    #: The tensor is no input, but says whether the step runs.
    is_condition: bool = False

    def adapt(self, tensor: Tensor) -> Tensor:
        if self.crossing is None:
            return tensor
        return tensor.with_shape(across_batching(tensor.shape, *self.crossing))


@dataclass(frozen=True, slots=True, eq=False)
class PlannedStep:
    """A step of the configuration, with all that can be worked out before a request comes."""

    declared: Step
    config: ModelConfig
    #: Set if the step is an ensemble itself.
    nested: "Ensemble | None"
    reads: tuple[Read, ...]
    #: The outputs that something reads, and the tensors that they become.
    writes: dict[str, str]
    #: The keys of `writes`, which are the outputs that the step's request asks for.
    outputs: tuple[str, ...]
    #: The step has no condition, and takes its tensors in the shapes that they have.
    is_plain: bool
    #: The input whose first dimension gives the step's rows, which count against an instance's
    #: credit. None if the model does not batch requests together, and each then counts as one row.
    counted_input: str | None
    #: The outputs that nothing needs in main memory, each with the models that read it.
    gpu_readers: dict[str, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Plan:
    """The part of the graph that leads to one set of outputs."""

    #: How many different tensors each step waits for. Steps come after those that feed them.
    awaited: dict[PlannedStep, int]
    readers: dict[str, list[PlannedStep]]
    #: How often each tensor is read, by steps and as an output. It is freed after that.
    read_counts: dict[str, int]
    outputs: tuple[Read, ...]
    #: The tensors without which some step cannot run.
    required: frozenset[str]


class Ensemble:
    """Keeps the configurations that it was made with. Raises `ConfigError` for a faulty graph."""

    def __init__(self, config: ModelConfig, models: Mapping[str, ModelConfig]) -> None:
        check_ensemble(config, models)
        self.config = config
        self.normalize = Normalizer(config)
        self._models = {step.model: models[step.model] for step in config.steps}
        self._nested = {n: Ensemble(c, models) for n, c in self._models.items() if c.is_ensemble}
        self._needs = {name: self._models_for(name) for name in config.outputs}
        #: The models that workers run for the ensemble, at any depth.
        self.leaves: set[str] = self._models.keys() - self._nested.keys()
        for nested in self._nested.values():
            self.leaves |= nested.leaves
        has_policies = any(models[leaf].queueing.has_policies for leaf in self.leaves)
        #: Whether requests may travel together. A queue policy counts and times each by itself.
        self.takes_cohorts = config.takes_cohorts and not has_policies
        #: The outputs that no step writes, because they have the name of an input.
        self.echoes = config.outputs.keys() & config.inputs.keys()
        #: The leaves that no `when` can make a request skip.
        self.unconditional = self._unconditional_leaves()

        #: For each tensor, whether its writer gives it a batch dimension.
        self._batched = {name: spec.batched for name, spec in config.inputs.items()}
        for step in config.steps:
            for name, tensor in step.output_map.items():
                self._batched[tensor] = self._models[step.model].outputs[name].batched
        self.plan = functools.lru_cache(maxsize=256)(self._plan)

    def needs(self, outputs: Iterable[str]) -> frozenset[str]:
        """The leaves that these outputs depend on. If none is named, all outputs are meant."""
        names = (self._needs.keys() & outputs) or self._needs
        return frozenset().union(*(self._needs[name] for name in names))

    def with_echoes_copied(
        self, inputs: Mapping[str, Tensor], outputs: Iterable[str]
    ) -> dict[str, Tensor]:
        """The inputs, with those that are also wanted as outputs copied to plain bytes. A response
        must not refer to its request's arena block or stored object, which ends with the request.
        """
        echoed = {name: inputs[name] for name in self.echoes.intersection(inputs, outputs)}
        for name, _ in references(echoed):
            raise InvalidRequest(
                f"{self.config}: input {name!r} is in a payload store, so it cannot be returned "
                "as an output; ask only for the others"
            )
        return {**inputs, **{name: with_data(t, bytes(t.data)) for name, t in echoed.items()}}

    def _models_for(self, output: str) -> frozenset[str]:
        models: set[str] = set()
        for step in needed_steps(self.config, [output]):
            nested = self._nested.get(step.model)
            models |= nested.needs(step.output_map) if nested else {step.model}
        return frozenset(models)

    def _unconditional_leaves(self) -> set[str]:
        models: set[str] = set()
        may_be_skipped: set[str] = set()
        for step in needed_steps(self.config, self.config.outputs):
            inputs = self._models[step.model].inputs
            required = (t for name, t in step.input_map.items() if not inputs[name].optional)
            if step.condition or not may_be_skipped.isdisjoint(required):
                may_be_skipped.update(step.output_map.values())
            elif nested := self._nested.get(step.model):
                models |= nested.unconditional
            else:
                models.add(step.model)
        return models

    def _plan(self, outputs: tuple[str, ...]) -> Plan:
        steps = needed_steps(self.config, outputs)
        read_counts = Counter(outputs)
        for step in steps:
            read_counts.update(step.tensors_read)

        awaited: dict[PlannedStep, int] = {}
        readers: dict[str, list[PlannedStep]] = {}
        for step in steps:
            planned = self._plan_step(step, read_counts, self._gpu_readers(step, steps, outputs))
            tensors = set(step.tensors_read)
            awaited[planned] = len(tensors)
            for tensor in tensors:
                readers.setdefault(tensor, []).append(planned)
        specs = (self.config.outputs[name] for name in outputs)
        reads = tuple(self._read(s.name, s.name, s.model_dims, s.batched) for s in specs)
        required = frozenset(
            read.tensor
            for step in awaited
            for read in step.reads
            if read.is_condition or not step.config.inputs[read.name].optional
        )
        return Plan(awaited, readers, dict(read_counts), reads, required)

    def _plan_step(
        self, step: Step, read_counts: Mapping[str, int], gpu_readers: dict[str, tuple[str, ...]]
    ) -> PlannedStep:
        model = self._models[step.model]
        reads = tuple(
            self._read(name, tensor, model.inputs[name].dims, model.inputs[name].batched)
            for name, tensor in step.input_map.items()
        )
        if step.condition:
            is_streamed = self._is_streamed(step.condition)
            reads += (Read("", step.condition, None, is_streamed, is_condition=True),)
        writes = {name: tensor for name, tensor in step.output_map.items() if tensor in read_counts}
        is_plain = not any(read.crossing or read.is_condition for read in reads)
        batched = (model.inputs[name] for name in step.input_map if model.inputs[name].batched)
        # Prefer a required input, since an optional one may be missing from a request.
        counted = min(batched, key=lambda spec: spec.optional, default=None)
        counted_input = counted.name if counted and model.batching.merges else None
        nested = self._nested.get(step.model)
        return PlannedStep(
            step, model, nested, reads, writes, tuple(writes), is_plain, counted_input, gpu_readers
        )

    def _gpu_readers(
        self, step: Step, steps: Sequence[Step], outputs: tuple[str, ...]
    ) -> dict[str, tuple[str, ...]]:
        """The step's outputs that may stay on a GPU, each with the models that read it. Responses,
        conditions, shape tensors and whatever goes through Redis need main memory.
        """
        if self._models[step.model].caches_responses:
            return {}
        on_host = {*outputs, *(other.condition for other in steps)}
        for other in steps:
            model = self._models[other.model]
            needs_host = model.is_ensemble or model.stateful or model.caches_responses
            on_host.update(
                tensor
                for name, tensor in other.input_map.items()
                if needs_host or model.inputs[name].is_shape_tensor
            )
        return {
            name: tuple(other.model for other in steps if tensor in other.input_map.values())
            for name, tensor in step.output_map.items()
            if tensor not in on_host
        }

    def _is_streamed(self, tensor: str) -> bool:
        steps = needed_steps(self.config, [tensor]) if self.config.decoupled else ()
        return any(self._models[step.model].decoupled for step in steps)

    def _read(self, name: str, tensor: str, dims: Shape, batched: bool) -> Read:
        crossing = None if self._batched[tensor] == batched else (dims, batched)
        return Read(name, tensor, crossing, self._is_streamed(tensor))
