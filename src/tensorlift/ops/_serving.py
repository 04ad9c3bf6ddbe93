"""Serving signatures, which take and give only dense tensors by name."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._tensors import tensorflow, with_paths


def serving_signature(call: Callable[..., Any], inputs: Any) -> Any:
    """A concrete function that calls `call` on the nest of specs `inputs`, not training."""
    tf = tensorflow()
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in _flat(inputs, "input").items()
    ]

    def serve(*tensors: Any) -> dict[str, Any]:
        nested = tf.nest.pack_sequence_as(inputs, tensors, expand_composites=True)
        return _flat(call(nested, training=False), "output")

    return tf.function(serve, autograph=False).get_concrete_function(*specs)


def _flat(nested: Any, noun: str) -> dict[str, Any]:
    """Dense tensors or their specs by name, in the order of `tf.nest.flatten`."""
    tf = tensorflow()
    flat: dict[str, Any] = {}
    for path, leaf in with_paths(nested):
        if leaf is None:
            continue
        keys = path if path and isinstance(path[0], str) else (noun, *(path or [0]))
        stem = "_".join(map(str, keys))
        if isinstance(leaf, tf.TensorSpec) and leaf.name and keys is not path:
            stem = leaf.name
        if noun == "input":
            stem = _input_name(stem)
        pieces = tf.nest.flatten(leaf, expand_composites=True)
        for suffix, piece in zip(_suffixes(leaf, len(pieces)), pieces, strict=True):
            if stem + suffix in flat:
                raise InputError(f"Two {noun}s would be served as {stem + suffix!r}. Rename one.")
            flat[stem + suffix] = piece
    return flat


def _input_name(name: str) -> str:
    """TensorFlow makes both a graph node and a Python argument of it."""
    name = re.sub(r"[^A-Za-z0-9_./-]", "_", name).lstrip("_./-") or "input"
    return name + "_" if keyword.iskeyword(name) or name == "self" else name


def _suffixes(leaf: Any, count: int) -> list[str]:
    tf = tensorflow()
    if isinstance(leaf, tf.SparseTensor | tf.SparseTensorSpec):
        return ["_indices", "_values", "_dense_shape"]
    if isinstance(leaf, tf.RaggedTensor | tf.RaggedTensorSpec):
        return ["_values", *(f"_row_splits_{axis}" for axis in range(count - 1))]
    return [""] if count == 1 else [f"_{index}" for index in range(count)]
