"""The key layout, which docs/wire-format.md explains."""

import hashlib

from ..core.messages import REPLY_INBOX

GROUP = "consumers"

_SHARD = 0


class ModelKeys:
    """One model's keys. They share a hash tag, so one script can touch them all on a cluster."""

    def __init__(self, namespace: str, model: str) -> None:
        self._tag = tag = f"{{{namespace}:{model}:{_SHARD}}}"
        self.intake = f"{tag}:queue"
        self.retry = f"{tag}:queue:retry"
        self.queues = f"{tag}:queues"
        self.load = f"{tag}:load"
        self.progress = f"{tag}:progress"
        self.job_events = f"{tag}:job-events"
        self.dead = f"{tag}:dead"
        self.statistics = f"{tag}:statistics"

    def pinned(self, version: int) -> str:
        return f"{self.intake}:v{version}"

    def pinned_version(self, queue: str) -> int | None:
        """The inverse of `pinned`, or None for another kind of queue."""
        number = queue.removeprefix(f"{self.intake}:v")
        return int(number) if number.isdigit() else None

    def job(self, key: str) -> str:
        return f"{self._tag}:job:{key}"

    def inbox(self, reply: str) -> str:
        return f"{self._tag}:inbox:{reply.removeprefix(REPLY_INBOX)}"


class RegistryKeys:
    def __init__(self, namespace: str) -> None:
        self.models = f"{{{namespace}}}:models"
        self.members = f"{{{namespace}}}:members"
        self.leases = f"{{{namespace}}}:leases"
        self.changes = f"{{{namespace}}}:changes"


def job_key(request_id: str) -> str:
    """Ids are the caller's own text; a hash makes any of them safe in a key."""
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]


def entry_time_s(entry_id: bytes) -> float:
    """When a stream entry was added, on Redis's clock. Rounded up, so nothing expires early."""
    return (int(entry_id.partition(b"-")[0]) + 1) / 1000
