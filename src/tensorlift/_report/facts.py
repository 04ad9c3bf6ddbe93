"""What the terminal and the page both say, worked out once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tensorlift._records.plan import Stage


def held_stages(stages: Sequence[Stage]) -> dict[str, list[Stage]]:
    """For each stage, those in its loops and branches at any depth. They count towards it."""
    held: dict[str, list[Stage]] = {}
    inside: defaultdict[str | None, list[Stage]] = defaultdict(list)
    for stage in reversed(stages):  # A body comes after the stage that holds it.
        held[stage.name] = [inner for op in stage.ops for inner in inside.get(op.name, ())]
        inside[stage.inside][:0] = [stage, *held[stage.name]]
    return held
