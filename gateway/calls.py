"""An inference request, whichever protocol it came by, and the rules that the protocols share."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from msgspec import Struct, field

from ..core.config import ModelConfig
from ..core.datatypes import BYTES
from ..core.errors import InvalidRequest
from ..core.messages import Result, checked_options, is_text
from ..core.names import brief
from ..core.shapes import Shape
from ..core.tensor import LARGE_BYTES, Tensor, as_tensor, checked_tensor, typed_data_size
from .callers import OPERATOR, Caller
from .classification import classify
from .shared_memory import REGION, Extent, Regions
from .statuses import TooLarge

Data = TypeVar("Data")

SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
_NO_SEQUENCE = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
#: The most characters in a request's id.
MAX_ID_LENGTH = 65_536
#: The most parameters in a request. Its inputs and its outputs each have the same limit.
MAX_ITEMS = 4096
#: A `queue_timeout` must be below 1e9 s, so a `timeout` parameter this long is taken as none.
_NO_TIMEOUT_US = 10**15


def _binary_tensor(datatype: str, shape: Shape, data: Any) -> Tensor:
    """A tensor of raw bytes. Raises `ValueError` if they do not fit the datatype and shape.

    Large data stays a view of the request's buffer, since `AsyncClient` copies it anyway.
    """
    if (size := len(data)) != typed_data_size(datatype, shape) or datatype == BYTES:
        return checked_tensor(datatype, shape, bytes(data))
    return as_tensor((datatype, shape, data if size >= LARGE_BYTES else bytes(data)))


class Call(Struct):
    """One request, which a codec fills in. Its methods raise `InvalidRequest`."""

    config: ModelConfig
    #: Fields of the `Request`, which are not checked yet.
    options: dict[str, Any]
    regions: Regions = Regions()
    caller: Caller = OPERATOR
    inputs: dict[str, Tensor] = field(default_factory=dict)
    #: Each requested output's `classification`: how many top classes to send, or 0 for the tensor.
    outputs: dict[str, int] = field(default_factory=dict)
    #: The outputs that are to be written to shared memory, if any are.
    extents: dict[str, Extent] | None = None
    id: str = ""

    def set_id(self, request_id: str) -> None:
        if len(request_id) > MAX_ID_LENGTH:
            raise TooLarge(f"{self.config}: the id has more than {MAX_ID_LENGTH:,} characters")
        if not is_text(request_id):
            raise self.invalid(
                f"id must be a string that UTF-8 can encode, not {brief(request_id)}"
            )
        self.id = request_id

    def add_input(
        self,
        name: str,
        datatype: str,
        shape: Shape,
        data: Data,
        read: Callable[[str, Shape, Data], Tensor] = _binary_tensor,
    ) -> None:
        """`read(datatype, shape, data)` builds the input's tensor, or raises `ValueError`."""
        if len(self.inputs) >= MAX_ITEMS:
            raise self.too_many("inputs")
        if name in self.inputs:
            raise self.invalid(f"input {brief(name)} is given twice")
        try:
            self.inputs[name] = read(datatype, shape, data)
        except ValueError as error:
            raise self.invalid(f"input {brief(name)} {error}") from None
        # `AsyncClient` lets a caller leave out the batch dimension, but KServe requires it.
        if len(shape) == 1 and (spec := self.config.inputs.get(name)) and spec.batched:
            raise self.invalid(
                f"input {name!r} has shape {list(shape)} but must have {list(spec.full_dims)} "
                "(the first dimension is the batch)"
            )

    def add_shared_input(
        self, name: str, datatype: str, shape: Shape, parameters: Mapping[str, Any]
    ) -> None:
        """Add an input that is in the caller's shared memory, from which it is copied at once."""
        extent = self._extent("input", name, parameters)
        most = self.regions.max_request_bytes
        if extent.size + sum(len(tensor.data) for tensor in self.inputs.values()) > most:
            raise TooLarge(
                f"the request's inputs have more than {most} bytes, "
                "the gateway's --max-request-bytes"
            )
        self.add_input(name, datatype, shape, extent.read())

    def add_output(self, name: str, parameters: Mapping[str, Any]) -> None:
        if len(self.outputs) >= MAX_ITEMS:
            raise self.too_many("outputs")
        classes = parameters.get("classification", 0)
        if type(classes) is not int or classes < 0:
            raise self.invalid(
                f"output {brief(name)}: classification must be a number of classes, "
                f"not {brief(classes)}"
            )
        if classes and (spec := self.config.outputs.get(name)) and spec.datatype == BYTES:
            raise self.invalid(f"output {name!r} is BYTES, which has no scores to classify")
        if REGION in parameters:
            self.extents = self.extents or {}
            self.extents[name] = self._extent("output", name, parameters)
        self.outputs[name] = classes

    def set_parameters(self, parameters: dict[str, Any]) -> None:
        """Take out the parameters that the protocol defines. The model gets the rest."""
        if len(parameters) > MAX_ITEMS:
            raise self.too_many("parameters")
        for name in (*SEQUENCE_PARAMETERS, "priority"):
            if name in parameters:
                self.options[name] = parameters.pop(name)
        timeout_us = parameters.pop("timeout", 0)
        if type(timeout_us) is not int or timeout_us < 0:
            raise self.invalid(f"timeout must be a number of microseconds, not {brief(timeout_us)}")
        if 0 < timeout_us < _NO_TIMEOUT_US:
            self.options["queue_timeout"] = timeout_us / 1e6
        if parameters:
            self.options["parameters"] = parameters

    def forward(self, headers: Mapping[str, str]) -> None:
        """Add forwarded headers as parameters. Call this after decoding, so that they override."""
        if headers:
            self.options["parameters"] = {**self.options.get("parameters", {}), **headers}

    def fields(self) -> dict[str, Any]:
        """The options as the fields of a `Request`, checked."""
        options, tenant = self.options, self.caller.tenant
        if tenant:
            options = options | {"tenant": tenant}
        if self.outputs:
            options = options | {"outputs": tuple(self.outputs)}
        try:
            fields = checked_options(options) if options else {}
        except ValueError as error:
            raise self.invalid(str(error)) from None
        if self.id:
            fields["id"] = self.id
        if self.caller.is_confined and (sequence_id := fields.get("sequence_id")):
            fields["sequence_id"] = self._own_sequence(sequence_id)
        return fields

    def answer(self, result: Result) -> "Answer":
        """Turn a model's result into an `Answer`, and write any outputs to shared memory."""
        config, outputs = self.config, result.outputs
        if self.outputs:
            outputs = {
                name: classify(config, name, outputs[name], classes) if classes else outputs[name]
                for name, classes in self.outputs.items()
                if name in outputs
            }
        parameters = {**result.parameters} if result.parameters else {}
        if config.is_ensemble:  # Triton's ensembles always give these parameters.
            parameters = _NO_SEQUENCE | parameters
            # A tenant gets back the sequence id that it sent, not the one that the model saw.
            sent_id = self.caller.is_confined and self.options.get("sequence_id")
            if sent_id and parameters["sequence_id"] == self.caller.own_sequence(sent_id):
                parameters["sequence_id"] = sent_id
        if (version := result.version) is None:
            version = self.options.get("version", config.versions[-1])
        answer = Answer(self.id, config.name, f"{version}", outputs, parameters, result.final)
        if self.extents:
            answer.shared = self.extents.keys() & outputs
            for name in answer.shared:
                self.extents[name].write(name, outputs[name].data)
        return answer

    def invalid(self, problem: str) -> InvalidRequest:
        return InvalidRequest(f"{self.config}: {problem}")

    def too_many(self, what: str) -> TooLarge:
        return TooLarge(f"{self.config}: the request has more than {MAX_ITEMS:,} {what}")

    def _own_sequence(self, sequence_id: int | str) -> int | str:
        controls = self.config.sequencing.controls if self.config.sequencing else ()
        if any(c.kind == "CORRID" and c.datatype.endswith("32") for c in controls):
            raise self.caller.refusal(
                f"call {self.config}, whose CORRID of 32 bits cannot keep tenants' sequences apart"
            )
        return self.caller.own_sequence(sequence_id)

    def _extent(self, kind: str, name: str, parameters: Mapping[str, Any]) -> Extent:
        if self.caller.is_confined:
            raise self.caller.refusal("use shared memory, whose regions are open to all")
        try:
            return self.regions.extent(parameters)
        except ValueError as error:
            raise self.invalid(f"{kind} {brief(name)} {error}") from None


class Answer(Struct):
    """A response, ready for a codec."""

    id: str
    model: str
    version: str
    outputs: dict[str, Tensor]
    parameters: dict[str, Any]
    final: bool
    #: This response only marks the end of a stream.
    is_bare_end: bool = False
    #: The outputs that have been written to shared memory. A codec leaves out their data.
    shared: Collection[str] = ()


def parse_version(text: str) -> int | None:
    """None stands for the newest version, which both "" and "-1" ask for."""
    if text in ("", "-1"):
        return None
    if not (text.isascii() and text.isdecimal() and len(text) < 19):  # 18 digits fit an int64.
        raise InvalidRequest(f"a model's version is a number, not {brief(text)}")
    return int(text)
