import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    all_nodes,
    assert_behave_alike,
    convert,
    dense_model,
    export,
    floats,
    for_tpu,
    lowerings,
    meta_graph,
    op_counts,
    spec,
)

import tensorlift
from tensorlift import checkpoint

W = [floats(32, 32, seed=seed) / 6 for seed in range(4)]


def program_types(path):
    """The element type of each kind of op that runs on the device."""
    functions = meta_graph(path).graph_def.library.function
    nodes = [n for f in functions if f.signature.name.endswith("_program") for n in f.node_def]
    found = {}
    for node in (node for node in nodes if "T" in node.attr):
        found.setdefault(node.op, []).append(tf.as_dtype(node.attr["T"].type).name)
    return found


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_weights_are_stored_and_inputs_cross_at_that_width(tmp_path, precision):
    model = dense_model(tmp_path / "m")
    report = convert(model, target="gpu", precision=precision)
    stored = checkpoint.open(f"{report.destination}/variables/variables")
    assert [stored.info(name).dtype for name in stored] == [precision] * 2
    assert lowerings(report)[0].compilations[0].inputs[0].dtype == precision
    assert report.verification.tolerance == 2e-2
    assert 1e-5 < report.verification.signatures[0].outputs[0].error < 2e-2
    requests = [{"x": floats(1, 64)}, {"x": floats(7, 64)}]
    assert assert_behave_alike(model, report.destination, requests, tolerance=2e-2) == 2
    assert tensorlift.verify(model, report.destination).passed
    assert not tensorlift.verify(model, report.destination, tolerance=1e-6).passed


def test_softmax_norms_sums_and_boxes_stay_float32(tmp_path):
    def serve(x, boxes):
        hidden = tf.nn.relu(x @ W[0]) @ W[1]
        centred = hidden - tf.reduce_mean(hidden, 1, keepdims=True)
        normed = centred * tf.math.rsqrt(tf.reduce_sum(centred * centred, 1, keepdims=True))
        offsets = tf.nn.softmax(normed @ W[2]) @ W[3][:, :4]
        return {"boxes": boxes + tf.exp(offsets) * [1000.5, 2000.25, 3.0, 4.0]}

    report = for_tpu(export(tmp_path / "m", serve, spec(None, 32), spec(None, 4)))
    found = program_types(report.destination)
    assert found.pop("Relu") == ["bfloat16"]
    assert found.pop("MatMul") == ["bfloat16"] * 3 + ["float32"]
    assert {"Softmax", "Mean", "Sum", "Rsqrt", "Exp", "Mul"} <= found.keys()
    assert {name for names in found.values() for name in names} == {"float32"}
    crossing = lowerings(report)[0].compilations[0].inputs
    assert sorted(tensor.dtype for tensor in crossing) == ["bfloat16", "float32"]


def test_the_ops_at_fault_are_found_and_kept_in_float32(tmp_path):
    def serve(x):
        hidden = tf.nn.relu(x @ W[0])
        both = tf.matmul(hidden, np.hstack([W[1], W[1] + W[2] / 3000]), name="close")
        return {"y": tf.nn.relu(both[:, 32:] - both[:, :32]) @ W[2] @ W[3]}

    model = export(tmp_path / "m", serve, spec(None, 32))
    report = for_tpu(model)
    (lowering,) = lowerings(report)
    assert any(name.endswith("close") for name in lowering.kept_float32)
    assert not any("MatMul" in name for name in lowering.kept_float32)
    assert op_counts(report.destination)["XlaDotV2"] == 1  # Or a TPU would round it all the same.
    assert "bfloat16" in program_types(report.destination)["MatMul"]
    assert assert_behave_alike(model, report.destination, [{"x": floats(9, 32)}], tolerance=2e-2)


def test_a_weight_that_overflows_float16_is_not_rounded(tmp_path):
    model = export(tmp_path / "m", lambda x: {"y": x @ W[0] @ (W[1] * 1e6)}, spec(None, 32))
    report = convert(model, target="gpu", precision="float16")
    stored = checkpoint.open(f"{report.destination}/variables/variables")
    assert sorted(stored.info(name).dtype for name in stored) == ["float16", "float32"]
    assert not lowerings(report)[0].kept_float32


def test_every_kind_of_product_asks_for_full_precision(tmp_path):
    def serve(x, cube):
        def up(padding, side):
            size = [tf.shape(x)[0], side, side, 5]
            return tf.nn.conv2d_transpose(x, floats(3, 3, 5, 6), size, 2, padding)

        pads = [[0, 0], [2, 1], [0, 3], [0, 0]]
        rows = tf.reshape(x, (-1, 9, 54))
        state = tf.while_loop(
            lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(h @ floats(54, 54) / 8)), (0, rows)
        )[1]
        results = [
            tf.nn.conv2d(x, floats(3, 2, 6, 4), (2, 1), "SAME"),
            tf.nn.conv2d(x, floats(3, 3, 6, 4), 1, "VALID", dilations=2),
            tf.nn.conv2d(x, floats(3, 3, 6, 5), 2, pads),
            tf.nn.depthwise_conv2d(x, floats(3, 3, 6, 2), [1, 2, 2, 1], "SAME"),
            tf.nn.conv3d(cube, floats(2, 2, 2, 2, 3), [1, 2, 1, 1, 1], "SAME"),
            *(up("SAME", 18), up("SAME", 17), up("VALID", 19), up("VALID", 20)),
            tf.matmul(x, x, transpose_b=True),
            tf.matmul(x[:, :1], x, transpose_a=True),
            tf.einsum("bhwc,bhvc->bvwh", x, x),
            tf.einsum("...c,...c->...", x, x),
            tf.matmul(floats(4, 9), rows),
            state,
        ]
        return {f"y{index}": result for index, result in enumerate(results)}

    model = export(tmp_path / "m", serve, spec(None, 9, 9, 6), spec(None, 5, 4, 3, 2))
    report = for_tpu(model, precision="float32", batch_sizes=[2])
    (lowering,) = lowerings(report)
    assert not lowering.imprecise
    assert "batching" in lowering.passes
    asking = [node for node in all_nodes(report.destination) if node.op.startswith("Xla")]
    assert len(asking) == 15
    assert {node.attr["precision_config"].s for node in asking} == {b"\n\x02\x02\x02"}
    assert report.verification.signatures[0].outputs[0].error < 1e-5


def test_the_report_says_where_the_graph_cannot_ask(tmp_path):
    report = convert(dense_model(tmp_path / "m"), target="gpu", xla=False)
    assert len(lowerings(report)[0].imprecise) == 2
    assert any("NVIDIA_TF32_OVERRIDE" in note for note in report.notes)
    assert not report.uses_xla


def test_the_cpu_takes_a_precision_too(tmp_path):
    model = dense_model(tmp_path / "m")
    report = convert(model, precision="bfloat16", tune=True)
    assert report.signatures[0].converted
    assert not report.uses_xla
    assert assert_behave_alike(model, report.destination, [{"x": floats(5, 64)}], tolerance=2e-2)


def test_a_size_that_is_computed_behind_convolutions_stays_known_to_the_compiler(tmp_path):
    def serve(x):
        for _ in range(2):
            x = tf.nn.conv2d(x, floats(3, 3, 8, 8) / 8, 1, "SAME")
        return tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:3]), 8]) @ floats(8, 8)

    report = for_tpu(export(tmp_path / "m", serve, spec(None, 4, 4, 8)))
    assert {"batching", "precision"} <= set(lowerings(report)[0].passes)
