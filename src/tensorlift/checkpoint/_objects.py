"""The object graph of an object-based checkpoint.

TensorFlow restores by walking this graph's edges from node 0, and only then looks at a key. So
keys that are renamed without their edges restore nothing, and raise no error either.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.message import DecodeError

from tensorlift._messages import declare
from tensorlift.checkpoint._bundle import Bundle
from tensorlift.checkpoint._format import OBJECT_GRAPH, CheckpointError
from tensorlift.checkpoint._reader import Checkpoint

ATTRIBUTES, _SLOT = "/.ATTRIBUTES/", "/.OPTIMIZER_SLOT/"
_MAX_PATH = 4096
_Graph = declare(
    "tensorlift.objects",
    {
        "Graph": {1: "repeated Object nodes"},
        "Object": {
            1: "repeated Edge children",
            2: "repeated Attribute attributes",
            3: "repeated Slot slot_variables",
            4: "Saver registered_saver",
            5: "Flag has_checkpoint_values",
        },
        "Edge": {1: "int32 node_id", 2: "string local_name"},
        "Attribute": {1: "string name", 2: "string full_name", 3: "string checkpoint_key"},
        "Slot": {1: "int32 variable", 2: "string name", 3: "int32 slot"},
        "Saver": {1: "string name"},
        "Flag": {1: "bool value"},
    },
)["Graph"]


@dataclass(eq=False)
class Node:
    """An object. Edge names are escaped as in keys. `slots` are by variable and name."""

    proto: Any = field(default_factory=lambda: _Graph().nodes.add())
    children: dict[str, Node] = field(default_factory=dict)
    slots: dict[tuple[Node, str], Node] = field(default_factory=dict)

    @property
    def has_value(self) -> bool:
        return bool(self.proto.attributes or self.proto.registered_saver.name)

    def find(self, path: str) -> Node | None:
        node: Node | None = self
        for part in path.split("/") if path else ():
            node = node.children.get(part) if node else None
        return node


class Graph:
    """`owners` has the node of each key, and `strays` the keys that belong to none."""

    def __init__(self, stored: Bundle) -> None:
        self._stored = stored
        try:
            protos = _Graph.FromString(stored.bytes_of(OBJECT_GRAPH)).nodes
        except DecodeError as error:
            raise self._damaged("it is malformed") from error
        nodes = dict(enumerate(map(Node, protos))) or {0: Node()}
        try:
            for node in nodes.values():
                edges, slots = node.proto.children, node.proto.slot_variables
                node.children = {escape(edge.local_name): nodes[edge.node_id] for edge in edges}
                node.slots = {(nodes[s.variable], escape(s.name)): nodes[s.slot] for s in slots}
        except KeyError as error:
            raise self._damaged("an edge leads nowhere") from error
        self.root = nodes[0]
        recorded = {
            name: node
            for node in self.paths_with_slots()
            for attribute in node.proto.attributes
            for name in (attribute.checkpoint_key, object_path(attribute.checkpoint_key))
        }
        self.owners: dict[str, Node] = {}
        self.strays: list[str] = []
        for key in stored:
            # One attribute may stand for several keys, such as a table's keys and values.
            path = object_path(key)
            owner = recorded.get(key) or recorded.get(path) or self.find(path)
            if owner and owner.has_value and ATTRIBUTES in key:
                self.owners[key] = owner
            elif key != OBJECT_GRAPH:
                self.strays.append(key)

    def find(self, path: str) -> Node | None:
        """The object or the slot at the path that a key has."""
        path, optimizer_path, name = split_slot(path)
        node = self.root.find(path)
        if name is None or node is None:
            return node
        optimizer = self.root.find(optimizer_path)
        return optimizer.slots.get((node, name)) if optimizer else None

    def paths(self, through: Iterable[str] = ()) -> dict[Node, str]:
        """The shortest path to each object, which is its key's, unless it lies on `through`."""
        found = {self.root: ""}
        for path in through:
            node, walked = self.root, []
            for part in path.split("/"):
                if part not in node.children:
                    break
                node = node.children[part]
                walked.append(part)
                found.setdefault(node, "/".join(walked))
        queue = list(found)
        for node in queue:
            for name, child in node.children.items():
                if child not in found:
                    found[child] = below(found[node], name)
                    queue.append(child)
                    if len(found[child]) > _MAX_PATH:
                        raise self._damaged("its objects are nested beyond reason")
        return found

    def paths_with_slots(self) -> dict[Node, str]:
        paths = self.paths()
        for optimizer, path in list(paths.items()):
            for (variable, name), slot in optimizer.slots.items():
                if variable in paths and _SLOT not in paths[variable]:
                    paths.setdefault(slot, slot_path(paths[variable], path, name))
        return paths

    def serialize(self) -> bytes:
        """The objects that can still be reached."""
        numbers = {node: number for number, node in enumerate(self.paths_with_slots())}
        graph = _Graph()
        for node in numbers:
            proto = graph.nodes.add()
            proto.CopyFrom(node.proto)
            del proto.children[:], proto.slot_variables[:]
            for name, child in node.children.items():
                proto.children.add(node_id=numbers[child], local_name=unescape(name))
            for (variable, name), slot in node.slots.items():
                if variable in numbers and slot in numbers:
                    proto.slot_variables.add(
                        variable=numbers[variable], name=unescape(name), slot=numbers[slot]
                    )
        for node in holding_values(numbers):
            graph.nodes[numbers[node]].has_checkpoint_values.value = True
        return bytes(graph.SerializeToString())

    def _damaged(self, cause: str) -> CheckpointError:
        return self._stored._damaged(OBJECT_GRAPH, cause)


def graph_of(stored: Checkpoint) -> Graph | None:
    """The object graph, if the checkpoint is of the kind that has one."""
    return Graph(stored) if isinstance(stored, Bundle) and OBJECT_GRAPH in stored else None


def reach(
    starts: Iterable[Node], follow: Callable[[str, Node], bool] = lambda name, child: True
) -> set[Node]:
    """The objects that edges lead to from `starts`, and those themselves."""
    queue = list(starts)
    seen = set(queue)
    for node in queue:
        for name, child in node.children.items():
            if child not in seen and follow(name, child):
                seen.add(child)
                queue.append(child)
    return seen


def holding_values(nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes` that have a value, or lead to one."""
    parents: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in parents:
        for child in node.children.values():
            parents.get(child, []).append(node)
    queue = [node for node in parents if node.has_value or node.slots]
    found = set(queue)
    for node in queue:
        new = set(parents[node]) - found
        found |= new
        queue += new
    return found


def below(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def slot_path(variable: str, optimizer: str, name: str) -> str:
    return f"{variable}{_SLOT}{optimizer}/{name}"


def object_path(key: str) -> str:
    """A key without its attribute: `enc/w` for `enc/w/.ATTRIBUTES/VARIABLE_VALUE`."""
    return key.partition(ATTRIBUTES)[0]


def split_slot(path: str) -> tuple[str, str, str | None]:
    """The paths of the variable and the optimizer, and the slot's name if it is a slot."""
    variable, _, rest = path.partition(_SLOT)
    optimizer, _, name = rest.rpartition("/")
    return variable, optimizer, name if rest else None


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def unescape(name: str) -> str:
    return re.sub(r"\.([.S])", lambda found: "/" if found[1] == "S" else ".", name)
