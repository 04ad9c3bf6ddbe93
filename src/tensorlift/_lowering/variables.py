"""Keep a stage's weights on its device.

A constant that is handed to a call crosses again each time. A variable is copied once.
"""

from __future__ import annotations

from tensorlift._graph.encode import shared_key
from tensorlift._graph.ir import Graph, Node, apply
from tensorlift._graph.saver import variable_for


class Variables:
    """One variable for each distinct weight.

    Attributes:
        restorers: As in `Model`.
    """

    def __init__(self) -> None:
        self.restorers: dict[Node, list[Node]] = {}
        self._handles: dict[str, Node] = {}

    def hold_weights_of(self, graph: Graph) -> None:
        for node in list(graph.all_nodes()):
            if (weight := node.value) and shared_key(node):
                if weight.digest not in self._handles:
                    handle, restorer = variable_for(weight, node.name, "stage")
                    self._handles[weight.digest], self.restorers[handle] = handle, [restorer]
                handle = self._handles[weight.digest]
                node.become(apply("ReadVariableOp", handle[0], dtype=weight.dtype))
