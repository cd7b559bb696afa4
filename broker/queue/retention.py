"""How long a model's finished jobs stay, in the form that scripts/lib/retention.lua reads."""

import math

from ...core.config import (
    DEFAULT_FAILED_MAX_BYTES,
    DEFAULT_FAILED_TTL_S,
    DEFAULT_RESULT_TTL_S,
    ModelConfig,
)

#: The inputs of a larger request are not kept when it fails. retention.lua has the same limit.
MAX_KEPT_REQUEST_BYTES = 4 * 2**20
#: How long a job set's results stay, unless the model sets `result_ttl_seconds`. A nightly run's
#: are there in the morning, and are gone before the next night's run uses the same name.
_DEFAULT_SET_TTL_S = 12 * 3600.0


def retention_of(config: ModelConfig | None) -> str:
    """The argument of each script that may end a job: how many ms results, job sets and failed
    jobs stay, and how many bytes the failed ones may take.

    With no `config` these are the defaults, followed by "assumed", so that the script does not
    replace the model's own byte limit by the default.
    """
    result_s, set_s = DEFAULT_RESULT_TTL_S, _DEFAULT_SET_TTL_S
    failed_s, failed_bytes = DEFAULT_FAILED_TTL_S, DEFAULT_FAILED_MAX_BYTES
    if config is not None:
        given = config.document.get("batchline", {})
        result_s, failed_s = config.result_ttl_s, config.failed_ttl_s
        failed_bytes = config.failed_max_bytes
        if "result_ttl_seconds" in given:
            set_s = result_s
        if "failed_ttl_seconds" not in given:
            failed_s = max(failed_s, result_s)
    result_ms, set_ms, failed_ms = (math.ceil(1000 * s) for s in (result_s, set_s, failed_s))
    return f"{result_ms} {set_ms} {failed_ms} {failed_bytes}" + ("" if config else " assumed")
