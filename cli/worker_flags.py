"""The flags of a worker, which `serve` takes too, and the settings that they make."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..core.stored import MAX_STORED_BYTES, MIN_STORED_BYTES, PayloadStore
from ..storage.locations import absolute
from ..workers.supervisor.settings import WorkerSettings
from .options import backend_directory_flag, flag, together
from .repositories import open_mirror
from .role_flags import CONTROL_MODES, warn_unused

log = logging.getLogger(__name__)

worker_flags = together(
    flag(
        "--model-control-mode",
        "mode",
        type=CONTROL_MODES,
        default="none",
        help="`explicit` loads only the models that are asked for, here or through a gateway. "
        "`poll` follows the repository's files as they change.",
    ),
    flag(
        "--allow-load-files",
        type=bool,
        default=False,
        help="With `explicit`, a load may carry files. Its caller can then run code here.",
    ),
    flag(
        "--repository-poll-secs",
        "poll_s",
        metavar="SECONDS",
        type=click.FloatRange(0, 1e6),
        default=15.0,
        help="With `poll`, how often to look for changes. 0 means never.",
    ),
    flag(
        "--exit-on-error",
        type=bool,
        default=True,
        help="If false, a model that cannot load at the start is left out, and the others serve.",
    ),
    flag(
        "--load-model",
        "initial",
        metavar="NAME",
        multiple=True,
        help="With `explicit`, load this at the start; * means all. May be repeated.",
    ),
    flag(
        "--repository-cache",
        metavar="FOLDER",
        type=click.Path(file_okay=False, path_type=Path),
        help="Where models from a bucket are kept. Defaults to ~/.cache/batchline/repositories.",
    ),
    backend_directory_flag,
    flag(
        "--payload-store",
        metavar="URL",
        help="Keep jobs' large inputs and results in this folder, or under s3://, gs:// or az://.",
    ),
    flag(
        "--payload-threshold",
        metavar="BYTES",
        type=click.IntRange(MIN_STORED_BYTES, MAX_STORED_BYTES),
        default=2**18,
        help="With --payload-store, the size from which a tensor goes there.",
    ),
    flag("--cpu-fallback", is_flag=True, help="With no GPU, run KIND_GPU models on the CPU."),
    flag(
        "--cuda-ipc",
        is_flag=True,
        help="Keep tensors on the GPU between an ensemble's steps. Pays from about 1 MB.",
    ),
)


def worker_settings(flags: Mapping[str, Any]) -> WorkerSettings:
    if flags["initial"] and flags["mode"] != "explicit":
        raise click.UsageError("--load-model needs --model-control-mode explicit")
    if flags["mode"] != "explicit":
        warn_unused("--model-control-mode is not explicit", "allow_load_files")
    if flags["mode"] != "poll":
        warn_unused("--model-control-mode is not poll", "poll_s")
    if not (store := flags["payload_store"]):
        warn_unused("there is no --payload-store", "payload_threshold")
    if "*" in flags["initial"]:
        for name in sorted(set(flags["initial"]) - {"*"}):
            log.warning("--load-model %r has no effect, because * loads every model", name)
    return WorkerSettings(
        mirror=open_mirror(flags["roots"], flags["repository_cache"]),
        names=flags.get("names", ()),
        initial=flags["initial"] if flags["mode"] == "explicit" else None,
        lease_s=flags["lease_s"],
        drain_timeout_s=flags["drain_timeout_s"],
        cpu_fallback=flags["cpu_fallback"],
        cuda_ipc=flags["cuda_ipc"],
        exit_on_error=flags["exit_on_error"],
        poll_s=(flags["poll_s"] or None) if flags["mode"] == "poll" else None,
        allows_load_files=flags["allow_load_files"],
        payload_store=PayloadStore(absolute(store), flags["payload_threshold"]) if store else None,
    )
