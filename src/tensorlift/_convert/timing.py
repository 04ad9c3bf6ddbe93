"""Time calls against each other on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_BURST = 0.01  # Seconds. Long enough for a call's weights to be back in the cache.
_MIN_ROUNDS, _MAX_ROUNDS = 5, 60
_SLOW, _SLOW_ROUNDS = 10.0, 3  # Calls that take seconds time steadily, and fewer rounds will do.
# Two loads of one model time within about this much of each other.
_GAIN, _LOSS = 1.02, 0.97


@dataclass(frozen=True)
class Lap:
    """How one call fared.

    Attributes:
        seconds: The median time of a call.
        speedup: The median, over the rounds, of the first call's time divided by this one's.
    """

    seconds: float
    speedup: float


def wins(speedups: Sequence[float]) -> bool:
    """Whether a candidate is faster overall, and slower beyond noise at no batch size."""
    return statistics.geometric_mean(speedups) > _GAIN and min(speedups) > _LOSS


def race(calls: Sequence[Callable[[], object]], budget: float = 1.0) -> list[Lap]:
    """Run the calls in turns for about `budget` seconds, so that drift hits them all alike."""
    for call in calls:
        call()  # The first one optimises the graph and compiles.
    times: list[list[float]] = [[] for _ in calls]
    order = list(range(len(calls)))
    start = time.perf_counter()
    for round_ in range(_MAX_ROUNDS):
        spent = time.perf_counter() - start
        if spent > budget and round_ >= (_SLOW_ROUNDS if spent > _SLOW else _MIN_ROUNDS):
            break
        for index in order:
            times[index].append(_burst(calls[index]))
        order.reverse()
    return [
        Lap(
            statistics.median(own),
            statistics.median(first / mine for first, mine in zip(times[0], own, strict=True)),
        )
        for own in times
    ]


def _burst(call: Callable[[], object]) -> float:
    samples = []
    before = start = time.perf_counter()
    while before - start < _BURST:
        call()
        now = time.perf_counter()
        samples.append(now - before)
        before = now
    return statistics.median(samples)
