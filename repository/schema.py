"""Converts between Triton's `ModelConfig` protobuf, documents, and the JSON and YAML of users.

Both may spell an enum freely (`_enum_number`) and give one item for a list (`_is_one_item`), but
they are read apart. JSON goes on to protobuf's parser, which takes camel case and enums' numbers,
and reads null as absent. YAML merges into what `config.pbtxt` has set, a null switches a section
on, and each fault carries its field's path, so that its line can be found.
"""

import contextlib
from typing import Any

from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor
from tritonclient.grpc import model_config_pb2

from ..core.config import Document
from ..core.names import brief, suggest
from .later_fields import with_later_fields

#: Triton's `model_config.proto`. Its classes are not tritonclient's, so the two do not mix.
MODEL_CONFIG_FILE = with_later_fields(model_config_pb2.DESCRIPTOR.serialized_pb)
_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(MODEL_CONFIG_FILE.SerializeToString())


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"inference.{name}"))


ModelConfigProto = _message_class("ModelConfig")
InstanceGroupProto = _message_class("ModelInstanceGroup")


class FieldError(ValueError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def from_document(document: Document) -> Any:
    """The `ModelConfig` protobuf, which has no place for our own sections. Raises `ValueError`."""
    tritons = {key: value for key, value in document.items() if key not in ("batchline", "derived")}
    try:
        return json_format.ParseDict(tritons, ModelConfigProto())
    except (json_format.ParseError, TypeError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def to_document(message: Any) -> Document:
    """Triton's JSON form. Unlike protobuf's own, it has defaults and 64-bit numbers as numbers."""
    document: Document = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if item_field := _map_value_field(field):
            document[field.name] = {str(k): _plain(item_field, value[k]) for k in sorted(value)}
        elif _is_repeated(field):
            document[field.name] = [_plain(field, item) for item in value]
        else:
            document[field.name] = _plain(field, value)
    return document


def _plain(field: Any, value: Any) -> Any:
    """One value as a document has it: an enum by its name, and a message as a document."""
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        if known is None:
            raise ValueError(f"{field.name} cannot be {value}")
        return known.name
    return to_document(value) if field.message_type else value


def with_defaults(values: Document) -> Document:
    """A whole document, from JSON that may leave out defaults. Raises `ValueError`."""
    document = to_document(from_document(values))
    return document | {"batchline": values["batchline"]} if "batchline" in values else document


def json_name(field: str) -> str:
    """The other name that JSON may give a top-level field, such as `maxBatchSize`."""
    return str(ModelConfigProto.DESCRIPTOR.fields_by_name[field].json_name)


def normalize_json(values: Document, section: Any = ModelConfigProto.DESCRIPTOR) -> Document:
    """Rewrite freely spelt enums, and single items given for lists, as protobuf's parser wants.

    Faults are left for protobuf to report.
    """
    fields = {name: field for field in section.fields for name in (field.name, field.json_name)}
    return {n: _normalize_field(fields[n], v) if n in fields else v for n, v in values.items()}


def _normalize_field(field: Any, value: Any) -> Any:
    if (item_field := _map_value_field(field)) and isinstance(value, dict):
        return {key: _normalize_item(item_field, item) for key, item in value.items()}
    if _is_repeated(field) and _is_one_item(field, value):
        value = [value]
    if isinstance(value, list):
        return [_normalize_item(field, item) for item in value]
    return _normalize_item(field, value)


def _normalize_item(field: Any, value: Any) -> Any:
    if field.enum_type and isinstance(value, str):
        with contextlib.suppress(FieldError):
            return _enum_number(field.enum_type, value, field.name)
    if field.message_type and isinstance(value, dict):
        return normalize_json(value, field.message_type)
    return value


def merge_yaml(message: Any, values: object, path: str = "") -> None:
    """Set what YAML gave in the message. Raises `FieldError`.

    Sections and maps merge key by key; a list replaces the whole list.
    """
    if not isinstance(values, dict):
        raise FieldError(path, f"{path or 'the file'} must be a mapping, not {brief(values)}")
    fields = message.DESCRIPTOR.fields_by_name
    for name, value in values.items():
        here = f"{path}.{name}" if path else str(name)
        if name not in fields:
            known = [*fields] if path else [*fields, "batchline"]
            meant = "dims" if name == "shape" else str(name)  # Or `reshape` would be suggested.
            raise FieldError(here, f"unknown field {here!r}; {suggest(meant, known)}")
        # Setting one field of a oneof silently clears the other. That is wanted only when YAML
        # replaces the version policy of a config.pbtxt.
        group = fields[name].containing_oneof
        other = group and message.WhichOneof(group.name)
        if other and other != name and (other in values or path != "version_policy"):
            raise FieldError(here, f"{here} and {other} rule each other out")
        _set_field(message, fields[name], value, here)


def _set_field(message: Any, field: Any, value: Any, path: str) -> None:
    target = getattr(message, field.name)
    if item_field := _map_value_field(field):
        if not isinstance(value, dict):
            raise FieldError(path, f"{path} must be a mapping, not {brief(value)}")
        if {name: type(item) for name, item in value.items()} == {"key": str, "value": dict}:
            raise FieldError(path, f"{path} has the form of a config.pbtxt; write `<key>: <value>`")
        key_field = field.message_type.fields_by_name["key"]
        for key, item in value.items():
            key = _scalar(key_field, key, path)
            if item_field.message_type:
                _set_section(target[key], item, f"{path}.{key}")
            else:
                target[key] = _scalar(item_field, item, f"{path}.{key}")
    elif _is_repeated(field):
        # A lone item counts as a list only if config.pbtxt has set none. Otherwise it is unclear
        # whether it should add to that list or replace it.
        if _is_one_item(field, value) and not target:
            value = [value]
        if not isinstance(value, list):
            raise FieldError(path, f"{path} must be a list, not {brief(value)}")
        del target[:]
        for index, item in enumerate(value):
            if field.message_type:
                merge_yaml(target.add(), item, f"{path}[{index}]")
            else:
                target.append(_scalar(field, item, f"{path}[{index}]"))
    elif field.message_type:
        _set_section(target, value, path)
    else:
        setattr(message, field.name, _scalar(field, value, path))


def _set_section(section: Any, value: Any, path: str) -> None:
    section.SetInParent()  # A bare `dynamic_batching:` switches it on.
    if section.DESCRIPTOR.name == "ModelParameter" and not isinstance(value, dict):
        value = {"string_value": value}
    merge_yaml(section, {} if value is None else value, path)


def _scalar(field: Any, value: Any, path: str) -> Any:
    """A YAML value, converted to the field's type. Raises `FieldError`."""
    if field.enum_type:
        return _enum_number(field.enum_type, value, path)
    try:
        if value is None:
            raise json_format.ParseError
        # Protobuf checks types and ranges only on assignment, so try one on a blank message.
        blank = message_factory.GetMessageClass(field.containing_type)()
        json_format.ParseDict({field.name: [value] if _is_repeated(field) else value}, blank)
    except json_format.ParseError:
        expected = {
            FieldDescriptor.CPPTYPE_STRING: "text (put it in quotes)",
            FieldDescriptor.CPPTYPE_BOOL: "true or false",
            FieldDescriptor.CPPTYPE_UINT32: "an integer of 0 or more",
            FieldDescriptor.CPPTYPE_UINT64: "an integer of 0 or more",
            FieldDescriptor.CPPTYPE_INT32: "an integer",
            FieldDescriptor.CPPTYPE_INT64: "an integer",
        }.get(field.cpp_type, "a number")
        raise FieldError(path, f"{path} must be {expected}, not {brief(value)}") from None
    parsed = getattr(blank, field.name)
    return parsed[0] if _is_repeated(field) else parsed


def _enum_number(enum: Any, value: object, path: str) -> int:
    """`fp32` will do for `TYPE_FP32`, `CPU` for `KIND_CPU`, and `BYTES` for `TYPE_STRING`."""
    numbers: dict[str, int] = {choice.name: choice.number for choice in enum.values}
    if "TYPE_STRING" in numbers:
        numbers["TYPE_BYTES"] = numbers["TYPE_STRING"]
    short = {n.removeprefix("TYPE_").removeprefix("KIND_"): v for n, v in numbers.items()}
    name = str(value).upper()
    if (number := (numbers | short).get(name)) is None:
        raise FieldError(path, f"{path} cannot be {brief(value)}; {suggest(name, short)}")
    return number


def _is_one_item(field: Any, value: Any) -> bool:
    """Whether the value can stand for a list of one, as it can in a `config.pbtxt`."""
    return isinstance(value, dict if field.message_type else str | int | float)


def _is_repeated(field: Any) -> bool:
    """Older protobufs lack `is_repeated`, and newer ones deprecate `label`."""
    return isinstance(field.default_value, list)


def _map_value_field(field: Any) -> Any:
    """The field of a map's values, or None if this is not a map."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return field.message_type.fields_by_name["value"]
    return None
