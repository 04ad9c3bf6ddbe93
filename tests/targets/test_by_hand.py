"""`tensorlift.stage` and `tensorlift.tpu.partitioned_call`."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    Served,
    assert_behave_alike,
    export,
    floats,
    for_tpu,
    lowerings,
    meta_graph,
    runs_program,
    spec,
)
from targets.fake_tpu import with_cpu_calls

import tensorlift

W = floats(8, 8)


def arithmetic(kernel):
    def compute(a, b, *, nested, scale=1.0, label=None):
        y = (a - b) @ kernel * scale
        if tf.reduce_sum(y) > 1e9:  # AutoGraph must still see this.
            y = -y
        for extra in nested["extras"]:
            y += extra
        return {"y": y, "more": (y[:, :2], label, None)}

    return compute


def serving(path, wrap):
    module = tf.Module()
    module.kernel = tf.Variable(W)
    compute = wrap(arithmetic(module.kernel))

    @tf.function
    def serve(x):
        result = compute(b=x, nested={"extras": [x, 2.0]}, a=10 * x, scale=3, label="kept")
        first, label, nothing = result["more"]
        assert (label, nothing, first.shape.as_list()) == ("kept", None, [None, 2])
        return {"y": result["y"], "first": first}

    tf.saved_model.save(module, str(path), serve.get_concrete_function(spec(None, 8)))
    return path


def expected(x):
    return (9 * x) @ W * 3 + x + 2


def test_a_stage_is_ordinary_tensorflow(tmp_path):
    x = floats(3, 8)
    eager = tensorlift.stage(arithmetic(W))(
        10 * x, b=tf.constant(x), nested={"extras": [x, 2]}, scale=3
    )
    np.testing.assert_allclose(eager["y"], expected(x), 1e-4)
    saved = Served(serving(tmp_path / "m", tensorlift.stage))
    np.testing.assert_allclose(saved(x=x)["y"], expected(x), 1e-4)


def test_a_partitioned_call_keeps_arguments_captures_and_structure(tmp_path):
    model, x = serving(tmp_path / "m", tensorlift.tpu.partitioned_call), floats(3, 8)
    ops = [n.op for f in meta_graph(model).graph_def.library.function for n in f.node_def]
    assert ops.count("TPUPartitionedCall") == ops.count("TPUOrdinalSelector") == 1
    assert "serving_default" in tf.saved_model.load(str(model)).signatures
    with pytest.raises(tensorlift.InputError, match="runs only on a TPU"):
        tensorlift.tpu.partitioned_call(tf.sin)(tf.constant(x))
    faked = Served(with_cpu_calls(model, tmp_path / "faked"))
    np.testing.assert_allclose(faked(x=x)["y"], expected(x), 1e-4)


def device_ops(model, **options):
    plan = tensorlift.plan(model, **options)
    stages = [s for s in plan.signatures[0].stages if s.placement == "device"]
    return [sorted(op.op for op in stage.ops) for stage in stages], plan.notes


@pytest.mark.parametrize("target", ["cpu", "tpu-v5e"])
def test_the_planner_honours_a_stage_that_it_would_not_have_made(tmp_path, target):
    def light(x):
        return tf.function(tf.sin)(x) + 1

    plain = export(tmp_path / "plain", lambda x: {"y": light(x)}, spec(None, 2))
    model = export(tmp_path / "m", lambda x: {"y": tensorlift.stage(light)(x)}, spec(None, 2))
    stages = [["AddV2", "Sin"]]
    assert [device_ops(path, target=target)[0] for path in (plain, model)] == [[], stages]
    again = tf.saved_model.load(str(model))
    tf.saved_model.save(again, str(tmp_path / "again"), again.signatures)
    assert device_ops(tmp_path / "again", target=target)[0] == stages


def test_a_stage_is_kept_in_one_piece(tmp_path):
    @tensorlift.stage
    def both(early, late):
        return tf.cos(early @ W), tf.sin(late @ W)

    def serve(x):
        first, second = both(x, tf.debugging.check_numerics(x @ W.T, "x"))
        return {"first": first, "second": second}

    stages, notes = device_ops(export(tmp_path / "m", serve, spec(None, 8)), target="gpu")
    assert [(ops.count("MatMul"), "Cos" in ops) for ops in stages] == [(1, False), (2, True)]
    assert not notes


def test_a_function_that_the_model_compiles_goes_to_the_device_with_xlas_meaning(tmp_path):
    table, kernel = tf.Variable(floats(30, 8)), tf.Variable(floats(8, 32))
    network = tf.function(lambda ids: tf.nn.relu(tf.gather(table, ids) @ kernel), jit_compile=True)
    model = export(
        tmp_path / "m",
        lambda ids: {"y": network(ids)},
        spec(None, dtype=tf.int32),
        keep=[table, kernel],
    )
    report = for_tpu(model)
    assert lowerings(report)[0].passes == ("precision", "batching")
    assert assert_behave_alike(model, report.destination, [{"ids": [3, 99]}], tolerance=2e-2)
    assert runs_program(report.destination, ids=[3, 99])


def test_or_the_op_that_prevents_it_is_named(tmp_path):
    @tensorlift.stage
    def network(x):
        return tf.unique((x @ W)[:, 0])[0]

    model = export(tmp_path / "m", lambda x: {"y": network(x)}, spec(None, 8))
    note = device_ops(model, target="tpu-v5e")[1][0]
    assert note.startswith("The stage network of serving_default is not whole: Unique")
    with pytest.raises(tensorlift.PlacementError, match="Unique"):
        for_tpu(model, strict=True)
