"""The key layout, which docs/wire-format.md explains."""

import hashlib

from ..core.messages import REPLY_INBOX

GROUP = "consumers"

_SHARD = 0


class ModelKeys:
    """One model's keys. They share a hash tag, so one script can touch them all on a cluster."""

    def __init__(self, namespace: str, model: str) -> None:
        self.model = model
        self._tag = tag = f"{{{namespace}:{model}:{_SHARD}}}"
        self.intake = f"{tag}:queue"
        self.retry = f"{tag}:queue:retry"
        self.queues = f"{tag}:queues"
        self.load = f"{tag}:load"
        self.progress = f"{tag}:progress"
        self.deadlines = f"{tag}:deadlines"
        self.notices = f"{tag}:notices"
        self.job_events = f"{tag}:job-events"
        self.dead = f"{tag}:dead"
        self.statistics = f"{tag}:statistics"
        self.metrics = f"{tag}:metrics"
        self.cache = f"{tag}:cache"
        self.cache_uses = f"{tag}:cache:uses"
        #: The KEYS of a script that makes the rest from their tag.
        self.anchor = (self.load,)

    def queue(self, version: int | None, level: int = 0, *, late: bool = False) -> str:
        name = self.intake if version is None else f"{self.intake}:v{version}"
        return name + (f":p{level}" if level else "") + (":late" if late else "")

    def starts(self, version: int | None) -> str:
        """Where sequences wait for a slot."""
        return f"{self.queue(version)}:starts"

    def own_queue(self, instance: str) -> str:
        """Where the requests of the sequences that an instance holds go."""
        return f"{self.intake}:of:{instance}"

    def pinned_version(self, queue: str) -> int | None:
        number = queue.removeprefix(f"{self.intake}:v").partition(":")[0]
        return int(number) if number.isdigit() else None

    def queue_owner(self, queue: str) -> str | None:
        prefix = self.own_queue("")
        return queue.removeprefix(prefix) if queue.startswith(prefix) else None

    def gauges(self, instance: str) -> str:
        return f"{self.metrics}:of:{instance}"

    def job(self, key: str) -> str:
        return f"{self._tag}:job:{key}"

    def inbox(self, reply: str) -> str:
        return f"{self._tag}:inbox:{reply.removeprefix(REPLY_INBOX)}"

    def sender(self, name: str) -> str:
        return f"{self._tag}:sender:{name}"

    def stream(self, name: str) -> str:
        return f"{self._tag}:stream:{name}"


class RegistryKeys:
    def __init__(self, namespace: str) -> None:
        self.models = f"{{{namespace}}}:models"
        self.members = f"{{{namespace}}}:members"
        self.leases = f"{{{namespace}}}:leases"
        self.unregistered = f"{{{namespace}}}:unregistered"
        self.changes = f"{{{namespace}}}:changes"


def job_key(request_id: str) -> str:
    """Ids are the caller's own text; a hash makes any of them safe in a key."""
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]


def sequence_name(version: int | None, sequence_id: int | str) -> str:
    """The integer 1 and the text "1" are different sequences."""
    return job_key(f"{version} {type(sequence_id).__name__} {sequence_id}")


def entry_time_us(entry_id: bytes) -> int:
    """When a stream entry was added, on Redis's clock. Rounded down to a millisecond."""
    return int(entry_id.partition(b"-")[0]) * 1000


def entry_time_s(entry_id: bytes) -> float:
    """The same, rounded up, so nothing expires early."""
    return (entry_time_us(entry_id) + 1000) / 1_000_000
