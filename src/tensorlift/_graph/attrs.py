"""Node attributes as plain, hashable Python values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorlift._graph import types
from tensorlift._graph.tensorflow import AttrValue

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b", "type": "type"}


@dataclass(frozen=True)
class Opaque:
    """An attribute that is carried along unread: a tensor, a function, or a private one."""

    data: bytes

    def proto(self) -> Any:
        return AttrValue.FromString(self.data)

    @classmethod
    def text(cls, value: str) -> Opaque:
        return cls(AttrValue(s=value.encode()).SerializeToString())


def decode(proto: Any, kind: str | None) -> Any:
    """`kind` is the type in the op's definition, such as "list(int)"; private ones have none."""
    if kind is None and proto.WhichOneof("value") == "b":
        return proto.b
    if kind in _FIELDS:
        return getattr(proto, _FIELDS[kind])
    if kind == "shape":
        return types.decode_shape(proto.shape)
    if kind == "list(shape)":
        return tuple(types.decode_shape(shape) for shape in proto.list.shape)
    if kind and kind[5:-1] in _FIELDS:
        return tuple(getattr(proto.list, _FIELDS[kind[5:-1]]))
    return Opaque(proto.SerializeToString(deterministic=True))


def encode(value: Any, kind: str | None, proto: Any) -> None:
    if isinstance(value, Opaque):
        proto.ParseFromString(value.data)
    elif kind is None:
        proto.b = value
    elif kind in _FIELDS:
        setattr(proto, _FIELDS[kind], value)
    elif kind == "shape":
        types.encode_shape(value, proto.shape)
    elif kind == "list(shape)":
        proto.list.SetInParent()
        for shape in value:
            types.encode_shape(shape, proto.list.shape.add())
    else:
        proto.list.SetInParent()
        getattr(proto.list, _FIELDS[kind[5:-1]]).extend(value)


def function_names(proto: Any) -> list[str]:
    """The functions that an AttrValue names."""
    if proto.WhichOneof("value") == "func":
        return [proto.func.name]
    return [function.name for function in proto.list.func]


def names_used(proto: Any) -> list[str]:
    """Each name by which a NodeDef may mean a function. TF1 uses one as an op."""
    return [proto.op, *(name for value in proto.attr.values() for name in function_names(value))]


def names_functions(values: Mapping[str, Any]) -> bool:
    """Whether any of a node's attributes is a function that is carried along unread."""
    return any(isinstance(v, Opaque) and function_names(v.proto()) for v in values.values())
