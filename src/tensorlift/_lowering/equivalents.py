"""Put ops that compile, and answer alike, in the place of three that do not.

    CropAndResize(image, boxes)    ->  four gathers, blended
    NonMaxSuppressionV4(boxes)     ->  a loop that keeps the best box and drops its neighbours
    TopKV2(x)                      ->  x at the indices of TopKV2(x with -0 made 0)

XLA has no kernel for the first. For the others it breaks ties, and fills what is left of the
result, otherwise than TensorFlow does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorlift._graph import ops, types
from tensorlift._graph.editor import integers
from tensorlift._graph.ir import (
    Graph,
    Node,
    Tensor,
    apply,
    cast,
    constant,
    function,
    inputs_like,
    make,
    reshape,
)
from tensorlift._passes._linear import clone, item_of


def run(program: Graph) -> None:
    for graph in list(program.graphs(compiled=False)):
        for node in graph.nodes():
            if node.op == "CropAndResize":
                node.become(_crop_and_resize(node))
            elif node.op == "NonMaxSuppressionV4":
                node.become(make("IdentityN", *_suppress(node))[0])
            elif node.op == "TopKV2" and node.inputs[0].dtype in types.FLOATS:
                node.become(make("IdentityN", *_top_k(node))[0])


def _op(op: str, *inputs: Tensor | Any) -> Tensor:
    """Numbers take the type of the last tensor among the inputs."""
    dtype = [x for x in inputs if isinstance(x, Tensor)][-1].dtype
    return apply(op, *(x if isinstance(x, Tensor) else constant(x, dtype) for x in inputs))


def _as_written(x: Tensor, value: float | None = None) -> Tensor:
    """Stop the compiler from fusing a product into a sum, or dividing by multiplying.

    Gives `x`, or `value` in its shape. On a CPU, TensorFlow 2.20 drops the barrier too early, but
    it cannot see through the test for NaN.
    """
    choices = (x, np.nan) if value is None else (value, x)
    hidden = _op("SelectV2", _op("Equal", x, x), *choices)
    return apply("XlaOptimizationBarrier", hidden)


def _top_k(node: Node) -> list[Tensor]:
    x = node.inputs[0]
    indices = clone(node, _op("SelectV2", _op("Equal", x, 0), constant(0, x.dtype), x)).node[1]
    return [apply("GatherV2", x, indices, constant(-1), batch_dims=-1), indices]


def _crop_and_resize(node: Node) -> Tensor:
    image, boxes, owners, size = node.inputs
    counts = integers(size) or []
    _, height, width, channels = make("Unpack", apply("Shape", image), num=4).outputs
    top, left, bottom, right = make("Unpack", boxes, num=4, axis=1).outputs
    ys = reshape(_samples(top, bottom, height, counts[0]), -1, counts[0], 1)
    xs = reshape(_samples(left, right, width, counts[1]), -1, 1, counts[1])
    pixels = apply("Reshape", image, _op("Pack", -1, channels))
    first_row = _op("Mul", reshape(owners, -1, 1, 1), height)

    def at(y: Tensor, x: Tensor) -> Tensor:
        row, column = (_clamp(cast(n, types.INT32), most) for n, most in ((y, height), (x, width)))
        index = _op("AddV2", _op("Mul", _op("AddV2", first_row, row), width), column)
        return cast(apply("GatherV2", pixels, index, constant(0)), types.FLOAT32)

    def blend(low: Tensor, high: Tensor, position: Tensor) -> Tensor:
        share = apply("ExpandDims", _op("Sub", position, _op("Floor", position)), constant(-1))
        return _op("AddV2", low, _op("Mul", _op("Sub", high, low), share))

    if node.attrs["method"] == b"nearest":
        crops = at(_round_up(ys), _round_up(xs))
    else:
        rows = (_op(side, ys) for side in ("Floor", "Ceil"))
        above, below = (blend(at(y, _op("Floor", xs)), at(y, _op("Ceil", xs)), xs) for y in rows)
        crops = blend(above, below, ys)
    inside = apply(
        "ExpandDims", _op("LogicalAnd", _inside(ys, height), _inside(xs, width)), constant(-1)
    )
    return _op("SelectV2", inside, crops, node.attrs["extrapolation_value"])


def _samples(start: Tensor, end: Tensor, size: Tensor, count: int) -> Tensor:
    """Where a crop's pixels lie, in TensorFlow's order of rounding.

    A box that ends on the image's edge puts its last sample one rounding in or out of the image.
    """
    last = cast(_op("Sub", size, 1), types.FLOAT32)
    if count == 1:
        return _op("Mul", _op("Mul", _op("AddV2", start, end), 0.5), last)
    span = _op("Mul", _op("Sub", end, start), last)
    steps = _as_written(span, count - 1)
    offsets = _op("Mul", reshape(_op("RealDiv", span, steps), -1, 1), np.arange(count))
    first = reshape(_op("Mul", start, last), -1, 1)
    return _op("AddV2", _as_written(first), _as_written(offsets))


def _round_up(x: Tensor) -> Tensor:
    whole = _op("Floor", x)
    return _op("AddV2", whole, cast(_op("GreaterEqual", _op("Sub", x, whole), 0.5), x.dtype))


def _clamp(index: Tensor, size: Tensor) -> Tensor:
    return _op("Maximum", _op("Minimum", index, _op("Sub", size, 1)), 0)


def _inside(x: Tensor, size: Tensor) -> Tensor:
    last = cast(_op("Sub", size, 1), x.dtype)
    return _op("LogicalAnd", _op("GreaterEqual", x, 0), _op("LessEqual", x, last))


def _suppress(node: Node) -> list[Tensor]:
    boxes, scores, size, overlap, least = node.inputs
    (most,) = integers(size) or [0]
    y1, x1, y2, x2 = make("Unpack", boxes, num=4, axis=1).outputs
    corners = (_op(side, *pair) for side in ("Minimum", "Maximum") for pair in ((y1, y2), (x1, x2)))
    kept, live = constant(np.zeros(most, np.int32)), _op("Greater", scores, least)
    start = [constant(0), kept, live, scores, apply("Pack", *corners), overlap]

    count, _, live, *_ = given = inputs_like(start)
    goes_on = _op("LogicalAnd", _op("Less", count, most), apply("Any", live, constant(0)))
    condition = function(given, [goes_on], "suppress_while")

    count, kept, live, scores, sides, overlap = given = inputs_like(start)
    candidates = _op("SelectV2", live, scores, -np.inf)
    position = _op("Range", 0, item_of(apply("Shape", scores), 0), 1)
    is_best = _op(
        "LogicalAnd", live, _op("Equal", candidates, apply("Max", candidates, constant(0)))
    )
    best = apply("Min", _op("SelectV2", is_best, position, np.iinfo(np.int32).max), constant(0))
    chosen = apply("GatherV2", sides, best, constant(1))
    close = _op("Greater", _overlaps(sides, chosen), overlap)
    gone = _op("LogicalOr", close, _op("Equal", position, best))
    kept = _op("SelectV2", _op("Equal", count, np.arange(most)), best, kept)
    live = _op("LogicalAnd", live, _op("LogicalNot", gone))
    body = function(given, [_op("AddV2", count, 1), kept, live, *given[3:]], "suppress_one")

    loop = make(ops.WHILE, *start, name=f"{node.name}/loop")
    loop.bodies = (condition, body)
    return [loop[1], loop[0]]


def _overlaps(boxes: Tensor, box: Tensor) -> Tensor:
    """The intersection over the union, which is zero for a box with no area."""
    ours, theirs = (make("Unpack", sides, num=4).outputs for sides in (boxes, box))

    def area(top: Tensor, left: Tensor, bottom: Tensor, right: Tensor) -> Tensor:
        sides = (_op("Maximum", _op("Sub", *pair), 0) for pair in ((bottom, top), (right, left)))
        return _as_written(_op("Mul", *sides))

    sides = ("Maximum", "Maximum", "Minimum", "Minimum")
    shared = area(*map(_op, sides, ours, theirs))
    union = _op("Sub", _op("AddV2", area(*ours), area(*theirs)), shared)
    return _op("SelectV2", _op("Greater", shared, 0), _op("RealDiv", shared, union), 0)
