"""`MetricFamily` and `Metric`: the counters, gauges and histograms that a model defines."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from ....broker.telemetry.model_metrics import Kind, Labels, Meter, Series
from ....core.names import brief
from .errors import TritonModelException
from .runtime import Runtime
from .text import as_text

# Prometheus's rules for the names of metrics and labels.
_NAME = re.compile(r"(?!__)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")


class MetricFamily:
    """A metric's name and kind, declared to the instance's meter."""

    COUNTER: ClassVar[Kind] = "counter"
    GAUGE: ClassVar[Kind] = "gauge"
    HISTOGRAM: ClassVar[Kind] = "histogram"

    #: Each model has a subclass that sets its runtime.
    _runtime: ClassVar[Runtime]

    def __init__(self, name: str, description: str, kind: Kind) -> None:
        if not (isinstance(name := as_text(name), str) and _NAME.fullmatch(name)):
            raise TritonModelException(f"{brief(name)} is not a name that Prometheus allows")
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(
                f"kind must be MetricFamily.COUNTER, GAUGE or HISTOGRAM, not {brief(kind)}"
            )
        self._name, self._kind, self._meter = name, kind, self._runtime.caller.meter
        try:
            self._meter.declare(name, _text(description), kind)
        except ValueError as error:
            raise TritonModelException(str(error)) from None

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        if (buckets is not None) != (self._kind == self.HISTOGRAM):
            raise TritonModelException(
                f"{self._name}: a histogram, and nothing else, needs buckets"
            )
        for name in labels or ():
            is_reserved = name == "le" and buckets is not None  # It holds a bucket's bound.
            if is_reserved or not (isinstance(name, str) and _LABEL.fullmatch(name)):
                raise TritonModelException(f"{self._name}: {brief(name)} cannot be a label's name")
        pairs: Labels = tuple(sorted((n, _text(value)) for n, value in (labels or {}).items()))
        bounds = [float(bound) for bound in (() if buckets is None else buckets)]
        if buckets is not None and math.inf not in bounds:
            bounds.append(math.inf)
        if not all(low < high for low, high in itertools.pairwise(bounds)):
            raise TritonModelException(f"{self._name}: buckets must rise, unlike {brief(buckets)}")
        return Metric(self._meter, self._kind, Series(self._name, pairs), bounds)


class Metric:
    """One series of a family, or a histogram's set of them."""

    def __init__(self, meter: Meter, kind: Kind, series: Series, bounds: list[float]) -> None:
        self._meter, self._kind, self._series = meter, kind, series
        self._buckets = [series._replace(suffix="_bucket", bound=bound) for bound in bounds]
        self._count, self._sum = series._replace(suffix="_count"), series._replace(suffix="_sum")
        parts = [*self._buckets, self._count, self._sum] if bounds else [series]
        meter.add(dict.fromkeys(parts, 0.0))  # A series shows before its first change.

    def increment(self, value: float) -> None:
        self._allow("increment", "counter", "gauge")
        if self._kind == "counter" and not 0 <= value < math.inf:
            raise TritonModelException(f"{self._series.family}: a counter cannot grow by {value}")
        self._meter.add({self._series: float(value)})

    def set(self, value: float) -> None:
        self._allow("set", "gauge")
        self._meter.set(self._series, float(value))

    def observe(self, value: float) -> None:
        self._allow("observe", "histogram")
        if not math.isfinite(value):
            raise TritonModelException(f"{self._series.family}: cannot observe {value}")
        amounts = {bucket: 1.0 for bucket in self._buckets if value <= bucket.bound}
        self._meter.add(amounts | {self._count: 1.0, self._sum: float(value)})

    def value(self) -> float:
        """This instance's own value, and not the fleet's."""
        self._allow("value", "counter", "gauge")
        return self._meter.value(self._series)

    def _allow(self, method: str, *kinds: Kind) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"{self._series.family}: a {self._kind} has no {method}")


def _text(value: object) -> str:
    """The value's text without lone surrogates, one of which would spoil the metrics page."""
    return str(as_text(value)).encode(errors="replace").decode()
