"""Call a function from several threads, each again as soon as it has its answer."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


def closed_loop(
    call: Callable[[], object], clients: int, seconds: float
) -> tuple[list[float], float]:
    """Each call's latency, and the calls a second. Every client makes at least one."""
    start: list[float] = []
    gate = threading.Barrier(clients, lambda: start.append(time.perf_counter()))

    def client(_: int) -> list[float]:
        gate.wait()
        latencies, before, deadline = [], time.perf_counter(), start[0] + seconds
        while True:
            call()
            now = time.perf_counter()
            latencies.append(now - before)
            if (before := now) >= deadline:
                return latencies

    with ThreadPoolExecutor(clients) as pool:
        latencies = [latency for own in pool.map(client, range(clients)) for latency in own]
        return latencies, len(latencies) / (time.perf_counter() - start[0])
