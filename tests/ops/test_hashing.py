import collections

import mmh3
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import InputError, ops

CONSTANT = 2479700537
EDGES = [0, 1, -1, 12345, 2**31, 2**63 - 1, -(2**63)]


def signed(number):
    return (number + 2**63) % 2**64 - 2**63


def one_row(ids):
    ids = np.asarray(ids, np.int64)
    return tf.SparseTensor(np.stack([0 * ids, ids], 1), np.ones(len(ids), "f"), [1, 2**62])


def entries(tensor):
    return list(
        zip(
            map(tuple, tensor.indices.numpy().tolist()), tensor.values.numpy().tolist(), strict=True
        )
    )


@pytest.mark.parametrize(
    ("name", "hashed"),
    [
        ("ab", b"a\0b\0"),
        ("", b""),
        ("é😀", b"\xe9\0\x3d\xd8\0\xde"),
        ("#a#b", b"#\0a\0#\0b\0"),
        ("a#b#c", mmh3.hash_bytes(b"a\0")[:8] + b"b\0#\0c\0"),
        ("a#", mmh3.hash_bytes(b"a\0")[:8]),
    ],
)
def test_a_feature_id_is_the_first_word_of_murmur3(name, hashed):
    assert ops.feature_id(name) == mmh3.hash64(hashed, signed=True)[0]


@pytest.mark.parametrize("name", [b"age", None, "\udc80"])
def test_a_feature_name_must_be_text(name):
    with pytest.raises(InputError, match="name"):
        ops.feature_id(name)


def test_the_hash_wraps_like_64_bit_arithmetic(run):
    hashes = run(ops.multiplicative_hash, tf.constant(EDGES, tf.int64))
    assert hashes.numpy().tolist() == [signed(id_ * CONSTANT) for id_ in EDGES]


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "uint64"])
def test_narrow_and_unsigned_ids_hash_as_their_values(dtype):
    ids = np.array([np.iinfo(dtype).min, 7, np.iinfo(dtype).max], dtype)
    hashes = ops.multiplicative_hash(ids, constant=2**64 - 3)
    assert hashes.numpy().tolist() == [signed(id_ * -3) for id_ in ids.tolist()]


@pytest.mark.parametrize("bits", [1, 22, 63])
def test_limited_ids_are_remainders(run, bits):
    limited = run(lambda ids: ops.limit_bits(ids, bits), tf.constant(EDGES, tf.int64))
    assert limited.numpy().tolist() == [id_ % 2**bits for id_ in EDGES]


def test_ragged_ids_keep_their_rows(run):
    result = run(lambda ids: ops.limit_bits(ids, 2), tf.ragged.constant([[5, 6], [], [7]]))
    assert result.to_list() == [[1, 2], [], [3]]


def test_xla_gives_the_same_hashes():
    hashed = tf.function(
        lambda ids: ops.limit_bits(ops.multiplicative_hash(ids), 40), jit_compile=True
    )
    result = hashed(tf.constant(EDGES, tf.int64))
    assert result.numpy().tolist() == [id_ * CONSTANT % 2**40 for id_ in EDGES]


@settings(max_examples=40, deadline=None, database=None)
@given(
    st.dictionaries(
        st.tuples(st.integers(0, 4), st.integers(-(2**63), 2**63 - 1)), st.integers(-9, 9)
    ),
    st.sampled_from([1, 2, 3, 33, 62]),
)
def test_sparse_results_equal_plain_python(given, bits):
    indices = np.array(list(given), np.int64).reshape(-1, 2)
    tensor = tf.SparseTensor(indices, np.array(list(given.values()), np.int32), [5, 10])
    for fn, factor in [(ops.limit_sparse_bits, 1), (ops.rehash_sparse, CONSTANT)]:
        expected = collections.Counter()
        for (row, id_), value in given.items():
            expected[row, id_ * factor % 2**bits] += value
        result = fn(tensor, bits)
        assert entries(result) == sorted(expected.items())
        assert result.dense_shape.numpy().tolist() == [5, 2**bits]


def test_only_the_last_axis_is_masked(run):
    tensor = tf.SparseTensor([[2**33, 9, 7], [2**33, 9, 8]], [1.0, 2.0], [2**34, 10, 99])
    result = run(lambda x: ops.limit_sparse_bits(x, 2), tensor)
    assert entries(result) == [((2**33, 9, 0), 2.0), ((2**33, 9, 3), 1.0)]
    assert result.dense_shape.numpy().tolist() == [2**34, 10, 4]


def test_an_empty_batch_gets_its_width(run):
    result = run(lambda x: ops.rehash_sparse(x, 3, high_bits=True), one_row([]))
    assert tf.sparse.to_dense(result).numpy().tolist() == [[0] * 8]


def test_without_the_mask_ids_stay(run):
    result = run(lambda x: ops.limit_sparse_bits(x, 2, mask=False), one_row([9, 1]))
    assert entries(result) == [((0, 1), 1.0), ((0, 9), 1.0)]
    assert result.dense_shape.numpy().tolist() == [1, 4]


def test_collisions_can_be_kept_and_text_always_is():
    kept = ops.limit_sparse_bits(one_row([1, 5]), 2, sum_collisions=False)
    assert entries(kept) == [((0, 1), 1.0), ((0, 1), 1.0)]
    text = ops.limit_sparse_bits(one_row([1, 5]).with_values(["a", "b"]), 2)
    assert sorted(entries(text)) == [((0, 1), b"a"), ((0, 1), b"b")]


def test_the_width_is_known_when_tracing():
    dataset = tf.data.Dataset.from_tensors(one_row([3, 700])).unbatch().batch(2)
    limited = dataset.map(lambda x: ops.limit_sparse_bits(x, 4))
    assert limited.element_spec.shape.as_list() == [None, 16]
    assert entries(next(iter(limited))) == [((0, 3), 1.0), ((0, 12), 1.0)]


def test_gradients_reach_each_colliding_value(run):
    def gradient(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            limited = ops.limit_sparse_bits(one_row([3, 4, 7]).with_values(values), 2)
            score = tf.sparse.sparse_dense_matmul(limited, [[10.0], [20.0], [30.0], [40.0]])
        return tf.convert_to_tensor(tape.gradient(score, values))

    assert run(gradient, tf.ones(3)).numpy().tolist() == [40, 10, 40]


def test_the_hash_can_be_replaced(run):
    result = run(lambda x: ops.rehash_sparse(x, 4, hash_fn=lambda ids: -ids), one_row([1, 2]))
    assert result.indices.numpy().tolist() == [[0, 14], [0, 15]]


@pytest.mark.parametrize("stride", [1, 1000, 2**10, 2**32, 2**50])
@pytest.mark.parametrize("hash_fn", [ops.multiplicative_hash, tf.identity])
def test_high_bits_spread_ids_as_chance_would(stride, hash_fn):
    result = ops.rehash_sparse(
        one_row(np.arange(4096) * stride), 10, hash_fn=hash_fn, high_bits=True
    )
    counts = tf.sparse.to_dense(result).numpy()
    assert counts.sum() == 4096
    assert np.count_nonzero(counts) > 980  # Chance fills 1005 of 1024.
    assert counts.max() < 17


def test_high_bits_follow_the_documented_formula(run):
    def reference(word):
        word = word * CONSTANT % 2**64
        word = (word ^ word >> 33) * 0xFF51AFD7ED558CCD % 2**64
        word = (word ^ word >> 33) * 0xC4CEB9FE1A85EC53 % 2**64
        return (word ^ word >> 33) >> 2

    result = run(lambda x: ops.rehash_sparse(x, 62, high_bits=True), one_row(EDGES))
    assert result.indices[:, 1].numpy().tolist() == sorted(map(reference, EDGES))


def test_each_named_feature_gets_its_own_width(run):
    features = {"a": one_row([13]), "b": one_row([13]), "label": tf.constant([13])}
    result = run(lambda given: ops.limit_feature_bits(given, {"a": 2, "b": 3}), features)
    assert tf.sparse.to_dense(result["a"]).numpy().tolist() == [[0, 1, 0, 0]]
    assert tf.sparse.to_dense(result["b"]).numpy().tolist() == [[0, 0, 0, 0, 0, 1, 0, 0]]
    assert result["label"].numpy().tolist() == [13]
    assert entries(features["a"]) == [((0, 13), 1.0)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.multiplicative_hash([1.5]), "integer type, not float32"),
        (lambda: ops.multiplicative_hash([1], constant=0), "constant must"),
        (lambda: ops.limit_bits([1], 64), "from 1 to 63, not 64"),
        (lambda: ops.limit_bits([1], 2.0), "Python integer"),
        (lambda: ops.limit_bits(one_row([1]), 2), "use limit_sparse_bits"),
        (lambda: ops.limit_sparse_bits(one_row([1]), 63), "from 1 to 62"),
        (lambda: ops.rehash_sparse(tf.ones([1, 2]), 4), "use limit_bits"),
        (lambda: ops.rehash_sparse(one_row([1, 2]), 4, hash_fn=tf.reduce_sum), "one hash for each"),
        (lambda: ops.limit_feature_bits({"a": one_row([1])}, {"b": 4}), r"'b'.*\['a'\]"),
        (lambda: ops.limit_feature_bits({"a": tf.ones(1)}, {"a": 4}), "Feature 'a'"),
        (lambda: ops.limit_feature_bits({"a": one_row([1])}, 4), "bits must be a mapping"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_autograph_leaves_the_error_its_type():
    @tf.function
    def limited(ids):
        return ops.limit_bits(ids, 99)

    with pytest.raises(InputError, match=r"^bits must"):
        limited(tf.constant([1]))
