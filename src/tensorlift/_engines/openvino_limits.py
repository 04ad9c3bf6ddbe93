"""Where OpenVINO's CPU kernels would answer otherwise than TensorFlow's.

They compute float64 as float32, int64 as int32, and much integer arithmetic as float32. Narrow
integers saturate where TensorFlow wraps, and NaN may be lost in a Relu or a maximum. A stage that
could show the first kinds is refused, and a request that could show the last is passed on.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from tensorlift._graph import ops, types
from tensorlift._graph.editor import value
from tensorlift._graph.ir import Graph, Node, Tensor
from tensorlift._graph.types import Array
from tensorlift._planner.support import Support, judge

# Sums of a few such integers are still exact in float32.
_LARGEST = 1 << 20
_WIDE = frozenset({types.INT32, types.INT64})
_KNOWN = types.NUMBERS - {types.FLOAT64} | {types.VARIANT}
_EXACT = ops.SHAPE_ONLY | {
    *("ArgMax", "ArgMin", "BroadcastTo", "Cast", "ConcatV2", "EnsureShape", "Equal", "ExpandDims"),
    *("GatherV2", "Greater", "GreaterEqual", "Identity", "Less", "LessEqual", "Max", "Maximum"),
    *("Min", "Minimum", "NotEqual", "OneHot", "Pack", "Pad", "PadV2", "Reshape", "ReverseV2"),
    *("Select", "SelectV2", "Slice", "Split", "SplitV", "Squeeze", "StridedSlice", "Tile"),
    *("Transpose", "Unpack"),
}
_SMALL_SUMS = frozenset({"Add", "AddV2", "Neg", "Sub"})


def objection(graph: Graph) -> str | None:
    return next(_objections(graph, judge(graph, range(len(graph.inputs)), nested=True)), None)


def admits(array: Array) -> bool:
    """Whether an input holds only numbers that both treat alike."""
    if array.dtype == np.float32:
        return math.isfinite(np.vdot(array, array))
    if array.dtype.kind in "iu":
        return array.itemsize < 4 or bool(array.min() > -_LARGEST and array.max() < _LARGEST)
    return bool(np.isfinite(array).all())


def _objections(graph: Graph, support: Support) -> Iterator[str]:
    for node in graph.nodes():
        if odd := [dtype for dtype in node.dtypes if dtype not in _KNOWN]:
            yield f"it has no {types.name(odd[0])}"
        elif node.bodies and not node.compiled:
            for body, inner in zip(node.bodies, support.bodies[node], strict=True):
                yield from _objections(body, inner)
        elif why := support.reasons.get(node):
            yield f"{node.op} is not safe there: {why}"
        elif node.op != "Placeholder" and not _is_exact(node, support.varying):
            yield f"its {node.op} on integers may round or overflow in another way"


def _is_exact(node: Node, varying: Collection[Tensor]) -> bool:
    taken = [tensor for tensor in node.inputs if tensor.dtype in types.INTEGERS]
    if not any(tensor in varying for tensor in taken):
        return True
    for array in (value(tensor) for tensor in taken if tensor.node.value):
        if array is None or (array.size and not admits(array)):
            return False
    if node.op == "Cast":
        return node.dtypes[0] in _WIDE or node.dtypes[0] not in types.INTEGERS
    counts = node.op in ("Cumsum", "Sum") and _is_flag(node.inputs[0])
    return node.op in _EXACT or ((counts or node.op in _SMALL_SUMS) and node.dtypes[0] in _WIDE)


def _is_flag(tensor: Tensor) -> bool:
    return tensor.node.op == "Cast" and tensor.node.inputs[0].dtype == types.BOOL
