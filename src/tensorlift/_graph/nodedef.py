"""One node as a NodeDef, edges aside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorlift._graph import attrs, ops
from tensorlift._graph.ir import Node


def fill_node(proto: Any, node: Node, overrides: Mapping[str, Any] | None = None) -> None:
    """Write the op, attributes and value. Defaults are left out, for older runtimes' sake."""
    definition = ops.get(node.op)
    proto.op = node.op
    for key, value in {**node.attrs, **(overrides or {})}.items():
        kind = definition.kinds.get(key)
        if key == ops.ON_HOST:
            proto.device = "/device:CPU:0"
        # Python code that imports a graph reads these without defaults.
        elif kind == "shape" or key in ("T", "dtype") or definition.defaults.get(key, ...) != value:
            attrs.encode(value, kind, proto.attr[key])
    if node.value is not None:
        node.value.encode(proto.attr["value"].tensor)
