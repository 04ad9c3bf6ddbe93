"""Leave out a tensor of one number where that number would do.

    SelectV2(c, -OnesLike(x), x)  ->  SelectV2(c, -1, x)

It needs `x` itself as the other choice, which gives the result its shape.
"""

from __future__ import annotations

import numpy as np

from tensorlift._graph import types
from tensorlift._graph.editor import Editor, scalar
from tensorlift._graph.ir import Tensor, constant
from tensorlift._passes._linear import clone


def run(editor: Editor) -> None:
    for node in editor.nodes("SelectV2"):
        condition, *choices = node.inputs
        for index in range(2) if node.dtypes[0] in types.FLOATS else ():
            if (number := _filling(choices[index], choices[1 - index])) is not None:
                choices[index] = constant(np.array(number), node.dtypes[0])
                editor.replace(node, clone(node, condition, *choices))
                break


def _filling(tensor: Tensor, like: Tensor) -> float | None:
    """The one number in a tensor, if that has the shape of `like`."""
    node = tensor.node
    if node.controls:
        return None
    if node.op in ("OnesLike", "ZerosLike") and node.inputs[0] == like:
        return float(node.op == "OnesLike")
    if node.op == "Neg" and (number := _filling(node.inputs[0], like)) is not None:
        return -number
    if node.op == "Fill" and (shape := node.inputs[0].node).op == "Shape":
        return scalar(node.inputs[1]) if shape.inputs[0] == like and not shape.controls else None
    return None
