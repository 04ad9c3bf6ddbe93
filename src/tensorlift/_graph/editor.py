"""Edit a graph while knowing who uses each node."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tensorlift._graph import frames, ops, shapes, types
from tensorlift._graph.ir import Graph, Node, Tensor
from tensorlift._graph.types import Array, Shape
from tensorlift._graph.weights import LARGE


def value(tensor: Tensor) -> Array | None:
    """The value of a plain constant, unless it is too large to compute with."""
    weight = tensor.node.value
    return weight.array() if weight and is_constant(tensor) else None


def is_constant(tensor: Tensor) -> bool:
    node = tensor.node
    return node.value is not None and not node.controls and node.value.nbytes <= LARGE


def integers(tensor: Tensor) -> list[int] | None:
    """The elements of a constant axis, shape or permutation."""
    array = value(tensor)
    return None if array is None else [int(item) for item in array.flat]


def scalar(tensor: Tensor) -> float | None:
    """The value of a constant number of rank zero."""
    weight = tensor.node.value
    if weight is None or weight.shape or weight.dtype not in types.NUMBERS:
        return None
    return float(weight.array()) if is_constant(tensor) else None


class Editor:
    """Keeps the uses of one graph's nodes up to date through edits. Bodies are not entered."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.changed = False
        self._order = graph.nodes()
        self._framed = frames.in_loops(self._order)
        self.has_switches = any(node.op in ops.SWITCH for node in self._order)
        self._inputs = set(graph.inputs)
        self._live = {*self._order, graph.sink}
        self._users: defaultdict[Node, dict[Node, None]] = defaultdict(dict)
        for node in [*self._order, graph.sink]:
            for source in node.sources():
                self._users[source][node] = None

    def nodes(self, *wanted: str) -> Iterator[Node]:
        """The nodes from the start of the edit that are still in use, in order.

        Nodes inside TF1 loops are left out: a new constant would be in the wrong frame there.
        """
        for node in self._order:
            if (not wanted or node.op in wanted) and self.can_edit(node):
                yield node

    def can_edit(self, node: Node) -> bool:
        return node in self._live and node not in self._framed and node not in self._inputs

    def users(self, node: Node) -> list[Node]:
        """The nodes that read or wait for this one, the graph's sink among them."""
        return list(self._users[node])

    def is_awaited(self, node: Node) -> bool:
        return any(node in user.controls for user in self._users[node])

    def used_ports(self, node: Node) -> set[int]:
        return {t.port for user in self._users[node] for t in user.inputs if t.node is node}

    def only_user(self, node: Node) -> Node | None:
        """The one node that uses this one, if it does so once and not by a control edge."""
        if len(self._users[node]) != 1:
            return None
        (user,) = self._users[node]
        once = user.sources().count(node) == 1 and node not in user.controls
        return user if once else None

    def needed_for_outputs(self) -> set[Node]:
        """The nodes whose values reach an output. A question about a shape does not count."""
        needed = {tensor.node for tensor in self.graph.outputs}
        for node in reversed(self.graph.nodes()):
            if node in needed and node.op not in ops.SHAPE_ONLY:
                needed.update(tensor.node for tensor in node.inputs)
        return needed

    def shape(self, tensor: Tensor) -> Shape:
        """What holds of the tensor's shape for every request that reaches it."""
        weight = tensor.node.value
        return weight.shape if weight else self._shapes.get(tensor)

    def rank(self, tensor: Tensor) -> int | None:
        shape = self.shape(tensor)
        return None if shape is None else len(shape)

    @functools.cached_property
    def _shapes(self) -> dict[Tensor, Shape]:
        return shapes.proved(self.graph)

    def replace(self, node: Node, *tensors: Tensor | None, absorbed: Iterable[Node] = ()) -> None:
        """Put new nodes in the place of `node`, one tensor for each of its outputs in use.

        The first takes over the name, and the control inputs of `node` and of the `absorbed`
        nodes, whose work it includes.
        """
        first = next(tensor for tensor in tensors if tensor).node
        first.name = node.name
        if ops.MARKED in node.attrs:
            first.attrs[ops.MARKED] = node.attrs[ops.MARKED]
        inherited = (control for old in (node, *absorbed) for control in old.controls)
        first.controls = list(dict.fromkeys([*first.controls, *inherited]))
        self.redirect(node, tensors, [first])

    def redirect(
        self, node: Node, tensors: Sequence[Tensor | None], awaited: Sequence[Node]
    ) -> None:
        """Make the users of `node` read `tensors`, and those that waited for it wait for these."""
        users = self.users(node)
        for user in users:
            inputs = [(tensors[t.port] or t) if t.node is node else t for t in user.inputs]
            controls = user.controls
            if node in controls:
                controls = [*(control for control in controls if control is not node), *awaited]
            self.rewire(user, inputs, controls)
        if "_shapes" in self.__dict__:
            for old, new in zip(node.outputs, tensors, strict=False):
                if new is not None and new not in self._shapes:
                    self._shapes[new] = self._shapes.get(old)

    def rewire(
        self, node: Node, inputs: Sequence[Tensor], controls: Sequence[Node] | None = None
    ) -> None:
        """Give a node other inputs, which may be new nodes."""
        before = node.sources()
        node.inputs = list(inputs)
        if controls is not None:
            node.controls = list(dict.fromkeys(controls))
        self.changed = True
        if node not in self._live:
            return
        pending = [node]
        for user in pending:
            for source in user.sources():
                self._users[source][user] = None
                if source not in self._live:
                    self._live.add(source)
                    pending.append(source)
        after = set(node.sources())
        dropped = [(source, node) for source in before if source not in after]
        for source, user in dropped:
            self._users[source].pop(user, None)
            if not self._users[source] and source in self._live and source not in self._inputs:
                self._live.remove(source)
                dropped.extend((above, source) for above in source.sources())
