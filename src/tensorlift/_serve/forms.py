"""The forms in which a stage can run here, and how to compile each."""

from __future__ import annotations

from typing import Any

from tensorlift._engines import jax, openvino, xla
from tensorlift._engines.base import Program, Task
from tensorlift._engines.rows import Rows
from tensorlift._environment import core_count
from tensorlift._lowering.guard import Guard
from tensorlift._serve.choices import STREAMS, XLA, Pick
from tensorlift._serve.settings import JAX, OPENVINO, Serving
from tensorlift._targets.tracing import RefusedError

Form = tuple[str, str]  # A name and a precision.


class Forms:
    """Compiles each form of a stage at most once for a shape.

    Attributes:
        devices: JAX's, if it is to be used.
    """

    def __init__(self, serving: Serving, precision: str, threads: int | None) -> None:
        self._serving, self._precision, self._threads = serving, precision, threads
        self.devices: list[Any] = jax.local_devices(serving.insists) if serving.uses(JAX) else []
        self._jax = jax.JaxEngine(self.devices)
        self._programs: dict[tuple[object, ...], Program] = {}

    @property
    def accelerator(self) -> str | None:
        return next((d.platform for d in self.devices if d.platform != "cpu"), None)

    def candidates(self) -> list[Form]:
        """The rivals of plain TensorFlow. A conversion's reduced precision is only allowed."""
        others = [OPENVINO, STREAMS] * self._serving.uses(OPENVINO) + [JAX] * bool(self.devices)
        precisions = dict.fromkeys([self._precision, "float32"])
        own = [] if self._serving.insists else [(XLA, "float32")]
        return [*own, *((n, p) for n in others for p in precisions)]

    def shares_out(self, size: int, rows: Rows | None) -> bool:
        return rows is not None and self._streams(size) > 1

    def _streams(self, size: int) -> int:
        """The most cores among which the rows can be shared evenly."""
        return max(n for n in range(1, 1 + (self._threads or core_count())) if not size % n)

    def lanes(self, picks: list[Pick]) -> int:
        """How many runs of a stage should be in hand at once."""
        if all(pick.name != JAX for pick in picks):
            return 1  # It has all the cores.
        return len(self.devices) * (2 if self.accelerator else 1)  # The second one transfers.

    def compile(self, task: Task, guard: Guard, pick: Pick, rows: Rows | None) -> Program:
        if pick.name == XLA:  # It lives in the task's session.
            return xla.compile_stage(task, guard)
        key = (task.body, repr(guard), pick.name, pick.precision)
        if key not in self._programs:
            try:
                self._programs[key] = self._compile(task, guard, pick, rows)
            except RefusedError:
                raise
            except Exception as error:  # From a pass or the engine. TensorFlow can still run it.
                raise RefusedError(pick.name, repr(error)) from error
        return self._programs[key]

    def forget(self) -> None:
        """Let go of every program that no stage has taken."""
        self._programs.clear()

    def _compile(self, task: Task, guard: Guard, pick: Pick, rows: Rows | None) -> Program:
        if pick.name == JAX:
            return self._jax.compile(task, guard, pick.precision)
        if pick.name == STREAMS and rows:
            streams = self._streams(pick.size)
            return openvino.compile_in_streams(
                task, rows, pick.size // streams, streams, pick.precision, self._threads
            )
        return openvino.compile_stage(task, guard, pick.precision, self._threads)
