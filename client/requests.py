"""Builds a request from a caller's arguments, and checks it while the caller is still there."""

import hashlib
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypedDict

import numpy as np

from ..core import wire
from ..core.config import ModelConfig
from ..core.convert import is_typed, to_tensor
from ..core.errors import InvalidRequest
from ..core.messages import Parameters, Request, checked_options
from ..core.names import NAME_RULE, brief, is_safe_name, suggest
from ..core.normalize import Layout, Normalizer
from ..core.tensor import LARGE_BYTES, Tensor, view_of

Inputs: TypeAlias = Mapping[str, Any]

#: Limits on the mixtures that `spellings` yields: how many, and how many bytes in all.
_MAX_MIXTURES, _MAX_MIXTURE_BYTES = 256, 16 * 2**20
_PLAIN_TYPES = frozenset([str, bool, int, float])


class SharedOptions(TypedDict, total=False):
    """The options that many requests can have in common."""

    timeout: float | None
    queue_timeout: float | None
    outputs: Iterable[str] | None
    version: int | None
    priority: int | None
    parameters: Parameters | None
    sequence_id: int | str | None
    sequence_start: bool
    sequence_end: bool
    traceparent: str | None
    tenant: str | None


class Options(SharedOptions, total=False):
    request_id: str | None


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str) or not is_safe_name(name):
        raise InvalidRequest(f"{brief(name)} cannot name a {what}; {NAME_RULE}")
    return name


def request_options(model: str, options: Mapping[str, object]) -> dict[str, Any]:
    """The caller's keyword arguments as the fields of a `Request`."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in Options.__optional_keys__:
            raise TypeError(f"unknown option {name!r}; {suggest(name, Options.__optional_keys__)}")
        fields["id" if name == "request_id" else name] = _plain(value)
    try:
        return checked_options(fields)
    except ValueError as error:
        raise InvalidRequest(f"model {model!r}: {error}") from None


def _plain(value: object) -> object:
    """Any mapping, collection or numpy number, as the type that the wire has for it."""
    if value is None or type(value) in _PLAIN_TYPES or isinstance(value, str | bytes):
        return value
    if isinstance(value, dict | Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return tuple(value) if isinstance(value, Iterable) else value


def build_request(
    model: str,
    normalizer: Normalizer | None,
    key: str,
    reply: str,
    inputs: Inputs,
    fields: dict[str, Any],
    *,
    borrow: bool = False,
) -> tuple[Request, Layout | None]:
    """Convert the inputs to tensors, and check the request against the model's configuration.

    With no `normalizer` the request has no layout, and its consumer will do the checking.
    With `borrow` the request may share the caller's arrays: encode it before the caller runs again.
    """
    specs = normalizer.config.inputs if normalizer else {}
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InvalidRequest(f"model {model!r}: inputs must map names to arrays or lists")
    tensors: dict[str, Tensor] = {}
    for name, value in inputs.items():
        spec = specs.get(name)
        try:
            if spec is None and not (isinstance(name, str) and name.isprintable()):
                raise ValueError("is not a name")
            if type(value) is Tensor:  # A gateway or a model has made it.
                tensors[name] = value
            elif borrow and type(value) is np.ndarray and value.nbytes >= LARGE_BYTES:
                tensors[name] = view_of(value)
            else:
                tensors[name] = to_tensor(value, spec.datatype if spec else None)
        except ValueError as error:
            raise InvalidRequest(f"model {model!r}: input {brief(name)} {error}") from None
    request = Request(key, reply, tensors, **fields)
    if normalizer is None:
        request.untyped = tuple(name for name, value in inputs.items() if not is_typed(value))
        return request, None
    if request.version is not None:
        normalizer.config.resolve_version(request.version)
    return request, normalizer.check(request, tensors)


def digest(inputs: dict[str, Tensor]) -> str:
    """Equal for equal inputs, in whatever order they were given. Stored jobs depend on its form."""
    return hashlib.sha256(wire.pack(sorted(inputs.items()))).hexdigest()[:32]


def spellings(inputs: dict[str, Tensor], config: ModelConfig | None) -> Iterator[dict[str, Tensor]]:
    """Equivalent ways to write these inputs, by which a repeated job is recognised.

    An input with one value a row may be flat, `[n]`, or a column, `[n, 1]`. This yields the inputs
    as given, all flat, all as columns, and then as many mixtures of the two as are cheap to hash.
    """
    specs = config.inputs.values() if config else ()
    fixed_shape = {spec.name for spec in specs if not (spec.batched and spec.dims == (1,))}
    columns = {
        name: (tensor.with_shape(tensor.shape[:1]), tensor.with_shape((tensor.shape[0], 1)))
        for name, tensor in inputs.items()
        if name not in fixed_shape and tensor.shape and tensor.shape[1:] in ((), (1,))
    }
    yield inputs
    if columns:
        size = sum(len(tensor.data) for tensor in inputs.values())
        most = min(_MAX_MIXTURES, _MAX_MIXTURE_BYTES // (size + 1))
        mixtures = itertools.islice(itertools.product(*columns.values()), most)
        for tensors in itertools.chain(zip(*columns.values(), strict=True), mixtures):
            yield inputs | dict(zip(columns, tensors, strict=True))
