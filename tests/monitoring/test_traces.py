"""Spans, as an OpenTelemetry collector receives them."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from batchline.core.tracing import Parent
from batchline.monitoring import otel
from support import eventually
from support.gateway import Http, body_of
from support.models import ensemble, step
from support.probe import RAISE, probe
from support.streams import counter

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
                server.resources.append(resource.resource)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans, server.resources = [], []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def attribute(span, name):
    [value] = [item.value for item in span.attributes if item.key == f"batchline.{name}"]
    return getattr(value, value.WhichOneof("value"))


def test_an_ensemble_has_a_child_span_for_each_step_under_the_callers(site, collector):
    repository = site.write(
        m=probe(),
        count=counter("generator"),
        e=ensemble(step("m", "X", "M"), step("m", "M", "Y")),
        s=ensemble(step("count", "X", "M"), step("m", "M", "Y"), max_batch_size=0),
    )
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    http = Http(site.start("serve", repository, "--redis", site.url, env=env).ready())

    def spans_of(request_id, count):
        def found():
            return [s for s in collector.spans if attribute(s, "request_id") == request_id]

        eventually(lambda: len(found()) >= count, f"the spans of {request_id}")
        return sorted(found(), key=lambda span: (span.name not in "es", span.start_time_unix_nano))

    http.infer("e", body_of([1], id="unsampled"), {"traceparent": f"00-{TRACE}-{CALLER}-00"})
    http.infer("e", body_of([1], id="given"), {"traceparent": f"00-{TRACE}-{CALLER}-01"})
    whole, first, second = spans_of("given", 3)
    assert [span.name for span in (whole, first, second)] == ["e", "m", "m"]
    assert {span.trace_id.hex() for span in (whole, first, second)} == {TRACE}
    assert whole.parent_span_id.hex() == CALLER
    assert first.parent_span_id == second.parent_span_id == whole.span_id
    assert attribute(first, "batch_rows") == 1
    assert attribute(second, "batch") == attribute(first, "batch") + 1

    http.infer("m", body_of([RAISE], id="its own"))
    [own] = spans_of("its own", 1)
    assert (own.parent_span_id, "blew up" in own.status.message) == (b"", True)

    parent = Parent.new().child()
    list(site.client.stream("s", {"X": [5, 2]}, request_id="stream", traceparent=str(parent)))
    spans = spans_of("stream", 4)
    assert [span.name for span in spans] == ["s", "count", "m", "m"]
    assert spans[0].parent_span_id.hex() == parent.span_id
    assert len(collector.spans) == 8
    about = {(a.key, a.value.string_value) for r in collector.resources for a in r.attributes}
    assert ("service.name", "batchline") in about


def test_a_gateway_heeds_a_traceparent_only_once_some_role_exports(site, collector):
    def infer(request_id):
        http.infer("m", body_of([1], id=request_id), {"traceparent": f"00-{TRACE}-{CALLER}-01"})

    def exported():
        return {attribute(span, "request_id") for span in collector.spans}

    http = Http(site.serve("--gateway=1", m=probe()))
    infer("early")
    site.client.infer("m", {"X": [[1]]}, request_id="own", traceparent=f"00-{TRACE}-{CALLER}-01")
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    site.start("coordinator", "--redis", site.url, env=env).ready()
    eventually(lambda: infer("late") or "late" in exported(), "a span of the gateway's caller")
    assert exported() == {"own", "late"}


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a"}, "batchline"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a,service.name=x"}, "x"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a,service.name=x", "OTEL_SERVICE_NAME": "y"}, "y"),
    ],
)
def test_the_service_is_named_by_either_variable(monkeypatch, variables, name):
    monkeypatch.delenv("OTEL_SERVICE_NAME", raising=False)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    attributes = otel._resource().attributes
    assert (attributes["service.name"], attributes["team"]) == (name, "a")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "junk",
        f"00-{'0' * 32}-{CALLER}-01",
        f"ff-{TRACE}-{CALLER}-01",
        f"00-{TRACE}-{CALLER}-02",
    ],
)
def test_a_traceparent_that_is_unreadable_or_not_sampled_starts_no_span(text):
    assert Parent.parse(text) is None
