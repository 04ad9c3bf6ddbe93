"""Follow the calls in a GraphDef, without decoding or expanding anything."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorlift._errors import InputError
from tensorlift._graph import ops
from tensorlift._graph.limits import MAX_LOOP_NESTING, MAX_NESTING, MAX_NODES

_LOOPS = (ops.WHILE, ops.STATELESS[ops.WHILE])


class _Extent(NamedTuple):
    """What some nodes expand to: how many nodes, and how many calls and loops deep."""

    size: int = 0
    depth: int = 0
    loops: int = 0


def functions_of(graph_def: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph_def.library.function}


def callees(node: Any, functions: Mapping[str, Any]) -> list[str]:
    """The functions that a NodeDef may run, each as often as it names it."""
    if node.op in functions:  # TF1 uses the name as an op, and may hand it other functions.
        names = [node.op, *_named(node.attr.values())]
    elif keys := _function_attrs(node.op):
        names = list(_named(node.attr[key] for key in keys if key in node.attr))
    else:
        return []
    return [name for name in names if name in functions]


def _function_attrs(op: str) -> tuple[str, ...]:
    return _declared_function_attrs(op) if ops.exists(op) else ()


@functools.cache
def _declared_function_attrs(op: str) -> tuple[str, ...]:
    return tuple(key for key, kind in ops.get(op).kinds.items() if "func" in kind)


def _named(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function.name
            yield from _named(function.attr.values())


def check_growth(graph_def: Any) -> None:
    """Refuse recursion, and calls that nest too deeply or multiply too far.

    Nodes that no signature needs count too: TensorFlow inlines them when it loads the model.
    """
    functions = functions_of(graph_def)
    measured: dict[str, _Extent] = {}

    def measure(nodes: Any, callers: tuple[str, ...]) -> _Extent:
        size, depth, loops = len(nodes), 0, 0
        for node, name in ((n, name) for n in nodes for name in callees(n, functions)):
            if name in callers:
                raise InputError(
                    f"The function {name!r} calls itself. "
                    "Export the model with a loop in the place of the recursion."
                )
            if name not in measured and len(callers) < MAX_NESTING:
                measured[name] = measure(functions[name].node_def, (*callers, name))
            inner = measured.get(name, _Extent())
            size, depth = size + inner.size, max(depth, inner.depth + 1)
            loops = max(loops, inner.loops + (node.op in _LOOPS))
        _check_extent(extent := _Extent(size, depth, loops), callers)
        return extent

    measure(graph_def.node, ())


def _check_extent(extent: _Extent, callers: tuple[str, ...]) -> None:
    what = f"The function {callers[-1]!r}" if callers else "The graph"
    if len(callers) + extent.depth > MAX_NESTING:
        raise InputError(
            f"{what} lies in a chain of over {MAX_NESTING} calls, branches and loops. "
            "Export the model with fewer of them within each other."
        )
    if extent.loops > MAX_LOOP_NESTING:
        raise InputError(
            f"{what} nests over {MAX_LOOP_NESTING} loops. "
            "Export the model with fewer of them within each other."
        )
    if extent.size > MAX_NODES:
        raise InputError(
            f"{what} has {extent.size:,} nodes once its calls are inlined, and the limit is "
            f"{MAX_NODES:,}. Export the model with a loop in the place of repeated calls."
        )
