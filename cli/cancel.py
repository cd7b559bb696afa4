"""`batchline cancel`."""

import math
from collections.abc import Sequence

from ..broker.connection.client import RedisClient
from ..broker.fleet.registry import Catalog, unregistered_models
from ..broker.queue.cancelling import cancel_all, cancel_one, has_job
from ..core.config import DEFAULT_RESULT_TTL_S
from ..core.errors import NotFound
from ..core.names import brief, is_safe_name, suggest


def run_cancel(broker: RedisClient, model: str, ids: Sequence[str]) -> int:
    """Cancel these jobs, or with no ids, all of the model's. Returns how many had not ended."""
    models = Catalog(broker).read()
    known = models.keys() | unregistered_models(broker)
    if not (is_safe_name(model) and (ids or model in known)):
        raise NotFound(f"there is no model {brief(model)}; {suggest(model, known)}")
    ttl_s = models[model].result_ttl_s if model in models else DEFAULT_RESULT_TTL_S
    ttl_ms = math.ceil(ttl_s * 1000)
    if not ids:
        return cancel_all(broker, model, ttl_ms)
    for request_id in ids:
        if not has_job(broker, model, request_id):
            raise NotFound(f"model {model!r} has no job {brief(request_id)}; none was cancelled")
    return sum(cancel_one(broker, model, request_id, ttl_ms) for request_id in ids)
