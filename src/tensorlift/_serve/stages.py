"""Run one stage in the forms that were chosen for it."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from tensorlift._convert.compare import is_float, relative_error
from tensorlift._engines.base import Arrays, Program, Task
from tensorlift._engines.batcher import Batcher
from tensorlift._engines.ladder import Ladder, Rung, attempt
from tensorlift._engines.rows import Rows
from tensorlift._graph.types import Array
from tensorlift._lowering.batching import ByRows
from tensorlift._lowering.guard import Guard
from tensorlift._lowering.sightings import MAX_VALUE, Sighting
from tensorlift._serve.choices import PLAIN, Found, Pick
from tensorlift._targets.tracing import RefusedError

MAX_NEW_SHAPES = 16
_REMEMBERED = 4096
_compiling = threading.Lock()  # Tracing is not known to be safe from two threads.

Compile = Callable[[Task, Guard, Pick, Rows | None], Program]


def rows_of(task: Task, found: Found) -> Rows:
    """Raises MixedRowsError unless the stage treats each row alone."""
    return Rows(task.body, ByRows(task.body, task.varying, task.needed, found.sightings))


def disagreement(expected: Arrays, actual: Arrays | None, tolerance: float) -> str | None:
    if actual is None:
        return "it passed the request on to TensorFlow"
    errors = [relative_error(a, b) for a, b in zip(expected, actual, strict=True)]
    if (worst := max(errors, default=0.0)) <= tolerance:
        return None
    if math.isfinite(worst) or all(map(is_float, expected)):
        return f"its outputs have a relative error of {worst:.2g}"
    return "its outputs differ from TensorFlow's"


class StageRunner:
    """Rows go up the ladder. Another shape gets a program of its own when it comes again."""

    def __init__(
        self, task: Task, found: Found, compile: Compile, lanes: int, tolerance: float
    ) -> None:
        """With no `lanes`, calls are not batched."""
        self._task, self._compile, self._tolerance = task, compile, tolerance
        self._fixed = [port for port in range(len(task.body.inputs)) if port not in task.varying]
        self._rows = None if found.not_by_rows else rows_of(task, found)
        self._exact: dict[Hashable, Program | None] = {}
        self._seen: Counter[Hashable] = Counter()
        self._usual = found.picks[0]
        self._spare = MAX_NEW_SHAPES if self._usual.name != PLAIN else 0
        if self._rows:
            rungs = [
                Rung(pick.size, pick.seconds, self._program(self._rows.guard(pick.size), pick))
                for pick in found.picks
            ]
            self._run_rows: Callable[[Arrays, int], Arrays] = Ladder(self._rows, rungs, task.plain)
            if lanes and found.picks[-1].size > 1:
                self._run_rows = Batcher(self._run_rows, self._rows, lanes, found.picks[-1].size)
        else:
            guards = {seen.batch_size: seen.guard for seen in found.sightings}
            for pick in found.picks:
                guard = guards[pick.size]
                fixed = {p: guard.array(p, task.body.parameters[p].dtype) for p in guard.values}
                self._exact[self._key(guard.shapes, fixed)] = self._program(guard, pick)

    def __call__(self, arrays: Arrays) -> Arrays:
        if self._rows and (count := self._rows.count(arrays)):
            return self._run_rows(arrays, count)
        fixed = {port: arrays[port] for port in self._fixed if arrays[port].size <= MAX_VALUE}
        key = self._key(tuple(array.shape for array in arrays), fixed)
        program = self._exact.get(key)
        if program and (results := attempt(program, arrays)) is not None:
            return results
        results = self._task.plain(arrays)
        if self._spare and key not in self._exact and fixed.keys() >= set(self._task.needed):
            self._consider(key, arrays, results)
        return results

    def _program(self, guard: Guard, pick: Pick) -> Program | None:
        return None if pick.name == PLAIN else self._compile(self._task, guard, pick, self._rows)

    @staticmethod
    def _key(shapes: tuple[tuple[int, ...], ...], fixed: Mapping[int, Array]) -> Hashable:
        return shapes, *(array.tobytes() for array in fixed.values())

    def _consider(self, key: Hashable, arrays: Arrays, expected: Arrays) -> None:
        """Compile for a shape that TensorFlow has now answered twice. No other call waits."""
        if not all(array.size for array in arrays) or not _compiling.acquire(blocking=False):
            return
        try:
            if len(self._seen) > _REMEMBERED:
                self._seen.clear()
            self._seen[key] += 1
            if self._seen[key] > 1 and self._spare and key not in self._exact:
                self._spare -= 1
                self._exact[key] = None
                guard = Sighting.of(1, None, arrays, self._task.varying).guard
                program = self._compile(self._task, guard, self._usual, None)
                if not disagreement(expected, attempt(program, arrays), self._tolerance):
                    self._exact[key] = program
        except RefusedError:
            pass
        finally:
            _compiling.release()
