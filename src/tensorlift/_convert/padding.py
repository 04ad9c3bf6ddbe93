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


def choose_padding(bench: Bench, decisions: Decisions, restage: Callable[[], Staged]) -> list[str]:
    """Fill `decisions.cuts`, and return a note for each signature that is not padded."""
    options, notes, staged = bench.options, [], restage()
    wanted = [name for name in staged.parts if sequences(staged.signature(name), options)]
    if not wanted:
        return [
            "--length-buckets found no sequence: no input has an open second size, "
            "and the graph makes no ragged tensor dense."
        ]
    decisions.cuts = {name: {} for name in wanted}
    refused = _find_cuts(bench, restage(), decisions)
    # Rounding to 16 bits, which comes later, must not hide what padding does.
    exact = options.settings.precision == "float32"
    tolerance = options.allowed_error if exact else min(options.allowed_error, EXACT)
    model = restage().model()
    with load(model, bench.scratch) as session:
        checks = bench.reference.check(model, session, tolerance, bench.scratch).signatures
    refused = {c.name: f"then {c.problems[0]}" for c in checks if c.problems} | refused
    for name in (name for name in wanted if name in refused):
        del decisions.cuts[name]
        notes.append(
            f"{name} is not padded to --length-buckets: {refused[name]}. Only requests of exactly "
            "those lengths reach the device. Is --pad-value one that the model ignores?"
        )
    return notes


def _find_cuts(bench: Bench, staged: Staged, decisions: Decisions) -> dict[str, str]:
    """Note the axes of outputs that grow with padding. Returns the signatures never padded."""
    model, untested = staged.model(), {}
    graphs = {name: model.signatures[name].graph for name in decisions.cuts}
    probes = {n: Graph(g.inputs, [*g.outputs, staged.padding[n]]) for n, g in graphs.items()}
    with load(model.serving(probes), bench.scratch) as session:
        for name, cuts in decisions.cuts.items():
            untested[name] = "no request that the original answers needed padding, to test it on"
            keys = model.signatures[name].feeds
            for request, expected in bench.reference.answers(name):
                try:
                    feeds = positional(request[key] for key in keys)
                    *outputs, amount = session.run(name, feeds, TIMEOUT).values()
                except RunError:
                    continue
                if amount:
                    untested.pop(name, None)
                for port, (before, after) in enumerate(
                    zip(expected.values(), outputs, strict=True)
                ):
                    pairs = enumerate(zip(before.shape, after.shape, strict=False))
                    if grown := [axis for axis, (a, b) in pairs if amount and b == a + amount]:
                        cuts[port] = grown
    return untested
