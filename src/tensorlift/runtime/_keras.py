"""Make Keras 3 train on several workers.

Each of the two faults in its trainer is looked for, and mended only if it is there. Saving is made
safe too, since every worker's callbacks write the same file at the same moment.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorlift._environment import is_installed
from tensorlift.runtime._tensorflow import PerReplica, tf

_ONE_FILE = (".keras", ".h5")


def in_use() -> Iterator[Any]:
    if is_installed("keras"):
        yield importlib.import_module("keras")
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        if is_installed("tf_keras"):
            yield importlib.import_module("tf_keras")


def mend(strategy: Any, rank: int, barrier: Callable[[], None]) -> None:
    keras = importlib.import_module("keras") if is_installed("keras") else None
    if (
        keras is None
        or keras.backend.backend() != "tensorflow"
        or hasattr(keras.Model.save, "rank")
    ):
        return
    module, trainer = _trainer()
    found = faults(strategy)
    if "logs" in found:
        module.reduce_per_replica = _reducing_across_replicas(module.reduce_per_replica)
    if "build" in found:
        trainer._maybe_symbolic_build = _building_locally(trainer._maybe_symbolic_build)
    for name in ("save", "save_weights"):
        setattr(keras.Model, name, _saving_whole(getattr(keras.Model, name), rank))
    files = importlib.import_module("keras.src.utils.file_utils")
    files.makedirs = _tolerating(FileExistsError, files.makedirs)
    backup = keras.callbacks.BackupAndRestore
    backup.on_train_end = _deleting_in_turn(backup.on_train_end, rank, barrier)


def faults(strategy: Any) -> set[str]:
    """Trace both pieces of Keras as `fit` would call them. Nothing is run or sent."""
    module, trainer = _trainer()

    def per_replica(*shape: int) -> Any:
        return PerReplica([tf.zeros(shape) for _ in strategy.extended.worker_devices])

    def logs() -> None:
        module.reduce_per_replica({"loss": per_replica()}, strategy, reduction="auto")

    def build() -> None:
        model = types.SimpleNamespace(
            _distribute_strategy=strategy,
            distribute_strategy=strategy,
            _symbolic_build=lambda **_: None,
        )
        batches = iter([({"x": per_replica(1)}, per_replica(1))])
        trainer._maybe_symbolic_build(model, iterator=[(0, 0, batches)])

    found = set()
    for probe in (logs, build):
        try:
            tf.function(probe, autograph=False).get_concrete_function()
        except (ValueError, TypeError):
            found.add(probe.__name__)
    return found


def _trainer() -> tuple[Any, Any]:
    module = importlib.import_module("keras.src.backend.tensorflow.trainer")
    return module, getattr(module, "TensorFlowTrainer", None) or module.Trainer


def _reducing_across_replicas(original: Callable[..., Any]) -> Callable[..., Any]:
    """Keras averages each log along axis 0, which a scalar does not have."""

    @functools.wraps(original)
    def reduce_per_replica(values: Any, strategy: Any, reduction: str) -> Any:
        several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        if not several or reduction not in ("auto", "mean"):
            return original(values, strategy, reduction)
        return tf.nest.map_structure(lambda log: strategy.reduce("MEAN", log, axis=None), values)

    return reduce_per_replica


def _building_locally(original: Callable[..., None]) -> Callable[..., None]:
    """Keras averages a nested batch over the workers, when it wants only the shapes and types."""

    @functools.wraps(original)
    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        strategy = self.distribute_strategy
        if iterator is not None and isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            for *_, batches in iterator:
                data_batch = strategy.experimental_local_results(next(batches))[0]
                break
            iterator = None
        original(self, iterator=iterator, data_batch=data_batch)

    return _maybe_symbolic_build


def _saving_whole(original: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Write beside the file and rename, so that a reader or a restart never finds half of one."""

    @functools.wraps(original)
    def save(self: Any, filepath: Any, overwrite: bool = True, *more: Any, **options: Any) -> Any:
        name = os.fspath(filepath) if isinstance(filepath, str | os.PathLike) else ""
        plain = overwrite and name.endswith(_ONE_FILE) and "://" not in name
        if not plain or any(more) or options.get("max_shard_size") or os.path.isdir(name):
            return original(self, filepath, overwrite, *more, **options)
        path = Path(name).resolve()
        draft = path.with_name(f".worker-{rank}.{Path(name).name}")
        try:
            original(self, str(draft), overwrite, *more, **options)
            draft.replace(path)
            return None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    save.rank = rank  # type: ignore[attr-defined]
    return save


def _tolerating(kind: type[Exception], original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> None:
        with contextlib.suppress(kind):
            original(*args, **kwargs)

    return call


def _deleting_in_turn(
    original: Callable[..., None], rank: int, barrier: Callable[[], None]
) -> Callable[..., None]:
    """The backup must not go while another worker is writing it, or deleting it."""

    @functools.wraps(original)
    def on_train_end(self: Any, logs: Any = None) -> None:
        barrier()
        if rank == 0:
            original(self, logs)
        barrier()
        if rank != 0:  # On a disk of its own, which only its neighbours share.
            _tolerating(FileNotFoundError, original)(self, logs)

    return on_train_end
