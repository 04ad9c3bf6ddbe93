"""Share calls out among like devices."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_MEMORY = 0.8  # The weight of a device's past in its pace.


class Devices:
    """Gives each call the device with the fewest calls in hand, and of those the fastest."""

    def __init__(self, count: int) -> None:
        self._lock = threading.Lock()
        self._busy = [0] * count

    def paces(self) -> list[float]:
        """A record for one program. A device that has not run it counts as the fastest."""
        return [0.0] * len(self._busy)

    def run(self, paces: list[float], work: Callable[[int], _Result]) -> _Result:
        with self._lock:
            *_, index = min(zip(self._busy, paces, range(len(paces)), strict=True))
            self._busy[index] += 1
        start = time.perf_counter()
        try:
            return work(index)
        finally:
            took = time.perf_counter() - start
            with self._lock:
                self._busy[index] -= 1
                paces[index] = _MEMORY * (paces[index] or took) + (1 - _MEMORY) * took
