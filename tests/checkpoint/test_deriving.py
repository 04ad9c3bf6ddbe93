"""Strip, average and export."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import tensorflow as tf
from checkpoint.making import (
    files,
    judged,
    keras_model,
    layer,
    module,
    numbered,
    state,
    train_v1,
    weights,
    with_adam,
    write,
)
from helpers import PUBLIC_DATA, floats, needs_public_data

from tensorlift import InputError, checkpoint


def data_size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.data-*"))


def test_strip_really_drops_the_bytes_and_keeps_slices(tmp_path):
    train_v1(save=tmp_path / "run/ckpt")
    result = checkpoint.strip(tmp_path / "run", tmp_path / "out")
    full = judged(tmp_path / "run")
    assert judged(tmp_path / "out") == {
        n: full[n] for n in ("global_step", "old/bias", "old/table")
    }
    assert data_size(tmp_path / "out") == result.bytes == 8 + 4 * 16
    assert data_size(tmp_path / "run") == result.bytes + result.dropped_bytes


def test_what_only_looks_like_optimizer_state_stays(tmp_path):
    kept = ["attention/v", "w", "w/v", "w/ExponentialMovingAverage", "Adam/kernel", "x/momentum"]
    gone = ["w/Momentum", "w/adam_m", "t/Adam/w/m", "t/Adam/iter", "t/beta1_power_1", "w_slot_vr"]
    source = numbered(tmp_path / "ckpt", *kept, *gone)
    assert checkpoint.strip(source, tmp_path / "out", dry_run=True).dropped == tuple(sorted(gone))
    assert not (tmp_path / "out").exists()
    only = checkpoint.strip(source, tmp_path / "out", drop="x", keep_optimizer=True)
    assert only.dropped == ("x/momentum",)


def test_a_stripped_object_graph_is_consumed_without_its_optimizer(tmp_path):
    old, new = layer(0), layer()
    tf.train.Checkpoint(opt=old, anything=with_adam(old)).save(f"{tmp_path}/ckpt")
    result = checkpoint.strip(tmp_path, tmp_path / "out")
    tf.train.Checkpoint(opt=new).restore(result.destination).assert_consumed()
    assert state(None, new) == state(None, old)


def test_keras_weights_that_are_keyed_under_the_optimizer_stay(tmp_path):
    old, new = keras_model(0, compiled=True), keras_model(1)
    tf.train.Checkpoint(model=old).save(f"{tmp_path}/a/ckpt")
    result = checkpoint.strip(tmp_path / "a", tmp_path / "out")
    assert len(result.dropped) == len(old.optimizer.variables)
    assert not [name for name in checkpoint.open(result.destination) if "optimizer" in name]
    tf.train.Checkpoint(model=new).restore(result.destination).assert_consumed()
    assert weights(new) == weights(old)
    dropped = checkpoint.rename(tmp_path / "a", drop="model/optimizer", dry_run=True).dropped
    assert dropped == result.dropped
    # Here the optimizer is the only way to the weights.
    tf.train.Checkpoint(optimizer=old.optimizer).write(f"{tmp_path}/b/ckpt")
    alone = checkpoint.strip(tmp_path / "b", tmp_path / "alone")
    assert alone.tensors == len(old.trainable_variables)


@needs_public_data
@pytest.mark.parametrize(
    ("folder", "scope"),
    [
        ("tf1_two_shards_adam", "training/"),
        ("tf1_three_steps", "training/"),
        ("tf2_two_shards_slots", "optimizer/"),
    ],
)
def test_strip_real_checkpoints(tmp_path, folder, scope):
    source = PUBLIC_DATA / "checkpoints" / folder
    full, graph = judged(checkpoint.open(source).prefix), "_CHECKPOINTABLE_OBJECT_GRAPH"
    left = judged(checkpoint.strip(source, tmp_path).destination)
    assert left | {graph: 0} == {n: v for n, v in full.items() if scope not in n} | {graph: 0}


@pytest.mark.parametrize(
    "action", [checkpoint.strip, lambda *paths: checkpoint.export(paths[0], f"{paths[1]}/x.npz")]
)
def test_damage_is_not_passed_on(tmp_path, action):
    source = numbered(tmp_path / "ckpt", "w")
    (tmp_path / "ckpt.data-00000-of-00001").write_bytes(b"oops")
    with pytest.raises(checkpoint.CheckpointError, match="checksum"):
        action(source, tmp_path / "out")
    assert files(tmp_path / "out") == {}


def test_an_average_restores_and_has_the_last_step(tmp_path):
    parts = module(w=tf.Variable([0.0, 0.1]), half=tf.Variable(0.0, dtype=tf.float16))
    root = tf.train.Checkpoint(net=parts)
    for step in range(1, 12):
        parts.w.assign([step, 0.1])
        parts.half.assign(60_000 + 32 * step)  # Their sum is beyond float16.
        root.save(f"{tmp_path}/ckpt")
    result = checkpoint.average(tmp_path, tmp_path / "out", last=3)
    assert result.sources == tuple(f"{tmp_path}/ckpt-{step}" for step in (9, 10, 11))
    root.save_counter.assign(0)
    root.restore(tf.train.latest_checkpoint(f"{tmp_path}/out")).assert_consumed()
    assert parts.w.numpy().tolist() == np.float32([10, 0.1]).tolist()
    assert (float(parts.half), int(root.save_counter)) == (60_320, 11)


def test_an_average_of_partitioned_variables_restores_into_them(tmp_path):
    first, second = (train_v1(save=tmp_path / name / "ckpt") for name in "ab")
    result = checkpoint.average([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    for name, value in train_v1(restore=result.destination).items():
        np.testing.assert_allclose(value, np.add(first[name], second[name]) / 2, rtol=1e-6)


def test_only_like_checkpoints_are_averaged(tmp_path):
    first = write(tmp_path / "a-1", {"w": floats(2)})
    for sources, options, message in [
        ([first, write(tmp_path / "b", {"w": floats(1)})], {}, "shape of 'w' differs"),
        ([first, write(tmp_path / "c", {"k": floats(2)})], {}, "only .*c has 'k'"),
        (first, {}, "two checkpoints or more"),
        (first, {"last": 2}, "has 1 checkpoints"),
    ]:
        with pytest.raises(InputError, match=message):
            checkpoint.average(sources, tmp_path / "out", **options)


PLAIN = {
    "a/w": floats(2, 3),
    "odd": np.uint8([1, 2, 3]),
    "step": np.int64(7),
    "none": np.zeros((0, 2)),
}
SPECIAL = {
    "half": floats(3).astype(ml_dtypes.bfloat16),
    "small": np.array([-8, 7], ml_dtypes.int4),
    "words": [b"a", b"bcd"],
    "zeros": [b"a\0"],
}


def test_export_to_safetensors(tmp_path):
    source, path = write(tmp_path / "ckpt", PLAIN | SPECIAL), tmp_path / "out.safetensors"
    assert checkpoint.export(source, path).dropped == ("words", "zeros")
    found = dict(safetensors.deserialize(path.read_bytes()))
    assert (found["half"]["dtype"], found["half"]["data"]) == ("BF16", SPECIAL["half"].tobytes())
    with pytest.raises(InputError, match="--overwrite"):
        checkpoint.export(source, path)
    checkpoint.export(source, path, exclude="half", overwrite=True)
    found = safetensors.numpy.load_file(path)
    assert found.keys() == {*PLAIN, "small"}
    for name, value in (PLAIN | {"small": np.int8([-8, 7])}).items():
        np.testing.assert_array_equal(found[name], value, strict=True)


def test_export_to_npz_needs_no_pickle_and_changes_no_value(tmp_path):
    result = checkpoint.export(write(tmp_path / "ckpt", PLAIN | SPECIAL), tmp_path / "out.npz")
    assert result.dropped == ("zeros",)
    assert "bfloat16 is stored as float32." in result.notes
    with np.load(tmp_path / "out.npz") as found:
        for name, value in PLAIN.items():
            np.testing.assert_array_equal(found[name], value, strict=True)
        for name in ("half", "small", "words"):
            assert found[name].tolist() == np.asarray(SPECIAL[name]).tolist()
    with pytest.raises(InputError, match="neither"):
        checkpoint.export(tmp_path, tmp_path / "out.pt")


def test_no_command_holds_a_whole_tensor(tmp_path):
    """The benchmark measures the memory of whole processes, on a tensor of 2 GiB."""
    size = 96 << 20
    with checkpoint.create(source := tmp_path / "ckpt") as writer:
        info = checkpoint.TensorInfo("float64", (2, size // 16))
        writer.add_chunks("w", info, [bytes(size // 96)] * 96)
    tracemalloc.start()
    try:
        checkpoint.show(source)
        checkpoint.verify(source)
        checkpoint.diff(source, checkpoint.strip(source, tmp_path / "a").destination)
        checkpoint.average([source, source], tmp_path / "b")
        checkpoint.export(source, tmp_path / "c.safetensors")
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()
