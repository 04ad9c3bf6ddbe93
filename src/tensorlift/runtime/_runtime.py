"""What `setup` returns."""

from __future__ import annotations

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Self

from tensorlift import tpu
from tensorlift.runtime._job import EVALUATOR, PARAMETER_SERVER, Job, describe, trainers
from tensorlift.runtime._options import CLUSTER, TPU

_barriers = itertools.count()  # Every worker meets them in the same order.


@dataclass(frozen=True, eq=False, repr=False)
class Runtime:
    """TensorFlow, set up. Print it for a summary.

    Attributes:
        strategy: The `tf.distribute` strategy.
        hardware: `cpu`, `gpu`, `cluster` or `tpu`.
        reason: Why that was chosen.
        job: What the scheduler says of this process.
    """

    strategy: Any
    hardware: str
    reason: str
    job: Job
    _timeout: float = field(kw_only=True)
    _summary: tuple[str, ...] = field(kw_only=True)

    @property
    def rank(self) -> int:
        """This process's number among the `workers`. The chief's is 0."""
        here = (self.job.role, self.job.index)
        return list(trainers(self.job)).index(here) if self._in_step else 0

    @property
    def workers(self) -> int:
        """How many processes run the script past `setup` in step with this one, itself included."""
        return len(trainers(self.job)) if self._in_step else 1

    @property
    def replicas(self) -> int:
        """How many devices share each batch, over all workers."""
        return int(self.strategy.num_replicas_in_sync)

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that should write logs and exports."""
        return self.rank == 0 and self.job.role != EVALUATOR

    @property
    def _in_step(self) -> bool:
        return self.hardware == CLUSTER and PARAMETER_SERVER not in self.job.cluster

    def scope(self) -> AbstractContextManager[Any]:
        """The context in which to make models, optimisers and metrics."""
        scope: AbstractContextManager[Any] = self.strategy.scope()
        return scope

    def barrier(self, *, timeout: float | None = None) -> None:
        """Wait for every worker to get here, or raise `PeerError`. The default is `setup`'s."""
        from tensorlift.runtime import _options, _strategies, _tensorflow

        timeout = _options.check(timeout=timeout).timeout or self._timeout
        if self.workers > 1:
            try:
                _tensorflow.wait_at_barrier(f"tensorlift-{next(_barriers)}", timeout)
            except _tensorflow.tf.errors.OpError as error:
                event = f"Not every worker reached the barrier within {timeout:g} s"
                raise _strategies.peer_error(event, error) from error

    def close(self) -> None:
        """Shut a TPU down, which wipes its variables. Other hardware has nothing to end."""
        if self.hardware == TPU and self in _open:
            _open.clear()
            tpu.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        job, name = self.job, type(self.strategy).__name__.removesuffix("V2")
        name = name.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        lines = [
            f"Hardware: {self.hardware}, since {self.reason}",
            f"Strategy: {name} with {self.replicas} replica{'s' * (self.replicas > 1)}",
        ]
        if job.scheduler:
            task = describe((job.role, job.index))
            lines.append(f"Task: {task} from {job.scheduler}, rank {self.rank} of {self.workers}")
        if self._summary:
            lines.append(f"Settings: {', '.join(self._summary)}")
        return "\n".join(lines)


_open: list[Runtime] = []  # Those made since a TPU was last shut down.


def current(hardware: str | None = None) -> Runtime | None:
    return next((r for r in reversed(_open) if hardware in (None, r.hardware)), None)


def make_current(runtime: Runtime) -> Runtime:
    if runtime is not current():
        _open.append(runtime)
    return runtime
