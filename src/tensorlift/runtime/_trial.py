"""A training step and an all-reduce whose results are known beforehand."""

from __future__ import annotations

import math
from typing import Any

from tensorlift.runtime._runtime import Runtime
from tensorlift.runtime._tensorflow import tf

_RATE = 0.25


def run(runtime: Runtime) -> tuple[bool, int, tuple[str, ...]]:
    """Whether both were right, the number of replicas, and a line on each."""
    strategy, replicas = runtime.strategy, runtime.replicas
    with runtime.scope():
        weight = tf.Variable([[0.0]], aggregation=tf.VariableAggregation.MEAN)

    def step() -> Any:
        """Replica i pulls the weight towards i + 1, so each one's share shows in the result."""
        context = tf.distribute.get_replica_context()
        goal = tf.cast(context.replica_id_in_sync_group, tf.float32) + 1
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((tf.ones([1, 1]) @ weight - goal) ** 2)
        weight.assign_sub(_RATE * tape.gradient(loss, weight))
        return context.all_reduce(tf.distribute.ReduceOp.SUM, goal)

    whole = tf.function(
        lambda: strategy.experimental_local_results(strategy.run(step))[0], autograph=False
    )
    try:
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            total = tf.distribute.coordinator.ClusterCoordinator(strategy).schedule(whole).fetch()
        else:
            total = whole()
        results = {
            "training step": (float(weight.numpy()[0, 0]), _RATE * (replicas + 1)),
            "all-reduce": (float(total), replicas * (replicas + 1) / 2),
        }
        runtime.barrier()
    except tf.errors.OpError as error:
        return False, replicas, (f"failed: {' '.join(error.message.split())[:500]}",)
    right = {name: math.isclose(*pair, rel_tol=1e-3) for name, pair in results.items()}
    lines = tuple(
        f"{name}: right" if right[name] else f"{name}: gave {found:g} and not {expected:g}"
        for name, (found, expected) in results.items()
    )
    return all(right.values()), replicas, lines
