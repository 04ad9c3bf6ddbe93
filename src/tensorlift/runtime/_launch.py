"""`launch`: run a script on several workers, and again if one fails."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tensorlift._environment import core_count, require
from tensorlift._errors import InputError
from tensorlift._records.base import Record
from tensorlift.runtime import _peers, _tf_config
from tensorlift.runtime._processes import Failure, Sink, Worker, supervise


@dataclass(frozen=True)
class Launch(Record):
    """How a launch ended. `failures` has the first of each attempt that failed."""

    passed: bool
    workers: int
    restarts: int
    failures: tuple[Failure, ...]


def launch(
    script: str,
    arguments: Sequence[str],
    *,
    workers: int,
    max_restarts: int,
    ray: str | None,
    log_dir: str | None,
    grace: float,
    stdout: BinaryIO,
    progress: Callable[[str], None],
) -> Launch:
    if os.name != "posix":
        raise InputError("launch needs Linux or macOS. On Windows, use WSL.")
    if not os.path.isfile(script):
        raise InputError(
            f"There is no script {script!r}. Give a Python file, after launch's own options, "
            "as in: tensorlift launch --workers 2 train.py --epochs 3"
        )
    failures: list[Failure] = []
    with contextlib.ExitStack() as stack:
        sink = stack.enter_context(_logs(workers, log_dir, stdout))
        if ray:
            require("ray", "ray", "--ray")
            from tensorlift.runtime._launch_on_ray import on_ray

            job = on_ray(ray, script, arguments, workers, sink, grace, progress)
            attempt = stack.enter_context(job)
        else:
            attempt = functools.partial(
                _run_here, script, arguments, workers, sink, grace, progress
            )
        while failure := attempt():
            failures.append(failure)
            if len(failures) > max_restarts:
                return Launch(False, workers, max_restarts, tuple(failures))
            progress(f"{failure.describe()}. Restart {len(failures)} of {max_restarts}")
    return Launch(True, workers, len(failures), tuple(failures))


def _run_here(
    script: str,
    arguments: Sequence[str],
    count: int,
    sink: Sink,
    grace: float,
    progress: Callable[[str], None],
) -> Failure | None:
    # Each would otherwise start a thread for every core.
    share = str(max(1, core_count() // count))
    defaults = {"TF_NUM_INTRAOP_THREADS": share, "OMP_NUM_THREADS": share} if count > 1 else {}

    def start(addresses: Sequence[str]) -> Iterator[Worker]:
        for rank, address in enumerate(addresses):
            config = _tf_config.write(addresses, rank, Path(script).stem)
            env = {**defaults, **os.environ, "TF_CONFIG": config}
            worker = Worker(rank, [sys.executable, "--", script, *arguments], env, sink)
            yield worker
            progress(f"Worker {rank} is process {worker.process.pid}, at {address}")

    with contextlib.ExitStack() as ports:
        reserved = [ports.enter_context(_peers.reserved_port()) for _ in range(count)]
        return supervise(start([f"127.0.0.1:{port}" for port in reserved]), grace)


@contextlib.contextmanager
def _logs(count: int, folder: str | None, stdout: BinaryIO) -> Iterator[Sink]:
    """Whole lines, each behind its rank. A folder gets a file for each rank, which is added to."""
    lock, width = threading.Lock(), len(str(count - 1))
    with contextlib.ExitStack() as stack:
        stderr = stack.enter_context(open(2, "wb", buffering=0, closefd=False))
        files = []
        if folder:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                paths = (Path(folder, f"worker-{rank}.log") for rank in range(count))
                files = [stack.enter_context(path.open("ab", buffering=0)) for path in paths]
            except OSError as error:
                raise InputError(
                    f"Cannot keep logs in {folder!r}: {error.strerror}. Give another --log-dir."
                ) from error

        def write(rank: int, is_error: bool, line: bytes) -> None:
            line = line.rstrip(b"\r\n").rpartition(b"\r")[2] + b"\n"  # A progress bar's last state.
            with lock:
                if files:
                    files[rank].write(line)
                (stderr if is_error else stdout).write(b"[%*d] %s" % (width, rank, line))

        yield write
