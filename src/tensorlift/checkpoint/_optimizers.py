"""Tell optimizer state from weights. Whatever is in doubt counts as a weight."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from tensorlift.checkpoint._objects import Graph, Node, reach

_V1_OPTIMIZERS = (
    "Adadelta|Adafactor|Adagrad|AdagradDA|Adam|AdaMax|Adamax|AdamW|AdamWeightDecay(?:Optimizer)?|"
    "Ftrl|LAMB|LARSOptimizer|LazyAdam|Momentum|Nadam|ProximalAdagrad|RMSProp|RMSprop|SGD"
)
_MAX_NAME = 4096
_V2_SLOTS = "accum_grad|accum_var|accumulator|linear|m|mg|momentum|rms|v|vhat"
_SLOT = re.compile(
    rf"(.+?)((?:/(?:t|part)_\d+)?/(?:(?:{_V1_OPTIMIZERS})(?:_\d+)?|adam_[mv]|({_V2_SLOTS})"
    r"|(ExponentialMovingAverage))|_slot_(?:m|v|vc|vr))",
    re.DOTALL,
)
_SCALAR = re.compile(
    r"(?:^|/)beta[12]_power(?:_\d+)?$"
    rf"|(?:^|/)(?:{_V1_OPTIMIZERS})(?:_\d+)?/(?:beta_?[12]?|decay|iter|learning_rate(?:_power)?"
    r"|l[12]_regularization_strength|momentum|momentum_cache|rho)$"
)
_IN_OPTIMIZER = re.compile(rf"(?:^|/)(?:{_V1_OPTIMIZERS})(?:_\d+)?/")
_EDGE = re.compile(r"(?:^|_)optimizer(?:s|_?\d+)?$")
# The attributes that mark an optimizer, in Keras 3 and late Keras 2, Keras 2, and TF1.
_MARKS = [
    {"_iterations", "_learning_rate", "_variables"},
    {"iter", "decay", "learning_rate"},
    {"beta1_power", "beta2_power"},
]


class Slot(NamedTuple):
    """A name-based slot, whose name is `before + variable + after`."""

    before: str
    variable: str
    after: str
    is_state: bool


def slots(names: Collection[str]) -> dict[str, Slot]:
    """The names that are made from another variable's.

    That is `dense/kernel/Adam`, and also `training/Adam/dense/kernel/m`: an optimizer that was
    built inside a scope puts that scope in front. A moving average follows its variable, but is
    no state, since it is often what gets served.
    """
    known = set(names)
    return {name: slot for name in names if (slot := _as_slot(name, known))}


def _as_slot(name: str, known: set[str]) -> Slot | None:
    if len(name) < _MAX_NAME and (match := _SLOT.fullmatch(name)):
        stem, after, is_plain, is_average = match.groups()
        starts = [0, *(slash.end() for slash in re.finditer("/", stem))]
        if (at := next((at for at in starts if stem[at:] in known), None)) is not None:
            # A name as plain as `v` needs more evidence than where it stands.
            if (
                not is_plain
                or _IN_OPTIMIZER.search(stem[:at])
                or {f"{stem}/m", f"{stem}/v"} <= known
            ):
                return Slot(stem[:at], stem[at:], after, not is_average)
    parent, slash, last = name.rpartition("/")
    return Slot("", parent, slash + last, False) if parent in known else None


def state_names(names: Collection[str]) -> set[str]:
    """The optimizer state among the names of a name-based checkpoint."""
    state = {name for name, slot in slots(names).items() if slot.is_state}
    return state | {name for name in names if _SCALAR.search(name)}


def optimizers(graph: Graph) -> set[Node]:
    """The optimizers in an object graph."""
    nodes = reach([graph.root])
    named = {child for node in nodes for name, child in node.children.items() if _EDGE.search(name)}
    marked = {n for n in nodes if n.slots or any(n.children.keys() >= mark for mark in _MARKS)}
    return (named | marked) - {graph.root}
