"""List, show, verify and diff."""

import math

import numpy as np
import pytest
import tensorflow as tf
from checkpoint.making import VALUE, keras_model, layer, write
from helpers import floats

from tensorlift import InputError, checkpoint
from tensorlift.checkpoint._index import Index


@pytest.fixture
def source(tmp_path):
    tensors = {
        "enc/a/kernel": floats(3, 4),
        "enc/a/kernel/Adam": floats(3, 4, seed=1),
        "enc/b[0]/bias": np.float16([1, 2]),
        "encoder/kernel": floats(5),
        "step": np.int64(2**62 + 1),
        "words": ["é", "x" * 99],
    }
    return write(tmp_path / "ckpt", tensors)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"scopes": "enc", "exclude": "enc/a/"}, ["enc/b[0]/bias"]),
        ({"match": "*/kernel"}, ["enc/a/kernel", "encoder/kernel"]),
        ({"match": "*b[0]*"}, ["enc/b[0]/bias"]),
        ({"dtype": ["int64", "string"]}, ["step", "words"]),
    ],
)
def test_filters(source, options, names):
    assert [tensor.name for tensor in checkpoint.list(source, **options).tensors] == names


def test_sizes_by_scope_need_no_data(source, tmp_path):
    (tmp_path / "ckpt.data-00000-of-00001").unlink()
    listing = checkpoint.list(source, exclude="words", depth=2)
    assert [(s.name, s.tensors, s.elements, s.bytes) for s in listing.scopes] == [
        ("enc/a", 2, 24, 96),
        ("encoder", 1, 5, 20),
        ("", 1, 1, 8),
        ("enc/b[0]", 1, 2, 4),
    ]
    assert (listing.elements, listing.bytes) == (32, 128)
    with pytest.raises(InputError, match="Did you mean encoder"):
        checkpoint.list(source, scopes="encodr")


def test_show_takes_names_and_scopes(source):
    shown = checkpoint.show(source, ["enc/a/kernel", "enc/b[0]", "step", "words"]).tensors
    assert [tensor.name for tensor in shown] == ["enc/a/kernel", "enc/b[0]/bias", "step", "words"]
    assert shown[2].max == 2**62 + 1
    assert (shown[3].first, shown[3].mean) == (("é", "x" * 60 + "..."), None)


def test_statistics_across_blocks_are_those_of_the_finite_values(tmp_path):
    value = np.linspace(1e9, 1e9 + 1, 2_500_000)
    value[[0, 1, -1]] = np.nan, np.inf, -np.inf
    (found,) = checkpoint.show(write(tmp_path / "ckpt", {"x": value})).tensors
    finite = value[np.isfinite(value)]
    assert (found.min, found.max, found.nans, found.infinities) == (finite[0], finite[-1], 1, 2)
    assert math.isclose(found.mean, finite.mean(), rel_tol=1e-13)
    assert math.isclose(found.std, finite.std(), rel_tol=1e-6)
    assert found.first[:2] == ("nan", "inf")


def test_verify_reports_every_bad_tensor(tmp_path):
    bad = np.array([np.nan, np.inf, np.inf, 0], tf.bfloat16.as_numpy_dtype)
    write(tmp_path / "ckpt", {"a": np.int32(1), "b": bad, "c": floats(2), "d": floats(2)})
    data = tmp_path / "ckpt.data-00000-of-00001"
    data.write_bytes(b"\7" + data.read_bytes()[1:-1])
    problems = checkpoint.verify(tmp_path).problems
    assert [(p.name, p.kind) for p in problems] == [
        ("a", "damaged"),
        ("b", "not_finite"),
        ("d", "damaged"),
    ]
    assert problems[1].detail == "1 NaN, 2 infinite"
    assert len(checkpoint.verify(tmp_path, finite=False).problems) == 2


def test_verify_notices_keys_that_were_renamed_without_their_graph(tmp_path):
    tf.train.Checkpoint(old=layer(0)).write(f"{tmp_path}/ckpt")
    index = checkpoint.open(tmp_path).index
    renamed = {key.replace(b"old/w", b"new/w"): entry for key, entry in index.entries.items()}
    (tmp_path / "ckpt.index").write_bytes(Index(index.shards, renamed).serialize())
    (problem,) = checkpoint.verify(tmp_path).problems
    assert (problem.name, problem.kind) == (f"old/w{VALUE}", "unreachable")


def test_verify_checks_the_zip_of_a_keras_file(tmp_path):
    model, path = keras_model(0), tmp_path / "m.keras"
    model.save(path)
    assert checkpoint.verify(path).passed
    kernel = model.layers[0].kernel.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(kernel, bytes(len(kernel))))
    assert "CRC" in checkpoint.verify(path).problems[0].detail


def test_diff_of_names_shapes_types_and_values(tmp_path):
    same = {"nan": np.float32([np.nan, np.inf]), "empty": np.zeros(0)}
    first = {"gone": 1, "shape": [1], "type": 1, "near": [1.0, 2.0], "id": 2**62, "text": ["a"]}
    second = {
        "new": 1,
        "shape": [[1]],
        "type": 1.0,
        "near": [1.0, 2.5],
        "id": 2**62 + 1,
        "text": ["b"],
    }
    paths = write(tmp_path / "a", same | first), write(tmp_path / "b", same | second)
    found = checkpoint.diff(*paths)
    assert (found.only_in_first, found.only_in_second, found.same) == (("gone",), ("new",), 2)
    assert {change.name: (change.kind, change.detail) for change in found.changed} == {
        "id": ("values", "1 of 1 differ, by up to 1"),
        "near": ("values", "1 of 2 differ, by up to 0.5"),
        "shape": ("shape", "[1] and [1, 1]"),
        "text": ("values", "1 of 1 differ"),
        "type": ("dtype", "int64 and float64"),
    }
    assert checkpoint.diff(*paths, scopes="near", atol=0.5).equal
    assert not checkpoint.diff(*paths, scopes="near", rtol=0.1).equal
    assert not checkpoint.diff(*paths, scopes="id", atol=5).equal
    assert checkpoint.diff(*paths, scopes=["near", "id"], values=False).equal


def test_diff_across_formats(tmp_path):
    tf.raw_ops.Save(filename=f"{tmp_path}/v1", tensor_names=["x"], data=[floats(3)])
    assert checkpoint.diff(tmp_path / "v1", write(tmp_path / "v2", {"x": floats(3)})).equal
    checkpoint.export(tmp_path / "v1", tmp_path / "x.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npz")["x"], floats(3))
