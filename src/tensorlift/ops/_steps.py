"""Do something now and then while training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._tensors import as_int64, checked, tensorflow, traceable, with_autograph


@traceable
def every_n_steps(action: Callable[[], object], n: Any, step: Any) -> Any:
    """Call `action()` when `step` is a multiple of `n`, zero included. Returns whether it ran.

    >>> runs = tf.Variable(0)
    >>> for step in range(10):
    ...     ran = every_n_steps(lambda: runs.assign_add(1), 4, step)
    >>> int(runs)
    3

    `n` and `step` are integers, or scalar tensors or variables such as `optimizer.iterations`. In a
    `tf.function` the action is traced once, so only its TensorFlow ops are repeated.
    """
    tf = tensorflow()
    if not callable(action):
        raise InputError(
            f"action must be a function, not a {type(action).__name__}, which is already computed. "
            "Put `lambda:` before it."
        )
    n, step = _scalar(n, "n"), _scalar(step, "step")
    n = checked(n, n > 0, "n must be at least 1.")

    def run() -> Any:
        made = tf.nest.flatten(with_autograph(action)())
        if tf.compat.v1.executing_eagerly_outside_functions():
            return tf.constant(True)
        # A TF1 graph runs only what the result depends on.
        runnable = tf.Operation | tf.Tensor | tf.Variable
        with tf.control_dependencies([item for item in made if isinstance(item, runnable)]):
            return tf.constant(True)

    return tf.cond(tf.equal(step % n, 0), run, lambda: tf.constant(False))


def _scalar(value: Any, name: str) -> Any:
    tensor = as_int64(value, name)
    if tensor.shape.rank not in (0, None):
        raise InputError(f"{name} must be a scalar, not of shape {tensor.shape}.")
    return tensor
