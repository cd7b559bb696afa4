"""Adds to an older tritonclient's `model_config.proto` what Triton has gained since.

The processes of one fleet may have different tritonclients, as when a pool of workers has an older
TensorFlow. They compare and exchange whole configurations, so they must all have one schema.
"""

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto

#: What the newest tritonclient has, and the oldest that pyproject.toml allows has not.
_ADDITIONS = """
message_type {
  name: "ModelInput"
  field { name: "is_non_linear_format_io" number: 9 label: LABEL_OPTIONAL type: TYPE_BOOL }
}
message_type {
  name: "ModelOutput"
  field { name: "is_non_linear_format_io" number: 7 label: LABEL_OPTIONAL type: TYPE_BOOL }
}
message_type {
  name: "ModelEnsembling"
  field { name: "max_inflight_requests" number: 2 label: LABEL_OPTIONAL type: TYPE_UINT32 }
}
message_type {
  name: "ModelConfig"
  field {
    name: "model_metrics" number: 26 label: LABEL_OPTIONAL type: TYPE_MESSAGE
    type_name: ".inference.ModelMetrics"
  }
}
message_type {
  name: "ModelMetrics"
  field {
    name: "metric_control" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
    type_name: ".inference.ModelMetrics.MetricControl"
  }
  nested_type {
    name: "MetricControl"
    field {
      name: "metric_identifier" number: 1 label: LABEL_OPTIONAL type: TYPE_MESSAGE
      type_name: ".inference.ModelMetrics.MetricControl.MetricIdentifier"
    }
    field {
      name: "histogram_options" number: 2 label: LABEL_OPTIONAL type: TYPE_MESSAGE
      type_name: ".inference.ModelMetrics.MetricControl.HistogramOptions" oneof_index: 0
    }
    oneof_decl { name: "metric_options" }
    nested_type {
      name: "MetricIdentifier"
      field { name: "family" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
    }
    nested_type {
      name: "HistogramOptions"
      field { name: "buckets" number: 1 label: LABEL_REPEATED type: TYPE_DOUBLE }
    }
  }
}
"""


def with_later_fields(serialized: bytes) -> FileDescriptorProto:
    """Parse a serialized `model_config.proto`, and add the messages and fields that it lacks."""
    file = FileDescriptorProto.FromString(serialized)
    messages = {message.name: message for message in file.message_type}
    for addition in text_format.Parse(_ADDITIONS, FileDescriptorProto()).message_type:
        if (message := messages.get(addition.name)) is None:
            file.message_type.append(addition)
        else:
            known = {field.name for field in message.field}
            message.field.extend(field for field in addition.field if field.name not in known)
    return file
