"""Configurations mean the same whichever tritonclient is installed. See `make test-lowest`."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from tritonclient.grpc import model_config_pb2

from batchline.repository.files import parse_texts
from batchline.repository.later_fields import with_later_fields

LATER = {"is_non_linear_format_io", "max_inflight_requests", "model_metrics"}
PBTXT = """
input { is_non_linear_format_io: true }
output { is_non_linear_format_io: true }
ensemble_scheduling { max_inflight_requests: 3 }
model_metrics {
  metric_control { metric_identifier { family: "f" } histogram_options { buckets: [1, 2.5] } }
}
"""


def test_the_later_fields_are_read(tmp_path):
    document = parse_texts({tmp_path / "config.pbtxt": PBTXT})
    assert document["input"][0]["is_non_linear_format_io"] is True
    assert document["output"][0]["is_non_linear_format_io"] is True
    assert document["ensemble_scheduling"] == {"step": [], "max_inflight_requests": 3}
    assert document["model_metrics"]["metric_control"] == [
        {"metric_identifier": {"family": "f"}, "histogram_options": {"buckets": [1, 2.5]}}
    ]


def test_what_is_added_is_what_a_newer_tritonclient_has():
    installed = model_config_pb2.DESCRIPTOR.serialized_pb
    older = FileDescriptorProto()
    for message in FileDescriptorProto.FromString(installed).message_type:
        if message.name != "ModelMetrics":
            kept = [field for field in message.field if field.name not in LATER]
            older.message_type.append(message)
            older.message_type[-1].ClearField("field")
            older.message_type[-1].field.extend(kept)

    def messages(serialized):
        return {message.name: message for message in with_later_fields(serialized).message_type}

    assert messages(older.SerializeToString()) == messages(installed)
