"""Mends for Keras 3's TensorFlow trainer.

The two faults that stop every `fit` on several workers are looked for, and mended only if they are
there. The other mends act only in the case that fails, and change no result where it does not.
"""

from __future__ import annotations

import contextlib
import importlib
import types
from collections.abc import Callable
from typing import Any

from tensorlift.runtime._patching import wrap
from tensorlift.runtime._tensorflow import PerReplica, tf

_Original = Callable[..., Any]


def mend(keras: Any, strategy: Any, workers: int) -> None:
    module, trainer = find_trainer()
    if _is_mirrored(strategy):
        found = faults(strategy)
        if "build" in found:
            wrap(trainer, "_maybe_symbolic_build", _build_from_the_local_batch)
        if "logs" in found:
            wrap(module, "reduce_per_replica", _average_logs)
        wrap(trainer, "_make_function", _loop_over_steps)
        wrap(keras.optimizers.LossScaleOptimizer, "check_finite", _agree_on_overflow)
    if workers > 1:
        wrap(module, "_multi_worker_concat", _gather_bfloat16)
    wrap(trainer, "_maybe_symbolic_build", _spare_the_generator)


def faults(strategy: Any) -> set[str]:
    """Trace both pieces of Keras as `fit` would call them. Nothing is run or sent."""
    module, trainer = find_trainer()

    def per_replica(value: object) -> Any:
        return PerReplica([tf.constant(value) for _ in strategy.extended.worker_devices])

    def logs() -> None:
        module.reduce_per_replica({"loss": per_replica(0.0)}, strategy, reduction="auto")

    def build() -> None:
        model = types.SimpleNamespace(
            _distribute_strategy=strategy,
            distribute_strategy=strategy,
            _symbolic_build=lambda **_: None,
        )
        batches = iter([({"x": per_replica(["text"])}, per_replica([0.0]))])
        trainer._maybe_symbolic_build(model, iterator=[(0, 0, batches)])

    found = set()
    for probe in (logs, build):
        try:
            tf.function(probe, autograph=False).get_concrete_function()
        except (ValueError, TypeError):
            found.add(probe.__name__)
    return found


def find_trainer() -> tuple[Any, Any]:
    module = importlib.import_module("keras.src.backend.tensorflow.trainer")
    return module, getattr(module, "TensorFlowTrainer", None) or module.Trainer


def _is_mirrored(strategy: Any) -> bool:
    kinds = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
    return isinstance(strategy, kinds) and strategy.num_replicas_in_sync > 1


def _average_logs(original: _Original, values: Any, strategy: Any, reduction: str) -> Any:
    """Keras averages each log along axis 0, which a scalar does not have."""
    several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    if not several or reduction not in ("auto", "mean"):
        return original(values, strategy, reduction)
    return tf.nest.map_structure(lambda log: strategy.reduce("MEAN", log, axis=None), values)


def _build_from_the_local_batch(
    original: _Original, model: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    """Keras averages a batch over the replicas, when it wants only the shapes and types."""
    strategy = model.distribute_strategy
    if iterator is not None and _is_mirrored(strategy):
        *_, batches = next(iter(iterator))
        iterator, data_batch = None, strategy.experimental_local_results(next(batches))[0]
    original(model, iterator=iterator, data_batch=data_batch)


def _spare_the_generator(
    original: _Original, model: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    """Under any strategy Keras starts reading to build, and drops what it has prefetched."""
    if peeked := getattr(getattr(iterator, "data_adapter", None), "_first_batches", None):
        iterator, data_batch = None, peeked[0]
    original(model, iterator=iterator, data_batch=data_batch)


def _loop_over_steps(original: _Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph loop for `steps_per_execution` cannot hold a mirrored step, so Python loops."""
    steps, step = model.steps_per_execution, original(model, *args, **kwargs)
    if steps == 1 or not _is_mirrored(model.distribute_strategy):
        return step

    def run_steps(iterator: Any) -> Any:
        model.steps_per_execution = 1
        try:
            logs = step(iterator)
            if isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                with contextlib.suppress(StopIteration):
                    for _ in range(steps - 1):
                        logs = step(iterator)
            return logs
        finally:
            model.steps_per_execution = steps

    return run_steps


def _agree_on_overflow(original: _Original, optimizer: Any, gradients: Any) -> Any:
    """In float16 a step is skipped if it overflows. Keras lets each replica decide for itself."""
    finite, context = original(optimizer, gradients), tf.distribute.get_replica_context()
    if context is None or not _is_mirrored(context.strategy):
        return finite
    return tf.equal(context.all_reduce("SUM", 1 - tf.cast(finite, tf.float32)), 0)


def _gather_bfloat16(original: _Original, values: Any, strategy: Any) -> Any:
    """`predict` gathers with an op that takes no bfloat16."""
    if strategy.experimental_local_results(values)[0].dtype != tf.bfloat16:
        return original(values, strategy)
    wide = strategy.run(tf.cast, args=(values, tf.float32))
    return tf.cast(original(wide, strategy), tf.bfloat16)
