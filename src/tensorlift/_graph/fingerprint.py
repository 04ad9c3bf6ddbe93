"""Tell whether two graphs compute the same thing in the same way, whatever their names."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from tensorlift._graph.ir import Graph, Node


def content(node: Node) -> Hashable:
    """All that a node is, apart from its name and its edges."""
    return (
        node.op,
        tuple(sorted(node.attrs.items())),
        node.value.digest if node.value else None,
        tuple(map(fingerprint, node.bodies)),
        node.name if node.pinned else None,
    )


def fingerprint(graph: Graph) -> str:
    nodes = [*graph.nodes(), graph.sink]
    position = {node: index for index, node in enumerate(nodes)}
    digest = hashlib.sha256(repr(len(graph.inputs)).encode())
    for node in nodes:
        inputs = [(position[source], port) for source, port in node.inputs]
        controls = [position[control] for control in node.controls]
        digest.update(repr((content(node), inputs, controls)).encode())
    return digest.hexdigest()
