"""What a worker's command line asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class WorkerSettings:
    #: The repository as it was named. If it is a link, each load follows it anew.
    root: Path
    #: The models to run instances of, or empty for all.
    names: Sequence[str]
    #: Under explicit model control, the models to load at the start. Otherwise None.
    initial: Sequence[str] | None
    lease_s: float
    drain_timeout_s: float
    cpu_fallback: bool
    cuda_ipc: bool
