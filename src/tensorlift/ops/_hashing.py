"""Feature ids: from a name, hashed, and cut to a width."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mmh3

from tensorlift._errors import InputError
from tensorlift.ops._tensors import as_int64, tensorflow, traceable, whole_number

# MurmurHash3's 64-bit finaliser, after which each bit depends on all the bits that went in.
_MIX_SHIFT = 33
_MIX_FACTORS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)


def feature_id(name: str) -> int:
    """The signed 64-bit id of a feature's name. It needs no TensorFlow.

    >>> feature_id("user.age")
    1589670941332718913

    The id is the first 8 bytes of MurmurHash3 x64-128 over the name in UTF-16LE. In
    `"group#member"` the group's id stands in for the text before the first `#`.
    """
    if not isinstance(name, str):
        raise InputError(f"A feature's name must be a str, not {name!r}.")
    group, mark, member = name.partition("#")
    try:
        if group and mark:
            digest = _digest(_digest(group.encode("utf-16-le")) + member.encode("utf-16-le"))
        else:
            digest = _digest(name.encode("utf-16-le"))
    except UnicodeEncodeError as error:
        raise InputError(f"The name {name!r} is not valid Unicode. Decode it as UTF-8.") from error
    return int.from_bytes(digest, "little", signed=True)


def _digest(data: bytes) -> bytes:
    return mmh3.hash_bytes(data)[:8]


@traceable
def multiplicative_hash(ids: Any, *, constant: int = 2479700537) -> Any:
    """Multiply integer ids, dense or ragged, by `constant`. The result is int64 and wraps around.

    >>> multiplicative_hash([1, 2]).numpy().tolist()
    [2479700537, 4959401074]
    """
    tf = tensorflow()
    factor = tf.constant(whole_number(constant, "constant", 1, 2**64 - 1), tf.uint64)
    return _map_unsigned(lambda words: words * factor, ids)


@traceable
def limit_bits(ids: Any, bits: int) -> Any:
    """Keep the low `bits` bits of integer ids, dense or ragged: int64 values in `[0, 2**bits)`.

    >>> limit_bits([5, 21, -1], 4).numpy().tolist()
    [5, 5, 15]
    """
    tf = tensorflow()
    mask = tf.constant(2 ** whole_number(bits, "bits", 1, 63) - 1, tf.uint64)
    return _map_unsigned(lambda words: tf.bitwise.bitwise_and(words, mask), ids)


def mixed_high_bits(hashes: Any, bits: int) -> Any:
    """The top `bits` bits of each hash, after mixing it.

    Unmixed they would be zero for any hash of 32 bits, and for a small id times a 32-bit constant.
    """
    tf = tensorflow()

    def shifted(words: Any, places: int) -> Any:
        return tf.bitwise.right_shift(words, tf.constant(places, tf.uint64))

    def top(words: Any) -> Any:
        for factor in (*_MIX_FACTORS, 1):
            words = tf.bitwise.bitwise_xor(words, shifted(words, _MIX_SHIFT))
            words *= tf.constant(factor, tf.uint64)
        return shifted(words, 64 - bits)

    return _map_unsigned(top, hashes)


def _map_unsigned(fn: Callable[[Any], Any], ids: Any) -> Any:
    """Work in uint64, where overflow is defined and a shift brings in zeros."""
    tf = tensorflow()
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(_map_unsigned(fn, ids.flat_values))
    if isinstance(ids, tf.SparseTensor):
        raise InputError(
            "ids must be dense or ragged. For the ids in a SparseTensor's indices, use "
            "limit_sparse_bits or rehash_sparse. For ids in its values, use tf.sparse.map_values."
        )
    return tf.bitcast(fn(tf.bitcast(as_int64(ids, "ids"), tf.uint64)), tf.int64)
