import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_behave_alike, convert, export, floats, spec, v1, v1_model

import tensorlift
from tensorlift._graph.session import Session
from tensorlift._planner import support

W = floats(64, 64) / 8


def stages(tmp_path, function, *specs):
    return tensorlift.plan(export(tmp_path / "m", function, *specs)).signatures[0].stages


def placements(found):
    return [stage.placement for stage in found]


def ops(stage):
    return {op.op for op in stage.ops}


def on_host(x):
    return tf.strings.to_number(tf.strings.as_string(x, precision=9))


def test_each_hand_over_that_pays_is_a_stage(tmp_path):
    found = stages(tmp_path, lambda x: on_host(on_host(x @ W) @ W) @ W, spec(None, 64))
    assert placements(found) == ["device", "host", "device", "host", "device"]
    assert found[1].ops[0].reason == "it works on strings"
    assert (found[2].flops, found[2].inputs[0].bytes) == (2 * 64 * 64, 64 * 4)


def test_a_path_around_the_host_makes_no_cycle(tmp_path):
    def model(x):
        y = x @ W
        return (y + on_host(y)) @ W

    assert placements(stages(tmp_path, model, spec(None, 64))) == ["device", "host", "device"]


def test_work_that_can_wait_joins_a_later_stage(tmp_path):
    def model(x):
        return tf.tanh(x @ W) * (on_host(on_host(x) + 1) @ W)

    assert placements(stages(tmp_path, model, spec(None, 64))) == ["host", "device"]


def test_a_tiny_stage_goes_to_the_host(tmp_path):
    found = stages(tmp_path, lambda x: on_host(on_host(x @ W) @ floats(64, 2)), spec(None, 64))
    assert placements(found) == ["device", "host"]
    assert "too small" in next(op.reason for op in found[1].ops if op.op == "MatMul")


def test_cuts_lie_where_few_bytes_cross(tmp_path):
    def model(pixels):
        small = tf.nn.avg_pool(tf.cast(pixels, tf.float32), 8, 8, "VALID")
        y = tf.nn.conv2d(small, floats(3, 3, 3, 8), 1, "SAME")
        return tf.tile(tf.argmax(y, -1), [1, 50, 50])

    _, device, last = stages(tmp_path, model, spec(1, 64, 64, 3, dtype=tf.uint8))
    assert ops(device) == {"Conv2D", "ArgMax"}
    assert ops(last) == {"Tile"}


def test_bytes_cross_before_they_are_widened(tmp_path):
    def model(pixels):
        return tf.nn.conv2d(tf.cast(pixels, tf.float32) / 255, floats(3, 3, 3, 8), 1, "SAME")

    (device,) = stages(tmp_path, model, spec(1, 16, 16, 3, dtype=tf.uint8))
    assert device.inputs[0].dtype == "uint8"


@pytest.mark.parametrize(
    ("function", "op", "word"),
    [
        (lambda x, n: tf.gather(x, n), "GatherV2", "clamp"),
        (lambda x, n: tf.reshape(x, [n, -1]), "Reshape", "compilation"),
        (lambda x, n: tf.cast(x, tf.uint8), "Cast", "out of range"),
        (lambda x, n: tf.argmax(x, 1, tf.int32) // n, "FloorDiv", "refuses"),
        (lambda x, n: tf.where(x > 0), "Where", "size"),
        (lambda x, n: x + tf.random.normal([64]), "RandomStandardNormal", "random"),
        (lambda x, n: tf.debugging.check_numerics(x, ""), "CheckNumerics", "checks"),
        (lambda x, n: tf.image.resize(x[..., None], [2, 2], "area"), "ResizeArea", "kernel"),
    ],
)
def test_what_a_compiler_would_change_stays_on_the_host(tmp_path, function, op, word):
    found = stages(tmp_path, lambda x, n: function(x @ W, n), spec(None, 64), spec(dtype=tf.int32))
    assert word in next(node.reason for stage in found for node in stage.ops if node.op == op)


def looping(step):
    def model(x):
        turns = tf.raw_ops.Shape(input=x)[0]
        shapes = [tf.TensorShape([]), tf.TensorShape([None, 64])]
        return tf.while_loop(lambda i, _: i < turns, lambda i, y: (i + 1, step(y)), [0, x], shapes)[
            1
        ]

    return model


def test_a_loop_that_compiles_is_on_the_device_whole(tmp_path):
    found = stages(tmp_path, looping(lambda y: tf.tanh(y @ W)), spec(None, 64))
    assert [stage.placement for stage in found if "While" in ops(stage)] == ["device"]


def test_loops_within_loops_do_not_double_the_work_at_each_level(tmp_path, monkeypatch):
    def nest(depth, x):
        if not depth:
            return tf.tanh(x @ W)
        return tf.while_loop(lambda y: tf.reduce_sum(y) < 9, lambda y: [nest(depth - 1, y)], [x])[0]

    judged, reason = [], support._reason
    monkeypatch.setattr(
        support, "_reason", lambda node, known: judged.append(node.op) or reason(node, known)
    )
    assert placements(stages(tmp_path, lambda x: nest(8, x), spec(1, 64))) == ["device"]
    assert 0 < judged.count("Tanh") < 8


@pytest.mark.parametrize("form", ["loop", "branch", "tf1"])
def test_a_host_op_in_a_body_keeps_only_itself_on_the_host(tmp_path, form):
    def step(y):
        return on_host(tf.tanh(y @ W))

    if form == "tf1":
        with v1_model(tmp_path / "m") as save:
            x = v1.placeholder(tf.float32, [None, 64])
            save({"x": x}, {"y": looping(step)(x)})
    elif form == "loop":
        export(tmp_path / "m", looping(step), spec(None, 64))
    else:
        export(
            tmp_path / "m",
            lambda x: tf.cond(x[0, 0] > 0, lambda: step(x), lambda: x),
            spec(None, 64),
        )
    report = convert(tmp_path / "m", xla=True)
    (device,) = (s for s in report.plan.signatures[0].stages if s.placement == "device")
    assert ops(device) >= {"MatMul", "Tanh"}
    requests = [{"x": sign * np.abs(floats(rows, 64))} for rows, sign in ((1, 1), (3, 1), (2, -1))]
    assert assert_behave_alike(tmp_path / "m", report.destination, requests) == 3


def test_planning_loads_no_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Session, "__init__", None)
    assert placements(stages(tmp_path, lambda x: x @ W, spec(None, 64))) == ["device"]


def test_the_op_at_fault_is_named_before_the_loop_that_holds_it(tmp_path):
    def model(x):
        return tf.while_loop(lambda y: y[0] < 9, lambda y: [on_host(y) + 1], [x])

    found = tensorlift.plan(export(tmp_path / "m", model, spec(4)), target="gpu")
    (note,) = (note for note in found.notes if "In the way" in note)
    assert note.index("it works on strings") < note.index("its loop holds")
