"""Move the edges of an object graph, so that code with the new attribute names restores.

    before:                   root -enc-> A -w-> B
    with enc=model/encoder:   root -model-> new -encoder-> A -w-> B

An object moves with all that it holds, its slots and its other names. One that lands on another
is merged into it.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorlift.checkpoint._objects import (
    Graph,
    Node,
    below,
    escape,
    holding_values,
    unescape,
)
from tensorlift.checkpoint._rules import Rules, check_new_name, collision

_SAVE_COUNTER = "save_counter"


class _Edge(NamedTuple):
    old: str
    new: str
    child: Node
    is_main: bool  # Else it is only another name for an object that has its place elsewhere.
    is_moved: bool


def move_edges(
    graph: Graph, rules: Rules, *, keep_old: bool
) -> tuple[list[tuple[str, str]], dict[Node, Node]]:
    """Returns the old and new path of each edge that moved, and what was merged into what."""
    paths = graph.paths(through=rules.scopes)
    valued = holding_values(paths)
    variables = {node for node in paths if node.has_value and not node.children}
    edges = _plan(paths, variables, valued, rules)
    if not keep_old:
        for node in paths:
            node.children = {}
    merged: dict[Node, Node] = {}
    for edge in sorted(edges, key=_order):
        *above, name = edge.new.split("/")
        parent = graph.root
        for part in above:
            parent = parent.children.setdefault(part, Node())
            if parent in variables:
                raise collision(paths[parent], edge.old, "/".join(above))
        child = merged.get(edge.child, edge.child)
        there = parent.children.setdefault(name, child) if name else parent
        if there is child or edge.child not in valued:
            continue
        if name and there in paths and there not in valued and not there.children:
            parent.children[name] = child  # Nothing is saved under what had the name.
            continue
        clash = (child.has_value and there.has_value) or child.slots.keys() & there.slots.keys()
        if clash or not edge.is_main or {child, there} & variables:
            raise collision(paths.get(there, edge.new), edge.old, edge.new)
        there.slots |= child.slots  # Its edges come one by one, since they lie deeper.
        valued.add(there)
        if not keep_old:
            there.proto.MergeFrom(child.proto)
            merged[child] = there
    for node in [*paths, *merged.values()]:
        node.children = {name: merged.get(child, child) for name, child in node.children.items()}
    moved = [(edge.old, edge.new) for edge in edges if edge.is_moved and edge.child in valued]
    return moved, merged


def _plan(
    paths: dict[Node, str], variables: set[Node], valued: set[Node], rules: Rules
) -> list[_Edge]:
    edges, new_paths = [], {"": ""}
    for node, path in sorted(paths.items(), key=lambda item: len(item[1])):
        for name, child in node.children.items():
            old, following = below(path, name), below(new_paths.get(path, path), name)
            if old == _SAVE_COUNTER and rules.scope_of(old) == "":
                new = old  # It is tf.train.Checkpoint's own, and is always at the root.
            elif child in variables:
                new = rules.apply(old)
                check_new_name(old, new)
            else:
                # Patterns see an object as the start of its variables' names: `enc/`.
                new = rules.apply(f"{old}/", count=False)
                new = new[:-1] if new[-1:] in ("", "/") and "//" not in f"/{new}" else following
                # A rule counts where it reaches something saved. Mostly a variable's edge says so.
                if child.has_value or child.slots or (paths[child] != old and child in valued):
                    rules.apply(f"{old}/")
            new = "/".join(escape(unescape(part)) for part in new.split("/"))
            is_main = paths[child] == old
            if is_main:
                new_paths[old] = new
            edges.append(_Edge(old, new, child, is_main, new != following))
    return edges


def _order(edge: _Edge) -> tuple[int, bool, bool]:
    """From the root down, and at each depth what stays before what moves there."""
    return edge.new.count("/") + bool(edge.new), not edge.is_main, edge.is_moved
