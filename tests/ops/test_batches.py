import collections

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensorlift import InputError, ops

# Known when tracing, a mistake is an InputError. Found when running, it is TensorFlow's.
REFUSED = (InputError, tf.errors.InvalidArgumentError)
Pair = collections.namedtuple("Pair", "left right")


def as_lists(nested):
    def plain(leaf):
        if isinstance(leaf, tf.SparseTensor):
            leaf = tf.sparse.to_dense(leaf)
        return leaf.to_list() if isinstance(leaf, tf.RaggedTensor) else leaf.numpy().tolist()

    return tf.nest.map_structure(plain, nested)


def test_a_nest_of_every_kind_of_tensor_is_split_by_rows(run):
    batch = {
        "pair": Pair(tf.constant(["a", "b", "c"]), tf.constant([[1, 2], [3, 4], [5, 6]])),
        "sparse": tf.sparse.from_dense([[0, 7], [8, 0], [9, 0]]),
        "ragged": tf.ragged.constant([[1], [2, 3], []]),
    }
    parts = run(ops.partition, batch, tf.constant([True, False, True]))
    assert as_lists(parts) == [
        {"pair": Pair([b"b"], [[3, 4]]), "sparse": [[8, 0]], "ragged": [[2, 3]]},
        {
            "pair": Pair([b"a", b"c"], [[1, 2], [5, 6]]),
            "sparse": [[0, 7], [9, 0]],
            "ragged": [[1], []],
        },
    ]
    assert isinstance(parts[0]["pair"], Pair)


def test_integers_choose_among_parts_that_may_be_empty(run):
    batch = (tf.constant([10, 11, 12]), tf.sparse.from_dense([[1], [0], [3]]))
    parts = run(
        lambda x, by: ops.partition(x, by, count=3), batch, tf.constant([2, 0, 2], tf.uint8)
    )
    assert as_lists(parts) == [([11], [[0]]), ([], []), ([10, 12], [[1], [3]])]


def test_each_key_can_have_its_own_split(run):
    batch = {"b": tf.constant([1, 2]), "a": [tf.constant([3, 4, 5])]}
    by = {"a": tf.constant([1, 1, 0]), "b": tf.constant([False, True])}
    assert as_lists(run(ops.partition, batch, by)) == [
        {"a": [[5]], "b": [1]},
        {"a": [[3, 4]], "b": [2]},
    ]


def test_an_ordered_dict_keeps_its_order_and_its_values():
    batch = collections.OrderedDict(b=np.array([1, 2]), a=np.array([3, 4]))
    for by in ([0, 1], {"a": [0, 1], "b": [0, 1]}):
        assert list(as_lists(ops.partition(batch, by))[0].items()) == [("b", [1]), ("a", [3])]


def test_a_matrix_splits_elements_and_none_is_in_every_part():
    grid = np.array([[1, 2], [3, 4]])
    (small, first), (large, second) = ops.partition((grid, None), grid > 1)
    assert as_lists([small, large]) == [[1], [2, 3, 4]]
    assert first is second is None


@pytest.mark.parametrize("by", [[0, 2], [-1, 0], [2**32, 0]])
def test_no_row_is_dropped_for_a_part_out_of_range(run, by):
    with pytest.raises(REFUSED, match="raise count"):
        run(ops.partition, tf.ones(2), tf.constant(by, tf.int64))


@pytest.mark.parametrize("make", [tf.identity, tf.sparse.from_dense, tf.RaggedTensor.from_tensor])
def test_a_split_of_the_wrong_length_names_the_feature(run, make):
    with pytest.raises(REFUSED, match=r"values\[.*x.*\] has shape"):
        run(ops.partition, {"x": make(tf.ones([3, 1]))}, tf.constant([0, 1]))


@pytest.mark.parametrize(
    ("values", "by", "message"),
    [
        (np.ones(2), [0.0, 1.0], "bool or integer"),
        ([1, 2], [0, 1], "Python lists"),
        ({"a": np.ones(1), "b": np.ones(1)}, {"a": [0]}, r"found \['a', 'b'\]"),
    ],
)
def test_a_bad_split_is_explained(values, by, message):
    with pytest.raises(InputError, match=message):
        ops.partition(values, by)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_the_average_equals_numpys(run, axis):
    values, weights = np.random.default_rng(0).random((2, 3, 4))
    result = run(
        lambda x, w: ops.weighted_average(x, w, axis=axis),
        tf.constant(values),
        tf.constant(weights),
    )
    np.testing.assert_allclose(result, np.average(values, axis, weights), rtol=1e-12)


@pytest.mark.parametrize("shape", [[3, 1], [1, 3], [1], []])
def test_weights_are_never_broadcast(run, shape):
    with pytest.raises(REFUSED, match="same shape"):
        run(ops.weighted_average, tf.ones(3), tf.ones(shape))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([0.0, 0, 0, 0], [0, [0, 0, 0, 0], [0, 0]]),
        ([2.0, 0, 0, 0], [1, [1, 0, 0, 0], [0, 2]]),
    ],
)
def test_zero_weights_give_no_nan_even_in_gradients(run, weights, expected):
    def with_gradients(values, weights):
        with tf.GradientTape() as tape:
            tape.watch([values, weights])
            mean = ops.weighted_average(values, weights)
        return [mean, *tape.gradient(mean, [values, weights])]

    values = tf.constant([1.0, 5.0, np.nan, np.inf])
    mean, by_value, by_weight = as_lists(run(with_gradients, values, tf.constant(weights)))
    assert [mean, by_value, by_weight[:2]] == expected
    assert np.isfinite(by_weight).all()


def test_xla_averages_and_does_not_broadcast_either():
    specs = [tf.TensorSpec([None])] * 2
    average = tf.function(lambda x, w: ops.weighted_average(x, w), specs, jit_compile=True)
    assert float(average([1.0, 4.0], [2.0, 1.0])) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="reshape"):
        average([1.0, 4.0], [2.0])


def test_an_axis_must_exist():
    with pytest.raises(InputError, match="from -1 to 0, not 1"):
        ops.weighted_average([1.0], [1.0], axis=[0, 1])


def test_a_nan_that_has_weight_shows():
    assert np.isnan(ops.weighted_average([1.0, np.nan], [1, 1]))


def test_types_are_widened_and_never_truncated():
    halves = ops.weighted_average(
        tf.fill([1000], tf.constant(500, tf.half)), tf.ones(1000, tf.half)
    )
    assert (halves.dtype, float(halves)) == (tf.half, 500)
    assert float(ops.weighted_average([1, 2, 9], [True, True, False])) == 1.5
    assert float(ops.weighted_average(np.array([1.0, 0.0]), [0.1, 0.9])) == 0.1
    with pytest.raises(InputError, match="real numbers"):
        ops.weighted_average(["a"], [1.0])


def test_an_action_runs_on_multiples_only(run):
    seen = tf.Variable(0)

    def step(number):
        return ops.every_n_steps(lambda: seen.assign(seen * 10 + number + 1), 3, number)

    assert [bool(run(step, tf.constant(number))) for number in (0, 2, 3)] == [True, False, True]
    assert int(seen) == 14


def test_a_traced_action_follows_the_optimizer_and_may_branch():
    optimizer, total = keras.optimizers.SGD(), tf.Variable(0)

    def action():
        if total < 2:
            total.assign_add(1)
        else:
            total.assign_add(10)

    @tf.function
    def train():
        optimizer.iterations.assign_add(1)
        ops.every_n_steps(action, 2, optimizer.iterations)

    for _ in range(7):
        train()
    assert int(total) == 12


def test_an_action_runs_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        total, step = tf.Variable(0), tf.compat.v1.placeholder(tf.int64, [])
        ran = ops.every_n_steps(lambda: total.assign_add(1), 2, step)
        session.run(total.initializer)
        assert [session.run(ran, {step: number}) for number in range(3)] == [True, False, True]
        assert session.run(total) == 2


def test_a_period_below_one_is_refused(run):
    with pytest.raises(REFUSED, match="at least 1"):
        run(lambda n: ops.every_n_steps(list, n, 4), tf.constant(0))


@pytest.mark.parametrize(
    ("action", "step", "message"),
    [(None, 1, "lambda"), (list, 1.5, "integer type"), (list, [1, 2], "scalar")],
)
def test_a_bad_action_or_step_is_explained(action, step, message):
    with pytest.raises(InputError, match=message):
        ops.every_n_steps(action, 2, step)
