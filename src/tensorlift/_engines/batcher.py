"""Let concurrent calls share one run of a function of rows.

There is no thread and no timer. A call that finds a free lane runs at once, so a lone caller
loses nothing. The others queue, and whoever leaves a lane hands it to the first of them, who runs
all that have gathered by then.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from tensorlift._engines.base import Arrays
from tensorlift._engines.rows import Rows


class _Call:
    """A queued call. It is woken with its results, to lead a batch, or to run by itself."""

    __slots__ = ("arrays", "count", "leads", "results", "woken")

    def __init__(self, arrays: Arrays, count: int) -> None:
        self.arrays, self.count = arrays, count
        self.leads = False
        self.results: Arrays | None = None
        self.woken = threading.Lock()
        self.woken.acquire()


class Batcher:
    """`function` takes inputs and their number of rows. At most `lanes` batches run at once."""

    def __init__(
        self, function: Callable[[Arrays, int], Arrays], rows: Rows, lanes: int, most_rows: int
    ) -> None:
        self._function, self._rows, self._most_rows = function, rows, most_rows
        self._lock = threading.Lock()
        self._free = lanes
        self._queue: deque[_Call] = deque()

    def __call__(self, arrays: Arrays, count: int) -> Arrays:
        call = None
        with self._lock:
            if self._free:
                self._free -= 1
            else:
                self._queue.append(call := _Call(arrays, count))
        if call is None:
            try:
                return self._function(arrays, count)
            finally:
                self._leave_lane()
        try:
            call.woken.acquire()
        except BaseException:  # Such as Ctrl-C. The lane must not go to one who has left.
            self._withdraw(call)
            raise
        if call.leads:
            return self._lead(call)
        return self._function(arrays, count) if call.results is None else call.results

    def _lead(self, leader: _Call) -> Arrays:
        batch, count = [leader], leader.count
        try:
            with self._lock:
                while self._queue and count + self._queue[0].count <= self._most_rows:
                    batch.append(self._queue.popleft())
                    count += batch[-1].count
            if len(batch) == 1:
                return self._function(leader.arrays, count)
            self._answer(batch, count)
        finally:
            self._leave_lane()
            for call in batch[1:]:
                call.woken.release()
        return leader.results or self._function(leader.arrays, leader.count)

    def _answer(self, batch: list[_Call], count: int) -> None:
        try:
            results = self._function(self._rows.join([call.arrays for call in batch], count), count)
        except Exception:  # Each will run alone, and so meet only its own error.
            return
        parts = self._rows.split(results, [call.count for call in batch])
        for call, part in zip(batch, parts, strict=True):
            call.results = part

    def _leave_lane(self) -> None:
        with self._lock:
            if self._queue:
                heir = self._queue.popleft()
                heir.leads = True
                heir.woken.release()
            else:
                self._free += 1

    def _withdraw(self, call: _Call) -> None:
        with self._lock:
            if call in self._queue:
                self._queue.remove(call)
        if call.leads:
            self._leave_lane()
