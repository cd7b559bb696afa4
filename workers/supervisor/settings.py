"""What a worker's command line asks of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.stored import PayloadStore
from ...repository.mirror import RepositoryMirror


@dataclass(frozen=True)
class WorkerSettings:
    mirror: RepositoryMirror
    #: The models to run instances of, or empty for all.
    names: Sequence[str]
    #: Under explicit model control, the models to load at the start. Otherwise None.
    initial: Sequence[str] | None
    lease_s: float
    drain_timeout_s: float
    cpu_fallback: bool
    cuda_ipc: bool
    #: If false, a model that cannot load at the start is left out, and the others serve.
    exit_on_error: bool
    #: In poll mode, the time between two looks at the repositories. Otherwise None.
    poll_s: float | None
    allows_load_files: bool
    #: The store as the command line gave it, before the namespace's folder is appended.
    payload_store: PayloadStore | None

    @property
    def roots(self) -> Sequence[Path]:
        """The repositories' folders as they were named. Each load follows a link anew."""
        return self.mirror.roots
