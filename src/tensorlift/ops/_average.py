"""A weighted mean that is safe as a loss."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._tensors import (
    as_tensor,
    checked,
    starting_like,
    tensorflow,
    traceable,
    whole_number,
)


@traceable
def weighted_average(values: Any, weights: Any, *, axis: int | Sequence[int] | None = None) -> Any:
    """`sum(values * weights) / sum(weights)`, over all axes or those in `axis`.

    >>> float(weighted_average([1.0, 4.0, float("nan")], [2, 1, 0]))
    2.0

    The two shapes must be equal. A value of weight zero is ignored, even if it is NaN, and where
    the weights sum to zero the result and its gradients are zero. The result has the float type of
    `values`, else that of `weights`, else float32. Sums are taken in float32 or wider.
    """
    tf = tensorflow()
    values = as_tensor(values, "values")
    weights = as_tensor(
        weights, "weights", prefer=tf.float64 if values.dtype == tf.float64 else None
    )
    types = (values.dtype, weights.dtype)
    for name, dtype in zip(("values", "weights"), types, strict=True):
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            raise InputError(f"{name} must be real numbers or bools, not {dtype.name}.")
    weights = _shaped_like(weights, values)
    if axis is not None and (rank := values.shape.rank) is not None:
        for each in tf.nest.flatten(axis):
            whole_number(each, f"For shape {values.shape}, axis", -rank, rank - 1)
    wide = tf.float64 if tf.float64 in types else tf.float32
    values, weights = tf.cast(values, wide), tf.cast(weights, wide)
    # Finite values stay, since they are the gradient of their weights.
    ignored = tf.equal(weights, 0) & ~tf.math.is_finite(values)
    values = tf.where(ignored, tf.zeros_like(values), values)
    mean = tf.math.divide_no_nan(
        tf.reduce_sum(values * weights, axis), tf.reduce_sum(weights, axis)
    )
    return tf.cast(mean, next(dtype for dtype in (*types, wide) if dtype.is_floating))


def _shaped_like(weights: Any, values: Any) -> Any:
    tf = tensorflow()
    message = (
        f"values and weights must have the same shape, not {values.shape} and {weights.shape}. "
        "Reshape the weights, or repeat them with tf.broadcast_to."
    )
    if not values.shape.is_compatible_with(weights.shape):
        raise InputError(message)
    if values.shape.is_fully_defined() and weights.shape.is_fully_defined():
        return weights
    weights = checked(weights, tf.equal(tf.rank(values), tf.rank(weights)), message)
    shape = tf.shape(values, tf.int64)
    # XLA skips the assertions, but refuses this reshape.
    return tf.reshape(starting_like(weights, shape, weights, message), shape)
