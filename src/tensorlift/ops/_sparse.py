"""Give sparse features a width. The last axis holds feature ids; the others are never changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._hashing import limit_bits, mixed_high_bits, multiplicative_hash
from tensorlift.ops._tensors import as_int64, tensorflow, traceable, whole_number, with_autograph

_MOST_BITS = 62  # The width, 2**bits, is an int64.


@traceable
def limit_sparse_bits(
    tensor: Any, bits: int, *, mask: bool = True, sum_collisions: bool = True
) -> Any:
    """Mask a `SparseTensor`'s feature ids to their low `bits` bits, and make it `2**bits` wide.

    >>> features = tf.SparseTensor([[0, 3], [0, 5]], [1.0, 2.0], [1, 100])
    >>> tf.sparse.to_dense(limit_sparse_bits(features, 2)).numpy().tolist()
    [[0.0, 2.0, 0.0, 1.0]]

    Args:
        mask: If false, set the width only, for ids that are known to fit.
        sum_collisions: Add up numbers whose ids become equal within a row. If false, and for
            strings and bools, they stay as entries with the same index.

    The result is in row-major order.
    """
    bits = _check(tensor, bits)
    ids = tensor.indices[:, -1]
    if not mask:
        return _with_ids(tensor, ids, bits, sum_collisions=False)
    return _with_ids(tensor, limit_bits(ids, bits), bits, sum_collisions=sum_collisions)


@traceable
def rehash_sparse(
    tensor: Any,
    bits: int,
    *,
    hash_fn: Callable[[Any], Any] = multiplicative_hash,
    high_bits: bool = False,
    sum_collisions: bool = True,
) -> Any:
    """Hash a `SparseTensor`'s feature ids to `bits` bits, and make it `2**bits` wide.

    >>> features = tf.SparseTensor([[0, 256], [0, 512]], [1.0, 2.0], [1, 1024])
    >>> rehash_sparse(features, 8).indices.numpy().tolist()
    [[0, 0]]
    >>> rehash_sparse(features, 8, high_bits=True).indices.numpy().tolist()
    [[0, 109], [0, 173]]

    Args:
        hash_fn: From an int64 vector of ids to as many integers.
        high_bits: Mix the hash and keep its high bits. With the low bits of a product, ids that
            agree in their own low bits always collide. Weights trained with one setting are
            meaningless with the other.
        sum_collisions: As for `limit_sparse_bits`.

    The result is in row-major order.
    """
    tf = tensorflow()
    bits = _check(tensor, bits)
    ids = tensor.indices[:, -1]
    hashes = as_int64(with_autograph(hash_fn)(ids), "The result of hash_fn")
    if not hashes.shape.is_compatible_with(ids.shape):
        raise InputError(
            f"hash_fn must give one hash for each id, not shape {hashes.shape} for {ids.shape}."
        )
    hashes = tf.ensure_shape(hashes, ids.shape)
    ids = mixed_high_bits(hashes, bits) if high_bits else limit_bits(hashes, bits)
    return _with_ids(tensor, ids, bits, sum_collisions=sum_collisions)


@traceable
def limit_feature_bits(
    features: Mapping[str, Any],
    bits: Mapping[str, int],
    *,
    mask: bool = True,
    sum_collisions: bool = True,
) -> dict[str, Any]:
    """A copy of `features`, with `limit_sparse_bits` applied to each one that `bits` names.

    >>> features = {"words": tf.SparseTensor([[0, 70]], [1.0], [1, 100]), "age": tf.constant([31])}
    >>> limit_feature_bits(features, {"words": 6})["words"].shape
    TensorShape([1, 64])
    """
    tensorflow()
    for name, given in (("features", features), ("bits", bits)):
        if not isinstance(given, Mapping):
            raise InputError(f"{name} must be a mapping by name, not a {type(given).__name__}.")
    limited = dict(features)
    for name, width in bits.items():
        if name not in features:
            raise InputError(f"bits names {name!r}, but the features are {list(features)}.")
        try:
            limited[name] = limit_sparse_bits(
                features[name], width, mask=mask, sum_collisions=sum_collisions
            )
        except InputError as error:
            raise InputError(f"Feature {name!r}: {error}") from None
    return limited


def _check(tensor: Any, bits: int) -> int:
    if not isinstance(tensor, tensorflow().SparseTensor):
        raise InputError(
            f"Expected a tf.SparseTensor, not a {type(tensor).__name__}. "
            "For dense or ragged ids, use limit_bits."
        )
    if tensor.shape.rank == 0:
        raise InputError("A scalar SparseTensor has no feature ids. It needs at least one axis.")
    return whole_number(bits, "bits", 1, _MOST_BITS)


def _with_ids(tensor: Any, ids: Any, bits: int, *, sum_collisions: bool) -> Any:
    tf = tensorflow()
    indices = tf.concat([tensor.indices[:, :-1], ids[:, None]], 1)
    shape = tf.concat([tensor.dense_shape[:-1], tf.constant([2**bits], tf.int64)], 0)
    # Sorting positions, not values, works for every type and leaves the gradient a plain gather.
    positions = tf.range(tf.size(ids, tf.int64))
    ordered = tf.sparse.reorder(tf.SparseTensor(indices, positions, shape))
    indices, values = ordered.indices, tf.gather(tensor.values, ordered.values)
    if sum_collisions and values.dtype.is_numeric:
        indices, values = _sum_repeats(indices, values)
    result = tf.SparseTensor(indices, values, shape)
    if tensor.shape.rank is not None:
        result.set_shape([*tensor.shape[:-1], 2**bits])
    return result


def _sum_repeats(indices: Any, values: Any) -> tuple[Any, Any]:
    """Merge neighbours with the same index."""
    tf = tensorflow()
    changes = tf.reduce_any(tf.not_equal(indices[1:], indices[:-1]), axis=1)
    starts = tf.concat([[True], changes], 0)[: tf.size(values)]
    runs = tf.cumsum(tf.cast(starts, tf.int64)) - 1
    return tf.boolean_mask(indices, starts), tf.math.segment_sum(values, runs)
