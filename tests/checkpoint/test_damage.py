"""Damaged and hostile files give a clear error, and take little time and memory over it."""

import struct
import tracemalloc

import h5py
import numpy as np
import pytest
import tensorflow as tf
from checkpoint.making import write
from helpers import floats

from tensorlift import checkpoint
from tensorlift.checkpoint import CheckpointError, _objects, _table
from tensorlift.checkpoint._format import (
    OBJECT_GRAPH,
    Entry,
    Header,
    extend_crc,
    mask,
    slice_key,
    varint,
)
from tensorlift.checkpoint._index import Index

HEADER = Header(num_shards=1).SerializeToString()


@pytest.mark.parametrize("value", [floats(3), np.array([b"a", b"", b"bcd"], object)])
@pytest.mark.parametrize("file", ["ckpt.index", "ckpt.data-00000-of-00001"])
def test_any_changed_or_missing_byte_is_noticed(tmp_path, file, value):
    prefix = write(tmp_path / "ckpt", {"x": value})
    whole = (tmp_path / file).read_bytes()
    for position in range(len(whole)):
        flipped = whole[:position] + bytes([whole[position] ^ 0x81]) + whole[position + 1 :]
        for damaged in (flipped, whole[:position]):
            (tmp_path / file).write_bytes(damaged)
            try:
                found = checkpoint.open(prefix)["x"]
            except CheckpointError:
                assert file == "ckpt.index" or not checkpoint.verify(prefix, finite=False).passed
                continue
            assert file == "ckpt.index"  # Its padding and its empty meta block are never read.
            np.testing.assert_array_equal(found, value)


def table(block, kind=0, repeats=1):
    """An index with true crcs around any block."""

    def sealed(contents, kind):
        contents += bytes([kind])
        return contents + struct.pack("<I", mask(extend_crc(0, contents)))

    handles = [(bytes([255, n]), varint(0) + varint(len(block))) for n in range(repeats)]
    index = _table._build_block(handles, 1)
    footer = b"\0\0" + varint(len(block) + 5) + varint(len(index))
    return sealed(block, kind) + sealed(index, 0) + footer.ljust(40, b"\0") + _table.MAGIC


def block(*pairs):
    return _table._build_block([(b"", HEADER), *pairs], 16)


def entry(dtype=1, shape=(1,), slices=(), **fields):
    slices = [{"extent": [bytes([8, start, 16, length])]} for start, length in slices]
    dims = {"dim": [{"size": size} for size in shape]}
    return Entry(dtype=dtype, shape=dims, slices=slices, **{"size": 0 if slices else 4, **fields})


def index(**entries):
    return Index(1, {name.encode(): value for name, value in entries.items()}).serialize()


def sliced(shape, *pieces):
    crc = mask(extend_crc(0, bytes(4)))
    rows = {slice_key(b"x", [span]): entry(offset=at, crc32c=crc) for span, at in pieces}
    return Index(1, {b"x": entry(shape=shape, slices=[s for s, _ in pieces]), **rows}).serialize()


def growing_keys():
    rows = (varint(size * 50) + b"\x32\0" + b"k" * 50 for size in range(5000))
    return table(block()[:-8] + b"".join(rows) + struct.pack("<2I", 0, 1))


HOSTILE = {
    "snappy that claims 4 GiB": (lambda: table(varint(0xFFFFFFFF) + b"\0a", 1), "decompressed"),
    "an unknown compression": (lambda: table(block(), 7), "decompressed"),
    "one block many times": (lambda: table(block(), repeats=200), "blocks overlap"),
    "keys that grow": (growing_keys, "unfolds"),
    "keys out of order": (lambda: table(block((b"b", b""), (b"a", b""))), "out of order"),
    "no header": (lambda: _table.build({b"x": HEADER}), "header"),
    "big-endian": (lambda: _table.build({b"": HEADER + b"\x10\1"}), "little-endian"),
    "no proto": (lambda: table(block((b"x", b"\xff"))), "malformed"),
    "a negative size": (lambda: index(x=entry(shape=(-1, -1))), "impossible shape"),
    "a vast shape": (lambda: index(x=entry(shape=(1 << 40,))), "does not match"),
    "vast and empty": (lambda: index(x=entry(shape=(0, 1 << 62, 9), size=0)), "NumPy cannot"),
    "vast strings": (lambda: index(x=entry(7, (1 << 40,))), "does not match"),
    "vast bytes": (lambda: index(x=entry(shape=(1 << 40,), size=1 << 42)), "truncated"),
    "a negative offset": (lambda: index(x=entry(offset=-4)), "outside its files"),
    "another shard": (lambda: index(x=entry(shard_id=1)), "outside its files"),
    "overlap": (lambda: index(x=entry(), y=entry(offset=1)), "tensors overlap"),
    "an unknown type": (lambda: index(x=entry(99)), "type 99"),
    "no slice": (lambda: index(x=entry(slices=[(0, 255)])), "slice is malformed"),
    "a lost slice": (lambda: index(x=entry(slices=[(0, 1)])), "slices is missing"),
    "a slice outside": (lambda: sliced((1,), ((5, 1), 0)), "outside its tensor"),
    "too few slices": (lambda: sliced((1 << 40,), ((0, 1), 0)), "do not cover"),
    "slices that share": (lambda: sliced((2,), ((0, 1), 0), ((1, 1), 0)), "same bytes"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_index(tmp_path, case):
    make, message = HOSTILE[case]
    (tmp_path / "ckpt.index").write_bytes(data := make())
    (tmp_path / "ckpt.data-00000-of-00001").write_bytes(bytes(16))
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message):
            dict(checkpoint.open(tmp_path / "ckpt"))
        assert tracemalloc.get_traced_memory()[1] < (2 << 20) + 300 * len(data)
    finally:
        tracemalloc.stop()


def chain(length):
    return [{"children": [{"node_id": n + 1, "local_name": "a"}]} for n in range(length)] + [{}]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (b"\xff", "malformed"),
        (chain(1)[:1], "leads nowhere"),
        (chain(3000), "nested beyond reason"),
        ([b"two", b"strings"], "not one string"),
    ],
)
def test_a_hostile_object_graph(tmp_path, graph, message):
    if isinstance(graph[0], dict):
        graph = _objects._Graph(nodes=graph).SerializeToString()
    write(tmp_path / "ckpt", {OBJECT_GRAPH: graph, "a/.ATTRIBUTES/x": 1})
    with pytest.raises(CheckpointError, match=message):
        checkpoint.rename(tmp_path, scopes={"a": "b"}, dry_run=True)
    assert message in checkpoint.verify(tmp_path).problems[0].detail


def test_a_key_belongs_to_the_object_that_names_it_exactly(tmp_path):
    """Found by the fuzzer: the weight was stripped with an optimizer that claimed its path."""
    key = "w/.ATTRIBUTES/VARIABLE_VALUE"
    edges = [{"local_name": "w", "node_id": 1}, {"local_name": "optimizer", "node_id": 2}]
    claims = [{"attributes": [{"checkpoint_key": name}]} for name in (key, "w/.ATTRIBUTES/other")]
    graph = _objects._Graph(nodes=[{"children": edges}, *claims]).SerializeToString()
    write(tmp_path / "ckpt", {OBJECT_GRAPH: graph, key: 1, "stray": 2})
    assert checkpoint.strip(tmp_path, tmp_path / "out").dropped == ()


def test_a_damaged_v1_file(tmp_path):
    path = tmp_path / "model"
    tf.raw_ops.Save(filename=str(path), tensor_names=["x"], data=[floats(50)])
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match="checksum"):
        dict(checkpoint.open(path))


def test_hdf5_cannot_point_at_other_files_or_claim_what_it_lacks(tmp_path):
    (tmp_path / "secret").write_bytes(b"1234")
    with h5py.File(tmp_path / "external.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", external=[(str(tmp_path / "secret"), 0, 4)])
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("x", (1 << 40,), "f4", chunks=(16,))
        file["link"] = h5py.ExternalLink("external.h5", "x")
    (tmp_path / "cut.h5").write_bytes((tmp_path / "vast.h5").read_bytes()[:900])
    assert list(checkpoint.open(tmp_path / "vast.h5")) == ["x"]
    for name, message in [("external", "another file"), ("vast", "larger than"), ("cut", "again")]:
        with pytest.raises(CheckpointError, match=message):
            dict(checkpoint.open(tmp_path / f"{name}.h5"))
