"""Keep a loop that stands many times in a graph as calls of one function.

    90 x While(body, to be lowered)  ->  90 x While(body)

TensorFlow would copy the body into the graph for each, and optimise every copy before the first
answer. Detectors suppress boxes with one such loop for each class.
"""

from __future__ import annotations

from collections import defaultdict

from tensorlift._graph import ops
from tensorlift._graph.editor import Editor
from tensorlift._graph.fingerprint import fingerprint
from tensorlift._graph.ir import Node, is_stateful

_MANY = 8


def run(editor: Editor) -> None:
    loops = [node for node in editor.nodes(ops.WHILE) if ops.LOWERED in node.attrs]
    alike: defaultdict[str, list[Node]] = defaultdict(list)
    for loop in loops if len(loops) >= _MANY else ():
        if not is_stateful(loop):
            alike[fingerprint(loop.bodies[1])].append(loop)
    for loop in (loop for group in alike.values() if len(group) >= _MANY for loop in group):
        del loop.attrs[ops.LOWERED]
        editor.changed = True
