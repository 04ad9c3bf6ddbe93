"""Decide for each signature whether it may be padded to a length bucket."""

from __future__ import annotations

from collections.abc import Callable

from tensorlift._convert.bench import Bench
from tensorlift._convert.options import EXACT
from tensorlift._convert.requests.cases import TIMEOUT
from tensorlift._convert.requests.shaping import sequences
from tensorlift._convert.staging import Decisions, Staged
from tensorlift._graph.ir import Graph
from tensorlift._graph.model import positional
from tensorlift._graph.session import RunError, load
from tensorlift._lowering.buckets import Padding, conditions


def choose_padding(bench: Bench, decisions: Decisions, restage: Callable[[], Staged]) -> list[str]:
    """Fill `decisions.padding`, and return a note for each signature that is not padded."""
    staged, notes = restage(), []
    found = {name: sequences(staged.signature(name), bench.options) for name in staged.parts}
    if not any(found.values()):
        return [
            "--length-buckets found no sequence: no input has an open second size, "
            "and the graph makes no ragged tensor dense."
        ]
    for name in (name for name in found if found[name]):
        padding = decisions.padding[name] = Padding()
        refused = _find_cuts(bench, restage(), name, padding)
        if not refused and (refused := _difference(bench, restage(), name)):
            # Pad only requests that meet some conditions, and as few of those as will do.
            padding.conditions = conditions(staged.signature(name).graph, found[name])
            if not _difference(bench, restage(), name):
                for condition in list(padding.conditions):
                    padding.conditions.remove(condition)
                    if _difference(bench, restage(), name):
                        padding.conditions.append(condition)
                refused = _find_cuts(bench, restage(), name, padding) and refused
        if refused:
            del decisions.padding[name]
            notes.append(
                f"{name} is not padded to --length-buckets: {refused}. Only requests of exactly "
                "those lengths reach the device. Does the model ignore --pad-value in each input?"
            )
    return notes


def _difference(bench: Bench, staged: Staged, name: str) -> str | None:
    options, model = bench.options, staged.model()
    # Rounding to 16 bits, which comes later, must not hide what padding does.
    exact = options.settings.precision == "float32"
    tolerance = options.allowed_error if exact else min(options.allowed_error, EXACT)
    with load(model, bench.scratch) as session:
        checks = bench.reference.check(model, session.run, tolerance, bench.scratch).signatures
    return next((f"then {c.problems[0]}" for c in checks if c.name == name and c.problems), None)


def _find_cuts(bench: Bench, staged: Staged, name: str, padding: Padding) -> str | None:
    """Note the axes of outputs that grow with padding. Says why if none padded was answered."""
    model = staged.model()
    signature, padded = model.signatures[name], False
    probe = Graph(signature.graph.inputs, [*signature.graph.outputs, staged.padding[name]])
    why = "no request that the original answers needed padding, to test it on"
    with load(model.serving({name: probe}), bench.scratch) as session:
        for request, expected in bench.reference.answers(name):
            try:
                feeds = positional(request[key] for key in signature.feeds)
                *outputs, amount = session.run(name, feeds, TIMEOUT).values()
            except RunError as error:
                why = f"then it fails: {error}"
                continue
            padded |= bool(amount)
            for port, (before, after) in enumerate(zip(expected.values(), outputs, strict=True)):
                pairs = enumerate(zip(before.shape, after.shape, strict=False))
                if grown := [axis for axis, (a, b) in pairs if amount and b == a + amount]:
                    padding.cuts[port] = grown
    return None if padded else why
