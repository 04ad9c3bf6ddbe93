"""Run workers, pass their output on, and end them with everything that they started."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from tensorlift._records.base import Record

Sink = Callable[[int, bool, bytes], None]  # The rank, whether it is standard error, and one line.
_POLL, _TAIL = 0.02, 30
# If we are killed outright, its input ends with no line, and it kills the worker's group. It runs
# in the background, because Ray kills a dying process's own children.
_GUARD = 'exec 3<&0; { read -r _ <&3 || kill -s KILL -- "-$1"; } &'


@dataclass(frozen=True)
class Failure(Record):
    """The first worker to fail in one attempt.

    Attributes:
        rank: None if the scheduler lost it and does not say which.
        exit_code: Negative for a signal, and None if unknown.
        output: Its last lines on standard error.
    """

    rank: int | None
    exit_code: int | None
    output: tuple[str, ...]

    def describe(self) -> str:
        if self.rank is None or self.exit_code is None:
            return "A worker was lost"
        if self.exit_code >= 0:
            return f"Worker {self.rank} exited with {self.exit_code}"
        name = {int(known): known.name for known in signal.Signals}.get(-self.exit_code)
        return f"Worker {self.rank} was killed by {name or f'signal {-self.exit_code}'}"


class Worker:
    """A process in a session of its own, so that Ctrl-C reaches only the launcher."""

    def __init__(self, rank: int, command: Sequence[str], env: Mapping[str, str], sink: Sink):
        self.rank, self._sink = rank, sink
        self._tail: collections.deque[bytes] = collections.deque(maxlen=_TAIL)
        self.process = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "guard", str(self.process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._readers = [
            threading.Thread(target=self._read, args=(stream, is_error), daemon=True)
            for stream, is_error in ((self.process.stdout, False), (self.process.stderr, True))
        ]
        for reader in self._readers:
            reader.start()

    def _read(self, stream: IO[bytes], is_error: bool) -> None:
        with stream:
            for line in iter(functools.partial(stream.readline, 1 << 20), b""):
                if is_error:
                    self._tail.append(line)
                with contextlib.suppress(OSError):  # A closed pipe must not block the worker.
                    self._sink(self.rank, is_error, line)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def reap(self) -> None:
        self.process.wait()
        self._guard.communicate(b"\n")
        for reader in self._readers:
            reader.join(2)  # Unless a daemon has left the session with the pipe.

    def failure(self) -> Failure:
        lines = tuple(line.decode(errors="replace").rstrip()[:2000] for line in list(self._tail))
        return Failure(self.rank, self.process.returncode, lines)


def supervise(workers: Iterator[Worker], grace: float) -> Failure | None:
    """Wait until all have ended or one fails. No process is left, however this returns."""
    started: list[Worker] = []
    failed: list[Worker] = []
    try:
        started.extend(workers)
        while not failed and None in [worker.process.poll() for worker in started]:
            time.sleep(_POLL)
            failed = [worker for worker in started if worker.process.poll()]
        failed = failed or [worker for worker in started if worker.process.returncode]
    finally:
        _stop(started, grace)
    # Of those that fail at once, one that was killed is the likelier cause.
    return (
        min(failed, key=lambda worker: worker.process.returncode > 0).failure() if failed else None
    )


def _stop(workers: Sequence[Worker], grace: float) -> None:
    deadline = time.monotonic() + grace
    try:
        for worker in workers:
            worker.signal(signal.SIGTERM)
        while time.monotonic() < deadline and None in [w.process.poll() for w in workers]:
            time.sleep(_POLL)
    finally:  # A second Ctrl-C cuts the wait short.
        for worker in workers:
            worker.signal(signal.SIGKILL)
        for worker in workers:
            worker.reap()
