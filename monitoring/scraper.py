"""Answers Prometheus. All figures are the fleet's, and come from Redis."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Iterable
from types import SimpleNamespace

from ..broker.connection.client import RedisClient, RedisError
from ..broker.fleet.membership import new_id, read_live_fleet
from ..broker.fleet.registry import Catalog
from ..broker.telemetry.model_metrics import Family, read_families
from ..broker.telemetry.statistics import claim_counters
from .callbacks import callback_families
from .metrics import fleet_families, queue_families
from .readings import take_readings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

#: A sample's line in the text format, as two groups: its name and labels, and its value.
_SAMPLE_LINE = re.compile(r"^([^#].* )(\S+)$", re.MULTILINE)
#: How long a port's claim to serve the fleet's counters lasts, and how often it is renewed.
_CLAIM_MS = 5000
_RENEWAL_S = 1.0
#: A port that nobody has scraped for this long leaves the counters to one that somebody does.
_NEGLECT_S = 150.0


class Scraper:
    """Makes one port's `/metrics` page.

    Only one port serves the fleet's counters, or a sum over ports would count them many times. The
    first port to be scraped claims that duty in Redis, and a thread renews its claim.
    """

    def __init__(self, broker: RedisClient) -> None:
        self._broker = broker
        self._catalog = Catalog(broker)
        self._id = new_id("exporter")
        self._lock = threading.Lock()
        self._scraped_s = 0.0
        self._renewer: threading.Thread | None = None

    def scrape(self) -> str:
        """May be called from any thread. Raises `RedisError`."""
        broker = self._broker
        with self._lock:
            self._scraped_s = time.monotonic()
            serves_counters = self._claim(_CLAIM_MS)
            if serves_counters and not (self._renewer and self._renewer.is_alive()):
                self._renewer = threading.Thread(target=self._renew, name="exporter", daemon=True)
                self._renewer.start()
            models = self._catalog.read()
        readings = take_readings(broker, models, read_live_fleet(broker))
        name, text = "batchline_serves_counters", "1 on the port that serves the fleet's counters"
        families = [Family(name, text, "gauge", [(name, {}, int(serves_counters))])]
        families += queue_families(readings)
        if serves_counters:
            families += fleet_families(readings) + callback_families(broker, readings)
            # Add the metrics that models define themselves, unless a name is taken.
            ours = {family.name for family in families}
            families += (own for own in read_families(broker, models) if own.name not in ours)
        return render(families)

    def close(self) -> None:
        """Lets another port take over at once."""
        with self._lock, contextlib.suppress(RedisError):
            self._scraped_s = -math.inf  # As if long neglected, which ends the renewals.
            if self._renewer is not None:
                self._claim(0)

    def _renew(self) -> None:
        while True:
            time.sleep(_RENEWAL_S)
            with self._lock, contextlib.suppress(RedisError):
                if time.monotonic() - self._scraped_s > _NEGLECT_S or not self._claim(_CLAIM_MS):
                    return

    def _claim(self, duration_ms: int) -> bool:
        return claim_counters(self._broker, self._id, duration_ms)


def render(families: Iterable[Family]) -> str:
    """Prometheus's text format, with names and numbers as Triton spells them."""
    from prometheus_client import Metric, generate_latest  # Most processes are never scraped.

    def text(family: Family) -> str:
        # Told of a counter, the library would add `_total` in its TYPE line, and not its samples.
        metric = Metric(family.name, family.description, "unknown")
        declaration = f"\n# TYPE {family.name}"
        for sample in family.samples:
            metric.add_sample(*sample)
        written = generate_latest(SimpleNamespace(collect=lambda: [metric])).decode()
        return written.replace(f"{declaration} untyped", f"{declaration} {family.kind}")

    # The library writes 8.5e+09, of which Triton's perf_analyzer would read only the 8.5.
    page = "".join(map(text, families))
    return _SAMPLE_LINE.sub(lambda line: line[1] + repr(float(line[2])).removesuffix(".0"), page)
