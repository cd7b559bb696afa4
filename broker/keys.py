"""The key layout, which docs/wire-format.md explains."""

import hashlib

from ..core.messages import REPLY_INBOX

#: The one consumer group of every queue.
GROUP = "consumers"

#: The last part of a model's hash tag. A model has only this one shard.
_SHARD = 0


class ModelKeys:
    """One model's keys. They share a hash tag, so one script can touch them all on a cluster."""

    def __init__(self, namespace: str, model: str) -> None:
        self.model = model
        self._tag = tag = f"{{{namespace}:{model}:{_SHARD}}}"
        #: A stream of new requests. Any request for the model may be put here.
        self.intake = f"{tag}:queue"
        #: A stream that is read first: requests taken back from a consumer, and models' calls.
        self.retry = f"{tag}:queue:retry"
        #: A set of the keys of all the model's queues.
        self.queues = f"{tag}:queues"
        #: A set of the keys of those queues' twins: see `stored`.
        self.stored_queues = f"{tag}:queues:stored"
        #: A hash that counts unfinished requests and their bytes, for the queue's limits.
        self.load = f"{tag}:load"
        #: A hash of each retried request's attempts, and each stream's published responses.
        self.progress = f"{tag}:progress"
        #: A string that says what all of the model's consumers can read: see fleet/abilities.py.
        self.abilities = f"{tag}:abilities"
        #: A sorted set of jobs' keys, scored by the millisecond at which each expires.
        self.deadlines = f"{tag}:deadlines"
        #: A stream of cancellations and readers' acknowledgements, for consumers.
        self.notices = f"{tag}:notices"
        #: A stream of the keys of jobs that have news, which wakes waiting clients.
        self.job_events = f"{tag}:job-events"
        #: A stream of the requests that could never be served, each with its error.
        self.dead = f"{tag}:dead"
        #: A hash of Batchline's counters about the model.
        self.statistics = f"{tag}:statistics"
        #: A hash of the counters that the model itself defines.
        self.metrics = f"{tag}:metrics"
        #: A hash of cached responses by digest.
        self.cache = f"{tag}:cache"
        #: A sorted set of those digests, scored by when each was last used.
        self.cache_uses = f"{tag}:cache:uses"
        #: A string that names the payload store for new jobs: see fleet/payload_stores.py.
        self.store_offer = f"{tag}:store"
        #: A sorted set of the model's objects in payload stores: see scripts/sweep_objects.lua.
        self.objects = f"{tag}:objects"
        #: What to pass as KEYS to a script that builds its own keys. It needs only the hash tag,
        #: which also routes the call on a cluster.
        self.anchor = (self.load,)

    def queue(self, version: int | None, level: int = 0, *, late: bool = False) -> str:
        """A stream of requests for one version and level; `late` is for those a policy delays."""
        name = self.intake if version is None else f"{self.intake}:v{version}"
        return name + (f":p{level}" if level else "") + (":late" if late else "")

    def starts(self, version: int | None) -> str:
        """Where sequences wait for a slot."""
        return f"{self.queue(version)}:starts"

    def own_queue(self, instance: str) -> str:
        """Where the requests of the sequences that an instance holds go."""
        return f"{self.intake}:of:{instance}"

    def stored(self, queue: str) -> str:
        """The queue's twin, for requests that refer to a payload store. They are kept apart since
        release 0.1.0 would fail them, and its consumers never read a twin.
        """
        return f"{self.intake}:stored{queue.removeprefix(self.intake)}"

    def plain(self, queue: str) -> str:
        """The inverse of `stored`. A queue that is no twin is returned as it is."""
        return queue.replace(f"{self.intake}:stored", self.intake, 1)

    def parked(self, sequence: str) -> str:
        """A stream of the requests that wait behind the one of this sequence that is queued."""
        return f"{self._tag}:sequence:{sequence}:parked"

    def pinned_version(self, queue: str) -> int | None:
        """The model version that the queue is for, if it is for only one."""
        number = self.plain(queue).removeprefix(f"{self.intake}:v").partition(":")[0]
        return int(number) if number.isdigit() else None

    def queue_owner(self, queue: str) -> str | None:
        """The inverse of `own_queue`. None for any other queue."""
        prefix = self.own_queue("")
        return queue.removeprefix(prefix) if queue.startswith(prefix) else None

    def gauges(self, instance: str) -> str:
        """A hash of an instance's gauges, and the number of its last report."""
        return f"{self.metrics}:of:{instance}"

    def job(self, key: str) -> str:
        """A hash of a job's state and responses."""
        return f"{self._tag}:job:{key}"

    def inbox(self, reply: str) -> str:
        """A stream of the responses that one client waits for."""
        return f"{self._tag}:inbox:{reply.removeprefix(REPLY_INBOX)}"

    def sender(self, name: str) -> str:
        """A string with the number and the reply of a client's latest call of the admit script."""
        return f"{self._tag}:sender:{name}"

    def stream(self, name: str) -> str:
        """A stream of the responses to jobs with this `reply_to`, for consumer groups."""
        return f"{self._tag}:stream:{name}"


class RegistryKeys:
    """The keys of a namespace as a whole, which share a hash tag of their own."""

    def __init__(self, namespace: str) -> None:
        #: A hash of each model's configuration and versions, as JSON.
        self.models = f"{{{namespace}}}:models"
        #: A hash of each live worker's and coordinator's record.
        self.members = f"{{{namespace}}}:members"
        #: A sorted set of those members, scored by the millisecond at which each lease lapses.
        self.leases = f"{{{namespace}}}:leases"
        #: A set of the models that have jobs or dead letters but no configuration.
        self.unregistered = f"{{{namespace}}}:unregistered"
        #: A stream of one entry, which each change replaces. Roles block on it.
        self.changes = f"{{{namespace}}}:changes"
        #: A hash of the instances that a call to another model holds up; see fleet/waits.py.
        self.waits = f"{{{namespace}}}:waits"
        #: A hash of each model's standing order, under explicit model control.
        self.orders = f"{{{namespace}}}:wanted"
        #: A hash of the files that came with those orders.
        self.uploads = f"{{{namespace}}}:uploads"
        #: A string that names the process whose metrics port serves the counters.
        self.exporter = f"{{{namespace}}}:exporter"
        #: A hash of the log and trace settings that Triton's clients have changed.
        self.settings = f"{{{namespace}}}:settings"
        #: A set of the URLs of the payload stores that workers have been started with.
        self.stores = f"{{{namespace}}}:stores"
        self._spans = f"{{{namespace}}}:spans"

    def just_unloaded(self, model: str) -> str:
        """A string that lasts while a client may still take the model for registered."""
        return f"{self.unregistered}:{model}"

    def spans(self, trace_id: str | None = None) -> str:
        """A stream of spans. Those that hold tensors have one for each trace."""
        return f"{self._spans}:{trace_id}" if trace_id else self._spans


def job_key(request_id: str) -> str:
    """A job's key. Its id may be any text, and hashing makes that safe within a Redis key."""
    return hashlib.sha256(request_id.encode()).hexdigest()[:32]


def sequence_name(version: int | None, sequence_id: int | str) -> str:
    """A sequence's name in Redis keys. The integer 1 and the text "1" are different sequences."""
    return job_key(f"{version} {type(sequence_id).__name__} {sequence_id}")


def entry_time_us(entry_id: bytes) -> int:
    """When a stream entry was added, on Redis's clock. Rounded down to a millisecond."""
    return int(entry_id.partition(b"-")[0]) * 1000


def entry_at(time_s: float) -> str:
    """An id for which `entry_time_s` gives this time."""
    return f"{round(time_s * 1000) - 1}-0"


def entry_time_s(entry_id: bytes) -> float:
    """When a stream entry was added, rounded up so nothing expires early."""
    return (int(entry_id.partition(b"-")[0]) + 1) / 1000
