"""Split a batch into parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._tensors import (
    as_tensor,
    checked,
    starting_like,
    tensorflow,
    traceable,
    whole_number,
    with_paths,
)


@traceable
def partition(values: Any, by: Any, *, count: int = 2) -> list[Any]:
    """Split the rows of nested tensors into `count` structures like `values`, keeping their order.

    >>> batch = {"id": tf.constant([7, 8, 9]), "text": tf.constant(["a", "b", "c"])}
    >>> unclicked, clicked = partition(batch, [True, False, True])
    >>> clicked["id"].numpy().tolist()
    [7, 9]

    Args:
        values: Dense, sparse and ragged tensors in any nest. A `None` is in every part.
        by: The part of each row, as integers below `count`, or as bools with false for part 0.
            Where `values` is a mapping, this may be a mapping with one for each key.
    """
    return _partition(values, by, whole_number(count, "count", 1), "values")


def _partition(values: Any, by: Any, count: int, name: str) -> list[Any]:
    tf = tensorflow()
    if isinstance(by, Mapping):
        if not isinstance(values, Mapping) or set(values) != set(by):
            found = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
            raise InputError(f"by has the keys {list(by)}, so {name} must too, but found {found}.")
        split = {key: _partition(values[key], by[key], count, f"{name}[{key!r}]") for key in by}
        leaves = [tf.nest.flatten({key: split[key][part] for key in by}) for part in range(count)]
    else:
        parts = _part_numbers(by, count)
        columns = [
            _split(leaf, parts, count, name + "".join(f"[{key!r}]" for key in path))
            for path, leaf in with_paths(values)
        ]
        leaves = [[column[part] for column in columns] for part in range(count)]
    return [tf.nest.pack_sequence_as(values, part) for part in leaves]


def _part_numbers(by: Any, count: int) -> Any:
    tf = tensorflow()
    by = as_tensor(by, "by", prefer=tf.int64)
    if not (by.dtype.is_integer or by.dtype.is_bool):
        raise InputError(f"by must be bool or integer, not {by.dtype.name}. Compare or cast it.")
    wide = tf.cast(by, tf.int64)
    # On a GPU, TensorFlow would drop such rows without a word.
    message = f"by must hold part numbers from 0 to {count - 1}. For more parts, raise count."
    return tf.cast(checked(wide, (wide >= 0) & (wide < count), message), tf.int32)


def _split(leaf: Any, parts: Any, count: int, name: str) -> list[Any]:
    tf = tensorflow()
    if leaf is None:
        return [None] * count
    if not isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
        leaf = as_tensor(leaf, name)
        parts = _matching(parts, leaf, tf.shape(leaf, tf.int64), name)
        return list(tf.dynamic_partition(leaf, parts, count))
    if parts.shape.rank not in (1, None):
        raise InputError(f"{name} is sparse or ragged, so by must be a vector, not {parts.shape}.")
    parts = tf.ensure_shape(parts, [None])
    if isinstance(leaf, tf.RaggedTensor):
        parts = _matching(parts, leaf, [leaf.nrows()], name)
        rows = tf.dynamic_partition(tf.range(tf.size(parts)), parts, count)
        return [tf.gather(leaf, chosen) for chosen in rows]
    parts = _matching(parts, leaf, leaf.dense_shape, name)
    return [_sparse_rows(leaf, tf.equal(parts, part)) for part in range(count)]


def _matching(parts: Any, leaf: Any, shape: Any, name: str) -> Any:
    message = (
        f"{name} has shape {leaf.shape}, which must begin with the shape of by, {parts.shape}. "
        "Give one part number for each row"
    )
    if leaf.shape.rank == 0:
        message += ", and make tensors of Python lists, which count as nests"
    if parts.shape.rank is not None and leaf.shape.rank is not None:
        if not leaf.shape[: parts.shape.rank].is_compatible_with(parts.shape):
            raise InputError(message + ".")
    return starting_like(parts, shape, parts, message + ".")


def _sparse_rows(tensor: Any, chosen: Any) -> Any:
    """The chosen rows, numbered again from zero."""
    tf = tensorflow()
    ones = tf.cast(chosen, tf.int64)
    entries = tf.where(tf.gather(chosen, tensor.indices[:, 0]))[:, 0]
    indices = tf.gather(tensor.indices, entries)
    rows = tf.gather(tf.cumsum(ones, exclusive=True), indices[:, :1])
    result = tf.sparse.reorder(
        tf.SparseTensor(
            tf.concat([rows, indices[:, 1:]], 1),
            tf.gather(tensor.values, entries),
            tf.concat([[tf.reduce_sum(ones)], tensor.dense_shape[1:]], 0),
        )
    )
    if tensor.shape.rank is not None:
        result.set_shape([None, *tensor.shape[1:]])
    return result
