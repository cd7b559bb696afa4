"""Sends spans to OpenTelemetry, if its own environment variables say where to."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from ..broker.connection.client import RETRY_PAUSE_S, RedisClient, RedisError
from ..broker.telemetry.spans import take_spans
from ..core.errors import ConfigError
from ..core.tracing import NO_PARENT, Parent, Span

log = logging.getLogger(__name__)

#: How long one read of Redis waits for spans.
_BLOCK_MS = 1000


def is_configured() -> bool:
    return bool(_setting("ENDPOINT")) and os.environ.get("OTEL_SDK_DISABLED", "").lower() != "true"


def start_exporting(broker: RedisClient) -> None:
    """Start a thread that sends spans from Redis to the OTLP endpoint, if one is configured.

    Spans wait in Redis so that instances need not import the OTLP libraries. Any role may export.
    """
    if not is_configured():
        return
    try:
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        processor = BatchSpanProcessor(_exporter(), max_queue_size=16384)
    except ImportError:
        raise ConfigError(
            "OTEL_EXPORTER_OTLP_ENDPOINT is set, so install Batchline with its `otel` extra"
        ) from None
    resource = _resource()
    atexit.register(processor.shutdown)

    def export() -> None:
        while True:
            try:
                for span in take_spans(broker, _BLOCK_MS):
                    processor.on_end(_to_otel_span(span, resource))
            except RedisError:
                time.sleep(RETRY_PAUSE_S)  # The role itself reports the outage.
            except (ValueError, TypeError) as error:
                log.warning("skipping spans that are not ours: %r", error)

    threading.Thread(target=export, name="spans", daemon=True).start()


def sampler() -> Callable[[], str | None] | None:
    """A function to call for each request that has no `traceparent`. None if nothing is exported.

    The function returns a new `traceparent` if `OTEL_TRACES_SAMPLER` picks the request, or None.
    """
    if not is_configured():
        return None
    from opentelemetry.sdk.trace import TracerProvider

    chooser = TracerProvider(shutdown_on_exit=False).sampler

    def sample() -> str | None:
        parent = Parent.new()
        decision = chooser.should_sample(None, int(parent.trace_id, 16), "infer").decision
        return str(parent) if decision.is_sampled() else None

    return sample


def _setting(name: str) -> str:
    """An OTLP environment variable. The one for traces overrides the general one."""
    prefix = "OTEL_EXPORTER_OTLP_"
    return os.environ.get(f"{prefix}TRACES_{name}") or os.environ.get(prefix + name, "")


def _resource() -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    # What `create` is given overrides the environment, so a default must look there first.
    name = OTELResourceDetector().detect().attributes.get("service.name")
    return Resource.create({"service.name": name or "batchline"})


def _exporter() -> Any:
    if _setting("PROTOCOL") == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


def _to_otel_span(span: Span, resource: Any) -> Any:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import Event, ReadableSpan
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    def context(span_id: str) -> Any:
        sampled = trace.TraceFlags(trace.TraceFlags.SAMPLED)
        return trace.SpanContext(int(span.trace_id, 16), int(span_id, 16), False, sampled)

    # A span may have no phases and no batch, so the zips are not strict.
    phases = zip(
        ("input_seconds", "compute_seconds", "output_seconds"), span.phases_s, strict=False
    )
    batch = zip(("batch", "batch_requests", "batch_rows"), span.batch, strict=False)
    attributes = {
        "model": span.model,
        "version": span.version,
        "request_id": span.request_id,
        "process": span.process,
        "host": span.host,
        "queue_seconds": span.started_s - span.queued_s,
        **dict(phases),
        **dict(batch),
    }
    failed = trace.Status(trace.StatusCode.ERROR, span.error)
    return ReadableSpan(
        span.model,
        context(span.span_id),
        None if span.parent_id == NO_PARENT else context(span.parent_id),
        resource,
        {f"batchline.{name}": value for name, value in attributes.items() if value is not None},
        events=[Event("started", timestamp=round(span.started_s * 1e9))],
        kind=trace.SpanKind.CONSUMER,
        status=failed if span.error else trace.Status(),
        start_time=round(span.queued_s * 1e9),
        end_time=round(span.ended_s * 1e9),
        instrumentation_scope=InstrumentationScope("batchline"),
    )
