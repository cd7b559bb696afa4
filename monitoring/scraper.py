"""Answers Prometheus. All figures are the fleet's, and come from Redis."""

import contextlib
import threading
import time

from ..broker.connection.client import RedisClient, RedisError
from ..broker.fleet.membership import new_id, read_live_fleet
from ..broker.fleet.registry import Catalog
from ..broker.telemetry.model_metrics import Family, read_families
from ..broker.telemetry.scraping import claim_counters
from .exposition import render
from .metrics import fleet_families, queue_families
from .readings import take_readings

_CLAIM_MS, _RENEWAL_S = 5000, 1.0
#: A port that nobody has scraped for this long leaves the counters to one that somebody does.
_NEGLECT_S = 150.0


class Scraper:
    """The first port to be scraped becomes the one that serves the fleet's counters."""

    def __init__(self, broker: RedisClient) -> None:
        self._broker, self._catalog, self._id = broker, Catalog(broker), new_id("exporter")
        self._lock = threading.Lock()
        self._scraped_s = 0.0
        self._keeper: threading.Thread | None = None

    def scrape(self) -> str:
        """From any thread. Raises `RedisError`."""
        broker = self._broker
        with self._lock:
            self._scraped_s = time.monotonic()
            if (leads := self._claim(_CLAIM_MS)) and not (self._keeper and self._keeper.is_alive()):
                self._keeper = threading.Thread(target=self._keep, name="exporter", daemon=True)
                self._keeper.start()
            models = self._catalog.read()
        readings = take_readings(broker, models, read_live_fleet(broker))
        name, text = "batchline_serves_counters", "1 on the port that serves the fleet's counters"
        families = [
            Family(name, text, "gauge", [(name, {}, int(leads))]),
            *queue_families(readings),
        ]
        if leads:
            families += fleet_families(readings)
            ours = {family.name for family in families}
            families += (own for own in read_families(broker, models) if own.name not in ours)
        return render(families)

    def close(self) -> None:
        """Lets another port take over at once."""
        with self._lock, contextlib.suppress(RedisError):
            self._scraped_s = -_NEGLECT_S
            if self._keeper is not None:
                self._claim(0)

    def _keep(self) -> None:
        while True:
            time.sleep(_RENEWAL_S)
            with self._lock, contextlib.suppress(RedisError):
                if time.monotonic() - self._scraped_s > _NEGLECT_S or not self._claim(_CLAIM_MS):
                    return

    def _claim(self, duration_ms: int) -> bool:
        return claim_counters(self._broker, self._id, duration_ms)
