"""The private parts of TensorFlow that setting it up needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import coordination_config_pb2
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops

__all__ = ["PerReplica", "has_seed", "has_started", "limit_waits", "tf", "wait_at_barrier"]


def has_started() -> bool:
    """Whether an op has run, after which devices and threads are fixed."""
    return context.context()._context_handle is not None


def has_seed() -> bool:
    return context.global_seed() is not None


def limit_waits(sizes: Mapping[str, int], timeout: float, *, start: float) -> None:
    """Bound the two waits for other workers that `CommunicationOptions` does not reach.

    One is for the leader, in the strategy's constructor.
    The other is for the first value of each variable. `sizes` lists the leader's role first.
    """
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(sizes))}/task:0",
        cluster_register_timeout_in_ms=round(start * 1000),
        coordinated_jobs=[
            coordination_config_pb2.CoordinatedJob(name=role, num_tasks=size)
            for role, size in sizes.items()
        ],
    )
    for name in ("broadcast_send", "broadcast_recv"):
        bounded = functools.partial(getattr(collective_ops, name), timeout=timeout)
        setattr(collective_ops, name, bounded)


def wait_at_barrier(name: str, timeout: float) -> None:
    context.context().wait_at_barrier(name, max(1, round(timeout * 1000)))
