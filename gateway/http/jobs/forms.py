"""The two forms of a job, that of `/infer` and the flat one of `/generate`, and its reports."""

import json
from datetime import datetime
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct, field

from ....broker.queue.job_listing import JobInfo
from ....core.errors import BatchlineError
from ....core.messages import Result
from ... import statuses
from ...calls import Call
from .. import generate_codec, infer_codec
from ..infer_codec import Encoding

Report = dict[str, object]


class _Note(Struct, array_like=True):
    """A `JobForm` as it is stored with a job: the JSON array that `JobForm.note` writes."""

    outputs: dict[str, Annotated[int, Meta(ge=0)]]
    is_binary: bool
    binary_outputs: dict[str, bool]
    form: str = ""


class JobForm(Struct):
    """How a job's submitter wants its outputs. The job keeps this as its note."""

    #: As in `Call.outputs`.
    outputs: dict[str, int] = field(default_factory=dict)
    encoding: Encoding = field(default_factory=Encoding)
    is_flat: bool = False

    @classmethod
    def decode(cls, call: Call, members: dict[str, Any], binary: bytes = b"") -> Self:
        """Fill in the call from a body of either form."""
        if binary or has_tensors(call, members):
            encoding = infer_codec.decode(call, members, binary)
            return cls(call.outputs, encoding)
        generate_codec.decode_members(call, members)
        return cls(is_flat=True)

    @classmethod
    def from_note(cls, note: bytes | None) -> Self:
        """The form that a job was submitted in.

        A job from another kind of client has no note, or a foreign one, and gets the default form.
        """
        try:
            kept = msgspec.json.decode(note or b"", type=_Note)
        except (ValueError, RecursionError):
            return cls()
        return cls(kept.outputs, Encoding(kept.is_binary, kept.binary_outputs), kept.form == "flat")

    @property
    def note(self) -> str:
        note = [self.outputs, self.encoding.default, self.encoding.outputs]
        return json.dumps([*note, "flat"] if self.is_flat else note)

    def as_asked(self, flat: bool | None, binary: bool | None) -> "JobForm":
        """This form, overridden by a reader's query options. None keeps the submitter's choice."""
        encoding = self.encoding if binary is None else Encoding(default=binary)
        if flat is None:
            flat = self.is_flat and not binary
        return JobForm(self.outputs, encoding, flat)

    def encode(self, call: Call, result: Result, status: str | None = None) -> list[bytes]:
        """The JSON, and then the bytes of each binary output."""
        call.outputs = self.outputs
        if self.is_flat:
            return [generate_codec.encode(call.answer(result), status)]
        return infer_codec.encode(call.answer(result), self.encoding, status)


def has_tensors(call: Call, members: dict[str, Any]) -> bool:
    """Whether a body has the form of `/infer`, with a list of tensors in `inputs`, or is flat.

    If the model itself has an input called `inputs`, the value decides: tensors are JSON objects,
    which a flat input never holds.
    """
    if "inputs" not in call.config.inputs:
        return "inputs" in members or _lacks_inputs(call, members)
    inputs = members.get("inputs")
    return isinstance(inputs, list) and all(isinstance(item, dict) for item in inputs[:1])


def _lacks_inputs(call: Call, members: dict[str, Any]) -> bool:
    """Whether a body has at most `id` and `outputs`, though the model has required inputs.

    It is read in the form of `/infer`, so that its error says that it lacks `inputs`.
    """
    return members.keys() <= {"id", "outputs"} and any(
        not spec.optional and name not in members for name, spec in call.config.inputs.items()
    )


def status_report(call: Call, status: str, error: BatchlineError | None = None) -> Report:
    return {"id": call.id, "status": status, "model_name": call.config.name} | error_report(error)


def error_report(error: BatchlineError | None) -> Report:
    return {} if error is None else {"error": statuses.message(error), "code": error.code}


def info_report(job: JobInfo) -> Report:
    return {
        "id": job.id,
        "status": job.status,
        "job_set": job.job_set,
        "tenant": job.tenant,
        "attempts": job.attempts,
        "submitted": timestamp(job.submitted),
        "started": timestamp(job.started),
        "finished": timestamp(job.finished),
        **error_report(job.error),
    }


def timestamp(moment: datetime | None) -> str | None:
    """RFC 3339, always of one length, so that the texts sort as the times do."""
    return None if moment is None else f"{moment:%Y-%m-%dT%H:%M:%S.%f}Z"
