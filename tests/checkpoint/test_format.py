"""We read what TensorFlow writes, and it reads what we write."""

import io
import itertools
import math
import tempfile
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from checkpoint.making import VALUE, keras_model, write
from helpers import PUBLIC_DATA, floats, needs_public_data
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.core.framework.types_pb2 import DataType

from tensorlift import InputError, checkpoint
from tensorlift.checkpoint import _reader, _types

TENSORS = {
    "matrix": floats(3, 4),
    "columns": floats(4, 3).T,
    "scalar": np.int64(7),
    "empty": np.zeros((0, 2), np.float64),
    "flags": np.array([True, False]),
    "half": floats(5).astype(ml_dtypes.bfloat16),
    "words": np.array([b"a", b"bcd", b"", b"\0" * 300], object).reshape(2, 2),
    **{f"scope/{'long' * 50}/{index}": np.int32(index) for index in range(1500)},
}
NUMBERS = [name for name in _types.SIZES if _types.NUMBERS[name] in DataType.values()]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=40)


def assert_reads_as_tensorflow_does(path):
    ours = checkpoint.open(path)
    theirs = tf.train.load_checkpoint(ours.prefix)
    assert set(ours) == set(theirs.get_variable_to_shape_map())
    for name in ours:
        expected = np.array(theirs.get_tensor(name), object if ours[name].dtype == object else None)
        np.testing.assert_array_equal(ours[name], expected, strict=True)
    return ours


def test_tensorflow_reads_what_we_write(tmp_path):
    stored = assert_reads_as_tensorflow_does(write(tmp_path / "ckpt", TENSORS))
    for name, value in TENSORS.items():
        np.testing.assert_array_equal(stored[name], value, strict=True)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_type_in_both_directions(tmp_path, dtype):
    kind = tf.as_dtype(_types.NUMBERS[dtype])
    value = np.array([[1, 0, 1]]).astype(_types.to_numpy(dtype))
    tensor = tf.constant(value.astype(kind.as_numpy_dtype), kind)
    names = {"tensor_names": ["x"], "shape_and_slices": [""]}
    tf.raw_ops.SaveV2(prefix=f"{tmp_path}/theirs", tensors=[tensor], **names)
    stored = checkpoint.open(tmp_path / "theirs")
    assert stored.info("x") == checkpoint.TensorInfo(kind.name, (1, 3))
    np.testing.assert_array_equal(stored["x"], value, strict=True)
    with checkpoint.create(tmp_path / "ours") as writer:
        writer.add_chunks("x", stored.info("x"), stored.chunks("x"))
    (restored,) = tf.raw_ops.RestoreV2(prefix=f"{tmp_path}/ours", dtypes=[kind], **names)
    assert restored.numpy().tobytes() == value.tobytes()
    mean = checkpoint.average([tmp_path / "ours", stored.prefix], tmp_path / "mean").destination
    assert checkpoint.diff(mean, stored.prefix).equal
    assert checkpoint.verify(mean).passed
    assert checkpoint.show(mean).tensors[0].zeros == 1
    checkpoint.export(mean, tmp_path / "x.npz")
    with np.load(tmp_path / "x.npz") as exported:
        assert exported["x"].tolist() == [[1, 0, 1]]


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    count = math.prod(shape)
    dtype = draw(st.sampled_from(["string", "float32", "bfloat16", "int64", "uint8", "complex64"]))
    if dtype == "string":
        items = draw(st.lists(st.binary(max_size=200), min_size=count, max_size=count))
        return np.fromiter(items, object, count).reshape(shape)
    size = count * _types.SIZES[dtype]
    data = draw(st.binary(min_size=size, max_size=size))
    return np.frombuffer(data, _types.to_numpy(dtype)).reshape(shape)


def bits(array):
    return array.shape, array.dtype, array.tolist() if array.dtype == object else array.tobytes()


@SEEDED
@given(st.dictionaries(st.text("ab/é _", min_size=1), arrays(), min_size=1, max_size=6))
def test_any_tensors_survive_writing_renaming_and_stripping(tensors):
    with tempfile.TemporaryDirectory() as folder:
        write(f"{folder}/a/ckpt", {f"old/{name}x": value for name, value in tensors.items()})
        checkpoint.rename(f"{folder}/a", f"{folder}/b", regexes={"^old": "new", "/": "-"})
        checkpoint.strip(f"{folder}/b", f"{folder}/c")
        ours, theirs = checkpoint.open(f"{folder}/c"), tf.train.load_checkpoint(f"{folder}/c")
        assert len(ours) == len(tensors)
        for name, value in tensors.items():
            key = f"new/{name}x".replace("/", "-")
            assert bits(ours[key]) == bits(value)
            assert bits(np.array(theirs.get_tensor(key), value.dtype)) == bits(value)


@SEEDED
@given(st.data())
def test_a_tensor_streams_in_order_however_it_was_sliced(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    value = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    value = value.astype(bytes).astype(object) if data.draw(st.booleans()) else value
    regions = [[]]
    for size in shape:
        cuts = sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))})
        spans = [(low, high - low) for low, high in itertools.pairwise(cuts)]
        regions = [[*region, span] for region in regions for span in spans]
    regions = data.draw(st.permutations(regions))
    specs = [" ".join(map(str, shape)) + " " + ":".join(f"{a},{n}" for a, n in r) for r in regions]
    parts = [value[tuple(slice(a, a + n) for a, n in region)] for region in regions]
    limit, boxes = data.draw(st.integers(1, 30)), _reader._boxes
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        names = ["x"] * len(parts)
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/c", tensor_names=names, shape_and_slices=specs, tensors=parts
        )
        patch.setattr(_reader, "_boxes", lambda region, _: boxes(region, limit))
        stored = checkpoint.open(f"{folder}/c")
        blocks = list(stored.blocks("x"))
        assert max(map(len, blocks)) <= limit
        assert np.concatenate(blocks).tolist() == value.reshape(-1).tolist()
        inner = [(size // 2, size - size // 2) for size in shape]
        expected = value[tuple(slice(start, None) for start, _ in inner)]
        assert stored.read("x", inner).tolist() == expected.tolist()
        renamed = checkpoint.rename(f"{folder}/c", f"{folder}/out", scopes={"x": "y"}).destination
        if value.dtype != object:  # TensorFlow cannot join slices of strings.
            assert tf.train.load_variable(renamed, "y").tolist() == value.tolist()


def test_shards_that_cut_a_variable(tmp_path):
    value = floats(20_000, 3)
    policy = tf.train.experimental.MaxShardSizePolicy(100_000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(w=tf.Variable(value)).write(str(tmp_path / "ckpt"), options)
    assert len(list(tmp_path.glob("*.data-*"))) > 2
    stored = assert_reads_as_tensorflow_does(tmp_path)
    assert b"".join(stored.chunks(f"w{VALUE}")) == value.tobytes()
    with pytest.raises(InputError, match="no part of"):
        stored.read(f"w{VALUE}", [(19_999, 2), (0, 3)])


def test_an_iterator_is_carried_as_checked_bytes(tmp_path):
    iterator = iter(tf.data.Dataset.range(5))
    next(iterator)
    tf.train.Checkpoint(data=iterator).write(str(tmp_path / "ckpt"))
    assert b"Iterator" in b"".join(checkpoint.open(tmp_path)["data/.ATTRIBUTES/ITERATOR_STATE"])
    assert checkpoint.verify(tmp_path).passed


def test_v1_files_with_shards_and_slices(tmp_path):
    table = floats(4, 2)
    tensors = {
        "half": np.float16([1.5, -2]),
        "words": np.array([b"a", b"\0"], object),
        "bytes": np.int8([-3]),
        "wide": np.int64([1 << 60]),
        "flags": np.array([True]),
        "complex": np.complex64([1j]),
        "double": np.float64(0.1),
    }
    for shard, more in enumerate([tensors, {}]):
        tf.raw_ops.SaveSlices(
            filename=f"{tmp_path}/model.ckpt-0000{shard}-of-00002",
            tensor_names=["table", *more],
            shapes_and_slices=[f"4 2 -:{shard},1", *[""] * len(more)],
            data=[table[:, shard : shard + 1], *more.values()],
        )
    for path in (tmp_path, tmp_path / "model.ckpt", tmp_path / "model.ckpt-00001-of-00002"):
        stored = checkpoint.open(path)
        assert stored.format == "v1"
        for name, value in {**tensors, "table": table}.items():
            np.testing.assert_array_equal(stored[name], value, strict=True)
    with pytest.raises(InputError, match="V1 checkpoint, which can only be listed"):
        checkpoint.backup(tmp_path, tmp_path / "backup")
    (tmp_path / "model.ckpt-00001-of-00002").unlink()
    with pytest.raises(checkpoint.CheckpointError, match="1 of its 2 files"):
        checkpoint.open(tmp_path / "model.ckpt")


def test_keras_files(tmp_path):
    model = keras_model(0)
    kernel = model.layers[0].kernel.numpy()
    model.save(tmp_path / "m.keras")
    model.save(tmp_path / "m.h5")
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as plain,
        zipfile.ZipFile(tmp_path / "packed.keras", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        packed.writestr("model.weights.h5", plain.read("model.weights.h5"))
    for file, name in [
        ("m.keras", "layers/dense/vars/0"),
        ("packed.keras", "layers/dense/vars/0"),
        ("m.h5", "model_weights/first/net/first/kernel"),
    ]:
        with checkpoint.open(tmp_path / file) as stored:
            assert (stored.format, len(stored)) == ("keras", len(model.weights))
            np.testing.assert_array_equal(stored[name], kernel, strict=True)


def test_hdf5_of_any_layout_is_read_in_blocks(tmp_path):
    large = np.arange(3 * 700_000, dtype=">i4").reshape(3, -1)
    half = floats(4).astype(ml_dtypes.bfloat16)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["large"], file["scalar"], file["text"], file["half"] = large, 2.5, "é", half.view("V2")
    with checkpoint.open(tmp_path) as stored:
        assert len(list(stored.blocks("large"))) == 3
        np.testing.assert_array_equal(stored["large"], large)
        np.testing.assert_array_equal(stored["half"], half, strict=True)
        assert (stored["scalar"].item(), stored["text"].item()) == (2.5, "é".encode())


def test_a_failed_write_leaves_no_checkpoint_and_an_old_one_is_not_replaced(tmp_path):
    for tensors, message in [({"a": 1, "": 2}, "empty"), ({"a": [None]}, "neither bytes")]:
        with pytest.raises(InputError, match=message):
            write(tmp_path / "ckpt", tensors)
    assert not list(tmp_path.iterdir())
    write(tmp_path / "ckpt", {"a": [b"ends in\0"]})
    with pytest.raises(FileExistsError):
        write(tmp_path / "ckpt", {"a": 2})
    assert checkpoint.open(tmp_path)["a"].tolist() == [b"ends in\0"]


REAL = PUBLIC_DATA / "checkpoints"


@needs_public_data
def test_every_real_checkpoint_and_saved_model():
    indexes = [path for path in PUBLIC_DATA.rglob("*.index") if "missing_shard" not in str(path)]
    assert len(indexes) > 20
    for path in [*indexes, REAL / "v1_sharded_name", REAL / "v1_stale_absolute_path"]:
        assert assert_reads_as_tensorflow_does(path)
        assert checkpoint.verify(path, finite=False).problems == ()


@needs_public_data
def test_real_keras_files():
    (old,), (new,) = REAL.glob("keras2_h5/*"), REAL.glob("keras_zip/*")
    with zipfile.ZipFile(new) as archive:
        inside = io.BytesIO(archive.read("model.weights.h5"))
    for path, source in [(old, old), (new, inside)]:
        with checkpoint.open(path.parent) as ours, h5py.File(source) as theirs:
            assert len(ours) in (4, 6)
            for name, value in ours.items():
                np.testing.assert_array_equal(value, theirs[name][()], strict=True)


@needs_public_data
def test_a_real_checkpoint_with_a_missing_shard_lists_and_fails_to_read():
    stored = checkpoint.open(REAL / "tf1_bf16_missing_shard")
    listed = {name: list(stored.info(name).shape) for name in stored}
    assert listed == dict(tf.train.list_variables(stored.prefix))
    with pytest.raises(checkpoint.CheckpointError, match="00001-of-00002 is missing"):
        stored["shared/embedding"]
