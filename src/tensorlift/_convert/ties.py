"""Tell a near-tie from a wrong answer.

An argmax, a top-k, box suppression or a threshold turns the last digit of a float into another
label or order. A difference is put down to that only if both of these hold:

1. The floats that feed those choices differ, but by no more than the tolerance.
2. The original alone reaches each differing value, when the floats that feed its choices are
   shaken by as much as the tolerance.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensorlift._convert.compare import is_float, moved, relative_error
from tensorlift._graph import ops, types
from tensorlift._graph.ir import Graph, Node, Tensor, ancestors, apply, constant
from tensorlift._graph.model import Model, positional
from tensorlift._graph.session import Request, RunError, Session, load
from tensorlift._graph.types import Array
from tensorlift._passes.freeze import read_only_values
from tensorlift._passes.pipeline import Pipeline
from tensorlift._planner.cost import multiplies
from tensorlift._targets.serving import uses_xla

_ORDERS = ("ArgMax", "ArgMin", "TopK", "InTopK", "NonMaxSuppression", "CombinedNonMax")
_THRESHOLDS = frozenset(
    {"Bucketize", "Ceil", "Floor", "Greater", "GreaterEqual", "Less", "LessEqual", "Rint", "Round"}
    | {"CropAndResize"}  # A sample on the image's edge is either inside it or outside.
)
_SHAKES = 32
# If a quarter of the shakes explain few of many differences, the rest will not explain them all.
_TRIAL, _MANY, _FEW = _SHAKES // 4, 32, 1 / 3


@dataclass(frozen=True)
class NearTie:
    error: float
    agreement: float


class _Probe:
    """One signature of a model, loaded to show the floats that feed each output's choices."""

    def __init__(self, model: Model, name: str, *, is_original: bool) -> None:
        self._model, self._signature = model, model.signatures[name]
        pipeline, graph = Pipeline(read_only_values(model)), self._signature.graph
        # A candidate's graph is edited between checks, so its tidy form cannot be remembered.
        tidy = pipeline.tidy_signature(graph) if is_original else pipeline.tidy(graph)
        self._graph = Graph(tidy.inputs, tidy.outputs)
        pairs = zip(self._signature.fetches, tidy.outputs, strict=True)
        self.feeding = {key: _first_floats(Graph(tidy.inputs, [tensor])) for key, tensor in pairs}
        self._floats = list(dict.fromkeys(t for own in self.feeding.values() for t in own))
        self._session: Session | None = None
        self._request: Request | None = None
        self._seen: dict[str, list[list[Array]]] = {}

    @property
    def is_loaded(self) -> bool:
        return self._session is not None

    def load(self, stack: contextlib.ExitStack, scratch: Path, shake_by: float | None) -> None:
        if not self.is_loaded:
            graphs = {"floats": Graph(self._graph.inputs, self._floats)}
            if shake_by is not None:
                graphs["shaken"] = _shake(self._graph.copy(), shake_by)
            self._session = stack.enter_context(load(self._model.serving(graphs), scratch))

    def floats(self, request: Request, output: str) -> list[Array]:
        found = dict(zip(self._floats, self._run("floats", request, 0), strict=True))
        return [found[tensor] for tensor in self.feeding[output]]

    def shaken(self, request: Request, output: str) -> Iterator[Array]:
        port = list(self._signature.fetches).index(output)
        return (self._run("shaken", request, turn)[port] for turn in range(_SHAKES))

    def _run(self, graph: str, request: Request, turn: int) -> list[Array]:
        """The runs on one request serve all of its outputs."""
        assert self._session is not None
        if request is not self._request:
            self._request, self._seen = request, {}
        runs = self._seen.setdefault(graph, [])
        if turn == len(runs):
            feeds = positional(request[key] for key in self._signature.feeds)
            runs.append(list(self._session.run(graph, feeds).values()))
        return runs[turn]


class TieJudge:
    """Judges the differences between two models. Its probes are loaded when first needed."""

    def __init__(
        self, original: Model, other: Model, tolerance: float, scratch: Path, elsewhere: bool
    ) -> None:
        self._original, self._other = original, other
        self._tolerance, self._scratch, self._elsewhere = tolerance, scratch, elsewhere
        self._probes: dict[str, list[_Probe]] = {}
        self._stack = contextlib.ExitStack()

    def close(self) -> None:
        self._stack.close()

    def has_probed(self, signature: str) -> bool:
        return any(probe.is_loaded for probe in self._probes.get(signature, ()))

    def judge(
        self, signature: str, output: str, request: Request, expected: Array, actual: Array
    ) -> NearTie | None:
        if signature not in self._probes:
            self._probes[signature] = [
                _Probe(self._original, signature, is_original=True),
                _Probe(self._other, signature, is_original=False),
            ]
        original, other = probes = self._probes[signature]
        if not all(probe.feeding[output] for probe in probes) or expected.dtype != actual.dtype:
            return None
        original.load(self._stack, self._scratch, self._tolerance)
        other.load(self._stack, self._scratch, None)
        try:
            ours, theirs = (probe.floats(request, output) for probe in probes)
            error = max(min((relative_error(a, b) for b in theirs), default=math.inf) for a in ours)
            # Equal floats make equal choices. But a probe is neither compiled nor batched.
            may_differ = error or self._elsewhere or _runs_otherwise(self._other)
            if error > self._tolerance or not may_differ:
                return None
            agreement = self._agreement(expected, actual, original.shaken(request, output))
        except RunError:
            return None
        return None if agreement is None else NearTie(error, agreement)

    def _agreement(self, expected: Array, actual: Array, shaken: Iterator[Array]) -> float | None:
        if expected.shape != actual.shape:  # A box more or less.
            alike = (other for other in shaken if other.shape == actual.shape)
            if (first := next(alike, None)) is None:
                return None
            return None if self._agreement(first, actual, alike) is None else 0.0
        explained, low, high = np.zeros(expected.shape, bool), expected, expected
        alike = (other for other in shaken if other.shape == expected.shape)
        differing = moved(expected, actual, self._tolerance)
        for turn, other in enumerate(itertools.chain([expected], alike)):
            flipped = moved(expected, other, self._tolerance)
            explained |= flipped & ~moved(other, actual, self._tolerance)
            if is_float(expected):  # It may depend on several choices, each of which can flip.
                low, high = np.minimum(low, other), np.maximum(high, other)
                explained |= moved(low, high, self._tolerance) & (low <= actual) & (actual <= high)
            rest = np.where(explained, expected, actual).astype(expected.dtype)
            if relative_error(expected, rest) <= self._tolerance:
                return 1 - float(differing.mean())
            if turn == _TRIAL and differing.sum() >= _MANY and explained[differing].mean() < _FEW:
                break
        return None


def _runs_otherwise(model: Model) -> bool:
    nodes = (node for graph in model.graphs() for node in graph.all_nodes())
    return uses_xla(model) or any(ops.GUARD in node.attrs for node in nodes)


def _choices(graph: Graph, rounded_inputs: bool = False) -> Iterator[Node]:
    """The choices made on floats that went through a product, where rounding can differ."""
    rounded = set(graph.inputs) if rounded_inputs else set()
    for node in graph.nodes():
        fed = not rounded.isdisjoint(tensor.node for tensor in node.inputs)
        if fed or multiplies(node):
            rounded.add(node)
        floats = any(t.dtype in types.FLOATS and t.node in rounded for t in node.inputs)
        if floats and _is_choice(node):
            yield node
        for body in node.bodies:
            yield from _choices(body, fed)


def _is_choice(node: Node) -> bool:
    truncates = node.op == "Cast" and node.dtypes[0] in types.INTEGERS
    return (
        truncates or node.op == "AsString" or node.op in _THRESHOLDS or node.op.startswith(_ORDERS)
    )


def smooth_floats(graph: Graph) -> list[Tensor]:
    """The last floats before any choice: where a small change has only a small effect."""
    return _first_floats(graph, graph.outputs)


def _first_floats(graph: Graph, besides: Sequence[Tensor] = ()) -> list[Tensor]:
    """The floats that feed a choice, or a loop with one in it, and depend on no earlier choice."""
    choices = set(_choices(graph))
    later: set[Node] = set()
    found: list[Tensor] = []
    for node in ancestors(tensor.node for tensor in graph.outputs):
        if not choices.isdisjoint(node.all_nodes()):
            found += [t for t in _floats(node.inputs) if t.node not in later]
            later.add(node)
        elif not later.isdisjoint(tensor.node for tensor in node.inputs):
            later.add(node)
    found += [tensor for tensor in _floats(besides) if tensor.node not in later]
    return list(dict.fromkeys(found))


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    unlisted = (t.node.inputs[0] if t.node.op == "TensorListFromTensor" else t for t in tensors)
    return [tensor for tensor in unlisted if tensor.dtype in types.FLOATS and not tensor.node.value]


def _shake(graph: Graph, tolerance: float) -> Graph:
    seeds = itertools.count(1)  # So that the same models get the same verdict each time.
    for node in list(_choices(graph)):
        shaken = {t: _noisy(t, tolerance, next(seeds)) for t in _floats(node.inputs)}
        node.inputs = [shaken.get(tensor, tensor) for tensor in node.inputs]
    return graph


def _noisy(x: Tensor, tolerance: float, seed: int) -> Tensor:
    """x * (1 + tolerance * u) + tolerance * u * typical, for u between -1 and 1.

    A sum near zero carries the rounding of its larger terms, hence the typical size. It is capped
    so that a mask of -1e9 does not make everything a tie. Zeros come from masks and ReLUs, are
    exact, and stay.
    """

    def number(amount: float | list[int], dtype: int = x.dtype) -> Tensor:
        made = constant(amount, dtype)
        made.node.controls = [x.node]  # Keeps it in the frame of a TF1 loop.
        return made

    uniform = apply("RandomUniform", apply("Shape", x), dtype=x.dtype, seed=seed)
    noise = apply("Mul", apply("Sub", uniform, number(0.5)), number(2 * tolerance))
    capped = apply(
        "Reshape", apply("Minimum", apply("Abs", x), number(1)), number([-1], types.INT32)
    )
    typical = apply("Mul", apply("Sign", x), apply("Mean", capped, number([0], types.INT32)))
    offset = apply("Mul", noise, typical)
    return apply("AddV2", apply("Mul", x, apply("AddV2", noise, number(1))), offset)
