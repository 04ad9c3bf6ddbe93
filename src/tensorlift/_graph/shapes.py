"""Static shapes, from TensorFlow's own shape functions.

TF Serving does not hold a request to the shapes that a model declares, and its own tutorial sends
a vector to an input declared as a matrix. So there are two kinds of shape here. Rewrites may use
only `proved` ones, which follow from the ops alone. `expected` ones also believe the declarations,
and serve to estimate costs.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tensorlift._graph import attrs, types
from tensorlift._graph.ir import Graph, Node, Tensor, placeholder
from tensorlift._graph.nodedef import fill_node
from tensorlift._graph.tensorflow import GraphDef, tf
from tensorlift._graph.types import Shape

# The oldest version in which a placeholder can be a scalar. Later ones retire ops.
_PRODUCER = 22
_SHAPE_SIZED = 64


def proved(graph: Graph) -> dict[Tensor, Shape]:
    """Shapes that hold for every request that gets as far as the tensor."""
    given = graph.input_shapes or [None] * len(graph.inputs)
    inputs = dict(zip(graph.parameters, given, strict=True))
    return infer(graph.nodes(), inputs, believe=False) or {}


def expected(graph: Graph, input_shapes: Sequence[Shape]) -> dict[Tensor, Shape]:
    """Shapes for inputs of the given shapes, believing what loops and branches declare."""
    inputs = dict(zip(graph.parameters, input_shapes, strict=True))
    return infer(graph.nodes(), inputs, believe=True) or proved(graph)


def declared(
    graph: Graph, batch_size: int, fixed: Mapping[int, Shape] | None = None
) -> list[Shape]:
    """The shapes of a signature's inputs, or `fixed` ones, with an open first dimension filled."""
    shapes = [(fixed or {}).get(i, node.attrs["shape"]) for i, node in enumerate(graph.inputs)]
    return [(batch_size, *shape[1:]) if shape and shape[0] is None else shape for shape in shapes]


def infer(
    nodes: Sequence[Node], given: Mapping[Tensor, Shape], *, believe: bool
) -> dict[Tensor, Shape] | None:
    """The shapes of the nodes' outputs, or None if a shape function objects.

    Tensors from nodes that are not listed have unknown shapes.
    """
    proto = GraphDef(versions={"producer": _PRODUCER})
    real = {node: f"n{i}" for i, node in enumerate(nodes) if not _is_stood_in_for(node, given)}
    stand_ins: dict[Tensor, str] = {}

    def name(tensor: Tensor) -> str:
        if tensor.node in real:
            return f"{real[tensor.node]}:{tensor.port}"
        if tensor not in stand_ins:
            label = f"p{len(stand_ins)}"
            stand_ins[tensor] = f"{label}:0"
            shape = given.get(tensor, _stated_shape(tensor, believe))
            node = placeholder(tensor.dtype, shape)
            if tensor.node.dtypes[tensor.port] > types.REFERENCE:
                node.op = "VariableV2"
            fill_node(proto.node.add(name=label), node)
        return stand_ins[tensor]

    for node, label in real.items():
        inputs = [name(tensor) for tensor in node.inputs]
        fill_node(proto.node.add(name=label, input=inputs), node)
    names = {tensor: name(tensor) for node in nodes for tensor in node.outputs}
    found = _imported(proto.SerializeToString(deterministic=True))
    return None if found is None else {tensor: found[label] for tensor, label in names.items()}


@functools.lru_cache(maxsize=64)  # A detector repeats the same loop for each class.
def _imported(serialized: bytes) -> dict[str, Shape] | None:
    graph = tf.Graph()
    try:
        with graph.as_default():
            tf.import_graph_def(GraphDef.FromString(serialized), name="")
    except ValueError:
        return None
    tensors = (tensor for op in graph.get_operations() for tensor in op.outputs)
    return {t.name: None if t.shape.rank is None else tuple(t.shape.as_list()) for t in tensors}


def _is_stood_in_for(node: Node, given: Mapping[Tensor, Shape]) -> bool:
    if node.value is not None:
        return node.value.size > _SHAPE_SIZED
    calls = attrs.names_functions(node.attrs)
    return bool(node.bodies or node.made_from) or calls or node[0] in given


def _stated_shape(tensor: Tensor, believe: bool) -> Shape:
    node = tensor.node
    if node.value is not None:
        return node.value.shape
    stated: Sequence[Shape] = node.attrs.get("output_shapes", ()) if node.bodies else ()
    return stated[tensor.port] if believe and tensor.port < len(stated) else None
