"""Serve any number of rows with programs for a few sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tensorlift._engines.base import Arrays, Function, Program
from tensorlift._engines.rows import Rows


@dataclass(frozen=True)
class Rung:
    """A size and its time. No program means plain TensorFlow, which takes other sizes too."""

    size: int
    seconds: float
    program: Program | None


def attempt(program: Program, arrays: Arrays) -> Arrays | None:
    try:
        return program(arrays)
    except Exception:  # TensorFlow will now give the answer, or the error that users know.
        return None


class Ladder:
    """Cuts a request into pieces, or pads it, whichever the times say is faster."""

    def __init__(self, rows: Rows, rungs: Sequence[Rung], plain: Function) -> None:
        self._rows, self._plain = rows, plain
        self._rungs = sorted(rungs, key=lambda rung: rung.size)
        self._pieces = functools.lru_cache(1024)(self._plan)

    def __call__(self, arrays: Arrays, count: int) -> Arrays:
        pieces = self._pieces(count)
        rung = pieces[0][0]
        if len(pieces) == 1 and (rung.program is None or rung.size == count):
            return self._run(rung, arrays)
        parts, start = [], 0
        for rung, taken in pieces:
            size = rung.size if rung.program else taken
            parts.append(self._run(rung, self._rows.window(arrays, start, taken, size)))
            start += taken
        return self._rows.gather(parts, [taken for _, taken in pieces])

    def _run(self, rung: Rung, arrays: Arrays) -> Arrays:
        results = attempt(rung.program, arrays) if rung.program else None
        return self._plain(arrays) if results is None else results

    def _plan(self, count: int) -> list[tuple[Rung, int]]:
        """Each piece's rung, and how many of the request's rows it takes."""
        best = min(self._rungs, key=lambda rung: rung.seconds / rung.size)
        if best.program is None and count >= best.size:
            return [(best, count)]
        whole = max(0, count // best.size - 1)  # Only the rest leaves a choice.
        return [(best, best.size)] * whole + self._cheapest(count - whole * best.size)[1]

    def _cheapest(self, count: int) -> tuple[float, list[tuple[Rung, int]]]:
        plans = [(r.seconds, [(r, count)]) for r in self._rungs if r.size >= count]
        for rung in (rung for rung in self._rungs if rung.size < count):
            times, rest = divmod(count, rung.size)
            seconds, pieces = self._cheapest(rest) if rest else (0.0, [])
            plans.append((times * rung.seconds + seconds, [(rung, rung.size)] * times + pieces))
        return min(plans, key=lambda plan: (plan[0], len(plan[1])))
