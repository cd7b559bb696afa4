"""What a later release has written may have more in it than this one knows."""

import json

from batchline.broker.fleet.registry import Catalog, encode_record
from batchline.broker.queue.cache import ResponseCache
from batchline.broker.telemetry.model_metrics import Family, read_families
from batchline.broker.telemetry.spans import read_trace
from batchline.broker.telemetry.statistics import ANY_VERSION, read_statistics
from batchline.core import wire
from batchline.core.tracing import Span
from support.models import config_of, request_of


def test_a_registered_model(site):
    record = json.loads(encode_record(config_of(dynamic_batching={}))) | {"later": 1}
    document = record["config"]
    for part in (document, document["input"][0], document["dynamic_batching"]):
        part["later"] = 1
    site.redis.hset(site.broker.registry_keys.models, "m", json.dumps(record))
    assert Catalog(site.broker).read()["m"].inputs == config_of().inputs
    assert site.client.submit("m", {"X": [[1]]}).status() == "queued"


def test_a_registered_model_whose_settings_have_another_shape_is_skipped(site):
    record = json.loads(encode_record(config_of()))
    record["config"]["batchline"] = ["later"]
    site.redis.hset(site.broker.registry_keys.models, "m", json.dumps(record))
    assert Catalog(site.broker).read() == {}


def test_a_models_metrics(site):
    fields = {
        "family:calls": json.dumps(["counter", "how many", "a later unit"]),
        json.dumps(["calls", [["a", "b"]], "", 0.0, "later"]): 3,
        "family:sizes": json.dumps(["a later kind", "how large"]),
        json.dumps(["sizes", [], "", 0.0]): 5,
        "later": "text",
    }
    site.redis.hset(site.keys("m").metrics, mapping=fields)
    assert read_families(site.broker, ["m"]) == [
        Family("calls", "how many", "counter", [("calls", {"a": "b"}, 3)])
    ]


def test_a_span(site):
    span = Span("t", "s", "p", "m", 1, "r", "process", "host", 1.0, 2.0, 3.0, None)
    entry = {"later": "text", "span": wire.pack([*span, "later"])}
    site.redis.xadd(f"{{{site.namespace}}}:spans", entry)
    assert list(read_trace(site.broker, "t", with_tensors=False)) == [span]


def test_a_models_statistics(site):
    fields = {"v2:successes": 3, "all:retries": 1, "gpu0:busy_ns": 5, "v2:mean": "0.5", "later": 1}
    site.redis.hset(site.keys("m").statistics, mapping=fields)
    assert read_statistics(site.broker, "m") == {2: {"successes": 3}, ANY_VERSION: {"retries": 1}}


def test_a_cached_response(site):
    outputs = request_of({"Y": [[7]]}).inputs
    site.redis.hset(site.keys("m").cache, "digest", wire.pack((outputs, {"a": "b"}, "later")))
    [hit] = ResponseCache(site.broker, config_of(), 1).look_up([b"digest"])
    assert (hit.outputs, hit.parameters) == (outputs, {"a": "b"})
