"""Where each node stands in TF1 control flow, which is made of plain nodes and not of bodies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorlift._graph import ops
from tensorlift._graph.ir import Node

Context = frozenset[Hashable]


def in_loops(order: Sequence[Node]) -> set[Node]:
    """The nodes between an Enter and its Exit, both included."""
    if not any(node.op in ops.ENTER for node in order):
        return set()
    depth: dict[Node, int] = {}
    for node in order:
        levels = (depth.get(source, 0) - (source.op in ops.EXIT) for source in node.sources())
        depth[node] = max(levels, default=0) + (node.op in ops.ENTER)
    return {node for node, level in depth.items() if level > 0}


def contexts(order: Sequence[Node]) -> dict[Node, Context]:
    """Nodes with equal contexts run in the same iterations and under the same conditions."""
    found: dict[Node, Context] = {}
    for node in order:
        context: Context = frozenset()
        for source, port in node.inputs:
            context |= found.get(source, frozenset())
            if source.op in ops.SWITCH:
                context |= {(source.inputs[1], port)}
        for control in node.controls:
            context |= found.get(control, frozenset())
        if node.op in ops.ENTER:
            context = frozenset({node.attrs["frame_name"]})
        elif node.op in ops.EXIT:
            context = frozenset({("after", context)})
        elif node.op in ops.MERGE and not any(s.op in ops.ENTER for s in node.sources()):
            context = frozenset({node})
        found[node] = context
    return found


def not_always_run(order: Sequence[Node]) -> set[Node]:
    """The nodes whose outputs cannot be fetched: in a loop, or on one side of a branch."""
    sides: dict[Node, Context] = {}
    for node in order:
        taken = [
            sides.get(source, frozenset()) | _side(source, port)
            for source, port in node.inputs
            if source.op not in ops.NEXT_ITERATION
        ]
        if node.op in ops.MERGE:
            taken = [frozenset.intersection(*taken)]
        sides[node] = frozenset().union(*taken, *(sides.get(c, ()) for c in node.controls))
    looped = in_loops(order)
    inner = (source for node in looped for source in node.sources() if node.op not in ops.ENTER)
    # An Exit that no node of a loop uses is the outermost.
    looped = {node for node in looped if node.op not in ops.EXIT} | looped.intersection(inner)
    return looped | {node for node in order if sides[node] or node.op in ops.SWITCH}


def _side(source: Node, port: int) -> Context:
    branches = source.op in ops.SWITCH and source.inputs[1].node.op != "LoopCond"
    return frozenset({(source.inputs[1], port)} if branches else ())
