"""Reduce booleans down a column as floats, for which TensorFlow has vector code.

    All(b, axis)  ->  Min(Cast(b, float32), axis) > 0
    Any(b, axis)  ->  Max(Cast(b, float32), axis) > 0

Declines where the last axis is reduced, or few elements are known to be.
"""

from __future__ import annotations

import math

from tensorlift._graph import types
from tensorlift._graph.editor import Editor, integers
from tensorlift._graph.ir import apply, cast, constant

_MIN_ELEMENTS = 1 << 12
_TWINS = {"All": "Min", "Any": "Max"}


def run(editor: Editor) -> None:
    for node in editor.nodes(*_TWINS):
        flags, axis = node.inputs
        axes, shape = integers(axis), editor.shape(flags)
        if not axes or -1 in axes:
            continue
        if shape is not None:
            small = None not in shape[1:] and math.prod(filter(None, shape)) < _MIN_ELEMENTS
            if small or len(shape) - 1 in axes:
                continue
        numbers = cast(flags, types.FLOAT32)
        reduced = apply(_TWINS[node.op], numbers, axis, keep_dims=node.attrs["keep_dims"])
        editor.replace(node, apply("Greater", reduced, constant(0, types.FLOAT32)))
