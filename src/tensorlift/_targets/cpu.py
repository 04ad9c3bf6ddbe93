"""The CPU target's fixed rules."""

from __future__ import annotations

from tensorlift._graph.ir import Graph
from tensorlift._planner.cost import SLIDING

XLA = "xla"
# Without timing, only what has not been seen to lose.
RULE_OPTIONS = ("hoist_from_loops", "unroll_loops", "fold_padding")


def compiles_by_rule(stage: Graph) -> bool:
    """XLA's convolutions on the CPU are slower than TensorFlow's own, often several times."""
    return not any(node.op in SLIDING for node in stage.all_nodes())
