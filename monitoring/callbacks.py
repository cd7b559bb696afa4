"""The Prometheus families of callbacks."""

from collections.abc import Mapping

from ..broker.callbacks.undelivered import count_undelivered
from ..broker.connection.client import RedisClient
from ..broker.telemetry.model_metrics import Family
from ..broker.telemetry.statistics import ANY_VERSION
from .readings import ModelReading

_OUTCOMES = {"delivered": "callbacks_delivered", "failed": "callback_failed_attempts"}


def callback_families(broker: RedisClient, readings: Mapping[str, ModelReading]) -> list[Family]:
    """Like `fleet_families`, these are served by only one port at a time, so they can be summed."""
    attempts = Family("batchline_callback_attempts_total", "POSTs to receivers", "counter")
    given_up = Family("batchline_callbacks_given_up_total", "Callbacks tried no more", "counter")
    undelivered = Family("batchline_undelivered_callbacks", "That no receiver has taken", "gauge")
    for model, reading in readings.items():
        counts = reading.counts[ANY_VERSION]
        labels = {"model": model}
        for outcome, name in _OUTCOMES.items():
            attempts.samples.append((attempts.name, labels | {"outcome": outcome}, counts[name]))
        given_up.samples.append((given_up.name, labels, counts["callbacks_given_up"]))
        for status, count in count_undelivered(broker, model).items():
            undelivered.samples.append((undelivered.name, labels | {"status": status}, count))
    return [attempts, given_up, undelivered]
