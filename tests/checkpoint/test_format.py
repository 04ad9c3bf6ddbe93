import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from helpers import PUBLIC_DATA, floats, needs_public_data, v1

from tensorlift import checkpoint

TENSORS = {
    "matrix": floats(3, 4),
    "columns": floats(4, 3).T,
    "scalar": np.int64(7),
    "empty": np.zeros((0, 2), np.float64),
    "flags": np.array([True, False]),
    "half": floats(5).astype(ml_dtypes.bfloat16),
    "words": np.array([b"a", b"bcd", b"", b"\0" * 300], object).reshape(2, 2),
    **{f"scope/{'long' * 50}/{index}": np.int32(index) for index in range(3000)},
}


def write(prefix, tensors):
    with checkpoint.create(prefix) as writer:
        for name, value in tensors.items():
            writer.add(name, value)
    return str(prefix)


def assert_reads_as_tensorflow_does(prefix):
    ours, theirs = checkpoint.open(prefix), tf.train.load_checkpoint(str(prefix))
    assert set(ours) == set(theirs.get_variable_to_shape_map())
    for name in ours:
        np.testing.assert_array_equal(
            ours[name], np.array(theirs.get_tensor(name), ours[name].dtype)
        )
    return ours


def test_tensorflow_reads_what_we_write(tmp_path):
    stored = assert_reads_as_tensorflow_does(write(tmp_path / "ckpt", TENSORS))
    for name, value in TENSORS.items():
        np.testing.assert_array_equal(stored[name], value, strict=True)


def test_partitioned_variables_are_read_whole_or_in_part(tmp_path):
    value = floats(20_000, 3)
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable(
            "w", initializer=tf.constant(value), partitioner=v1.fixed_size_partitioner(3)
        )
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "ckpt"))
    stored = assert_reads_as_tensorflow_does(tmp_path / "ckpt")
    np.testing.assert_array_equal(stored.read("w", [(6000, 9000), (1, 2)]), value[6000:15_000, 1:])
    assert b"".join(stored.chunks("w")) == value.tobytes()


@pytest.mark.parametrize("name", ["matrix", "words"])
@pytest.mark.parametrize("file", ["ckpt.index", "ckpt.data-00000-of-00001"])
def test_any_changed_or_missing_byte_is_noticed(tmp_path, file, name):
    prefix = write(tmp_path / "ckpt", {name: TENSORS[name]})
    whole = (tmp_path / file).read_bytes()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 0x81]) + whole[position + 1 :]
        for damaged in (flipped, whole[:position]):
            (tmp_path / file).write_bytes(damaged)
            try:
                value = checkpoint.open(prefix)[name]
            except checkpoint.CheckpointError:
                continue
            assert file == "ckpt.index"  # Its padding and its empty meta block are never read.
            np.testing.assert_array_equal(value, TENSORS[name])


def test_a_failed_write_leaves_no_checkpoint_and_an_old_one_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="empty"):
        write(tmp_path / "ckpt", {"a": 1, "": 2})
    assert not list(tmp_path.iterdir())
    write(tmp_path / "ckpt", {"a": 1})
    with pytest.raises(FileExistsError):
        write(tmp_path / "ckpt", {"a": 2})


@needs_public_data
@pytest.mark.parametrize(
    "prefix",
    [
        "tf1_two_shards_adam/model.ckpt-1",
        "tf1_three_steps/model.ckpt-1000",
        "tf1_windows_path/model.tflearn",
        "tf2_two_shards_slots/ckpt",
        "tf2_sonnet_snappy/checkpoint-1",
    ],
)
def test_real_checkpoints(prefix):
    assert assert_reads_as_tensorflow_does(PUBLIC_DATA / "checkpoints" / prefix)
