import numpy as np
import tensorflow as tf
from helpers import Served, export, floats, spec, v1, v1_model

X = [{"x": floats(2, 4)}]


def test_nested_calls_are_inlined_and_repeats_merged(rewrite):
    inner = tf.function(lambda x: tf.tanh(x), autograph=False)
    outer = tf.function(lambda x: inner(x) * inner(x), autograph=False)
    ops = rewrite(lambda x: outer(x) + inner(x), [spec(None, 4)], X)
    assert ops == {"Placeholder": 1, "Tanh": 1, "Mul": 1, "AddV2": 1}


def test_arguments_keep_their_order_through_a_call(rewrite):
    minus = tf.function(lambda a, b: a - b, autograph=False)
    ops = rewrite(lambda x: minus(b=x, a=tf.exp(x)), [spec(None, 4)], X)
    assert ops["Sub"] == 1


def test_a_function_that_the_model_compiles_stays_whole(rewrite):
    table = tf.constant(floats(5, 2))
    clamped = tf.function(lambda ids: tf.gather(table, ids), jit_compile=True, autograph=False)
    ops = rewrite(lambda ids: clamped(ids), [spec(None, dtype=tf.int32)], [{"ids": [1, 99]}])
    assert ops["StatefulPartitionedCall"] == 1


def test_read_only_variables_become_constants_and_fold(rewrite):
    weight = tf.Variable(floats(4))
    ops = rewrite(lambda x: x * tf.exp(weight), [spec(None, 4)], X, keep=[weight])
    assert ops == {"Placeholder": 1, "Const": 1, "Mul": 1}


def test_a_variable_that_another_signature_writes_stays(tmp_path, rewrite_model):
    weight = tf.Variable(floats(4))

    def bump(x):
        tf.while_loop(lambda i: i < 2, lambda i: [(weight.assign_add(x), i + 1)[1]], [0])
        return x

    path = export(
        tmp_path / "m", lambda x: x * weight, spec(None, 4), keep=[weight], bump=(bump, spec(4))
    )
    assert rewrite_model(path, X)["ReadVariableOp"] == 1


def test_variables_are_frozen_inside_loops_and_branches(rewrite):
    weight = tf.Variable(floats(4, 4))

    def model(x):
        def step(i, x):
            return i + 1, tf.cond(tf.reduce_sum(x) > 0, lambda: x @ weight, lambda: -x)

        return tf.while_loop(lambda i, x: i < tf.shape(x)[0], step, [0, x])[1]

    ops = rewrite(model, [spec(None, 4)], X, keep=[weight])
    assert (ops["While"], ops["If"], ops["VarHandleOp"]) == (1, 1, 0)


def test_two_random_ops_are_not_one(rewrite):
    def model(x):
        return tf.reduce_any(tf.random.uniform([64]) != tf.random.uniform([64])), x

    assert rewrite(model, [spec(None, 4)], X)["RandomUniform"] == 2


def test_a_failing_constant_op_goes_on_failing(rewrite):
    def model(x):
        return tf.cond(x[0, 0] > 0, lambda: x + tf.gather([1.0, 2.0], 5), lambda: x)

    requests = [{"x": np.ones((1, 4))}, {"x": -np.ones((1, 4))}]
    assert rewrite(model, [spec(None, 4)], requests, answered=1)["GatherV2"] == 1


def test_a_huge_fill_is_not_stored(rewrite):
    ops = rewrite(lambda x: tf.reduce_sum(tf.fill([2000, 2000], 2.0) * x[0, 0]), [spec(None, 4)], X)
    assert ops["Fill"] == 1


def test_an_assert_outlives_the_folding_of_what_waited_for_it(rewrite):
    weight = tf.Variable(2.0)

    def model(x):
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x > 0), [x])]):
            return tf.exp(weight) + 1

    requests = [{"x": np.ones((1, 4))}, {"x": -np.ones((1, 4))}]
    assert rewrite(model, [spec(None, 4)], requests, keep=[weight], answered=1)["Exp"] == 0


def test_declared_shapes_are_not_believed(rewrite):
    """TF Serving passes on a request of any shape, and the original answers it."""
    requests = [{"x": floats(1, 4)}, {"x": floats(3, 5)}, {"x": floats(7)}]
    ops = rewrite(
        lambda x: x * tf.cast(tf.raw_ops.Shape(input=x)[-1], tf.float32), [spec(1, 4)], requests
    )
    assert (ops["Shape"], ops["EnsureShape"]) == (1, 0)


def test_sizes_that_an_op_fixes_are_folded(rewrite):
    def model(x):
        y = x @ floats(4, 6)
        return y / tf.cast(tf.raw_ops.Shape(input=y)[1], tf.float32)

    ops = rewrite(model, [spec(None, 4)], [*X, {"x": floats(4)}], answered=1)
    assert (ops["Shape"], ops["EnsureShape"]) == (0, 1)


def test_transposes_that_undo_each_other_go(rewrite):
    requests = [*X, {"x": floats(2, 4, 1)}]
    ops = rewrite(
        lambda x: tf.transpose(tf.transpose(x, [1, 0]), [1, 0]),
        [tf.TensorSpec(None)],
        requests,
    )
    assert ops["Transpose"] == 0


def test_a_tf1_training_switch_is_removed(tmp_path, rewrite_model):
    with v1_model(tmp_path / "m") as save:
        x = v1.placeholder(tf.float32, [None, 4])
        weight = v1.Variable(floats(4), use_resource=False)
        training = v1.placeholder_with_default(False, [])
        save({"x": x}, {"y": tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x * weight)})
    ops = rewrite_model(tmp_path / "m", X)
    assert (ops["Switch"], ops["Merge"], ops["RandomUniform"], ops["VariableV2"]) == (0, 0, 0, 0)


def test_an_input_with_a_default_may_still_be_left_out(tmp_path, rewrite_model):
    with v1_model(tmp_path / "m") as save:
        x, scale = v1.placeholder(tf.float32, [None, 4]), v1.placeholder_with_default(2.0, [])
        save({"x": x, "scale": scale}, {"y": x * scale})
    rewrite_model(tmp_path / "m", [*X, {**X[0], "scale": 3.0}])
    assert Served(tmp_path / "output0")(x=np.ones((1, 4)))["y"][0, 0] == 2


def test_a_scalar_may_still_come_as_a_vector_of_one(rewrite):
    ops = rewrite(lambda n: tf.range(n), [spec(dtype=tf.int32)], [{"n": 3}, {"n": [3]}])
    assert ops["EnsureShape"] == 0


def test_a_choice_between_a_tensor_and_one_number_needs_no_second_tensor(rewrite):
    def model(x):
        rows = x[:, :1] > 0
        kept = tf.where(rows, tf.ones_like(x), x[:1, :1])  # Here it gives the result its shape.
        return tf.where(rows, -tf.ones_like(x), x) + tf.reduce_sum(kept)

    ops = rewrite(model, [spec(None, None)], [*X, {"x": floats(5, 1)}, {"x": floats(0, 3)}])
    assert (ops["Neg"], ops["SelectV2"], ops["OnesLike"] + ops["Fill"]) == (0, 2, 1)


def test_columns_of_booleans_are_reduced_as_floats(rewrite):
    def model(x):
        return {
            "all": tf.reduce_all(x > -1, 0),
            "any": tf.reduce_any(x > 1, 0, keepdims=True),
            "rows": tf.reduce_any(x > 1, -1),
        }

    requests = [{"x": floats(3, 40)}, {"x": floats(0, 4)}, {"x": np.full((2, 2), np.nan)}]
    ops = rewrite(model, [spec(None, None)], requests, options=["reduce_as_floats"])
    assert (ops["All"], ops["Any"], ops["Min"], ops["Max"]) == (0, 1, 1, 1)
