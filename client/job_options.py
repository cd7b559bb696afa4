"""What a job has beyond its request, and the ways in which Redis can refuse it for that."""

import math
from dataclasses import dataclass
from typing import Any

from ..core.errors import InvalidRequest
from ..core.messages import REPLY_JOB, REPLY_STREAM
from ..core.names import brief
from .requests import checked_name

#: Why scripts/admit.lua refuses a job, which it says in place of a digest. `taken` explains each.
FOREIGN_JOB, FOREIGN_SET, OTHER_SET = "foreign job", "foreign set", "other set"
#: The script's answer to a retry if someone else has retried or deleted the job first.
NOT_FAILED = "not failed"


class Taken(InvalidRequest):
    """A job's id, or a job set's name, is in use by another tenant or in another set."""


@dataclass(frozen=True, slots=True)
class JobOptions:
    reply: str = REPLY_JOB
    job_set: str | None = None
    #: The URL to tell when the set ends; or with no set, when the job does.
    callback: str | None = None
    #: Free text that is kept with the job. A gateway records here how to present the outputs.
    note: str | None = None
    #: How long the set's results stay once it has ended, in place of `result_ttl_seconds`.
    keep_s: float | None = None

    def extras(self, tenant: str | None) -> dict[str, Any]:
        """These options as `Admission.extras`, under the names that scripts/admit.lua reads."""
        extras: dict[str, Any] = {"set": self.job_set} if self.job_set else {}
        if tenant:
            extras["tenant"] = tenant
        if self.callback:
            extras["callback"] = self.callback
        if self.keep_s:
            extras["keep_ms"] = math.ceil(self.keep_s * 1000)
        return extras


def job_options(
    reply_to: str | None = None,
    job_set: str | None = None,
    callback: str | None = None,
    keep_s: float | None = None,
) -> JobOptions:
    """From a caller's arguments. The callback is checked when the job is submitted."""
    reply = REPLY_JOB if reply_to is None else REPLY_STREAM + checked_name("stream", reply_to)
    job_set = None if job_set is None else checked_name("job set", job_set)
    return JobOptions(reply, job_set, callback, keep_s=keep_s)


def taken(reason: str, model: str, request_id: str, job_set: str | None) -> Taken:
    job = f"the job {brief(request_id)}"
    problem = {
        FOREIGN_JOB: f"{job} belongs to another tenant; use another id",
        FOREIGN_SET: f"the job set {job_set!r} belongs to another tenant; use another name",
        OTHER_SET: f"{job} exists outside the job set {job_set!r}; use another id",
    }[reason]
    return Taken(f"model {model!r}: {problem}")
