"""Fuzz the checkpoint parsers with atheris. It is no part of CI.

    pip install atheris
    python fuzz/checkpoints.py -max_total_time=600 -timeout=5 -rss_limit_mb=512

A mutated file nearly always fails its first crc. So the first byte of an input says what the rest
is, and the harness puts true crcs around it. Only `InputError` may come out, and a renamed object
graph must be one that verifies. Each finding belongs in tests/checkpoint/test_damage.py.
"""

import contextlib
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import cramjam
import numpy as np

with atheris.instrument_imports(include=["tensorlift"]):
    from tensorlift import InputError, checkpoint
    from tensorlift.checkpoint import _format, _objects, _table
    from tensorlift.checkpoint._index import Index

    for public_name in checkpoint.__all__:
        getattr(checkpoint, public_name)

FILE, BLOCK, SNAPPY, V1, GRAPH, STATE, DATA = KINDS = range(7)
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
RULES = [
    {"scopes": {"a": "x/y"}},
    {"scopes": {"a": "b"}},
    {"scopes": {"a": "", "o": "a"}},
    {"scopes": {"": "a"}, "drop": "b"},
    {"scopes": {"a/w": "b/k"}, "keep_old": True},
    {"regexes": {"w$": "k", "^o/": "p/"}},
]
KEYS = ["a/w", "b/v", "o/t", "a/w/.OPTIMIZER_SLOT/o/m"]


def sealed(block, compression=0):
    """A table of one block."""

    def seal(contents, kind):
        contents += bytes([kind])
        return contents + struct.pack("<I", _format.mask(_format.extend_crc(0, contents)))

    index = _table._build_block([(b"\xff", b"\0" + _format.varint(len(block)))], 1)
    footer = b"\0\0" + _format.varint(len(block) + 5) + _format.varint(len(index))
    return seal(block, compression) + seal(index, 0) + footer.ljust(40, b"\0") + _table.MAGIC


def write(prefix, tensors):
    for file in prefix.parent.glob(f"{prefix.name}.*"):
        file.unlink()
    with checkpoint.create(prefix) as writer:
        for name, value in tensors.items():
            writer.add(name, value)


def sample(folder):
    """A small checkpoint with numbers, strings and slices. Returns its index and its data."""
    write(folder / "sample", {"n": np.float32([1, 2]), "s": [b"a", b"bcd"], "x": np.int8([3])})
    entries = dict(checkpoint.open(folder / "sample").index.entries)
    entries[_format.slice_key(b"x", [(0, 1)])] = entries[b"x"]
    slices = [{"extent": [b"\x10\1"]}]
    entries[b"x"] = _format.Entry(dtype=6, shape={"dim": [{"size": 1}]}, slices=slices)
    return Index(1, entries).serialize(), (folder / "sample.data-00000-of-00001").read_bytes()


def seeds(index, data):
    block = _table._build_block(list(_table.parse(index)), 16)
    tensor = {
        "name": b"x",
        "dtype": 3,
        "shape": {"dim": [{"size": 2}]},
        "slices": [{"extent": [b""]}],
    }
    rows = {
        b"": _format.V1Record(meta={"tensor": [tensor]}),
        _format.slice_key(b"x", [(0, -1)]): _format.V1Record(data={"values": {"integers": [1, 2]}}),
    }

    def edges(**children):
        return {"children": [{"local_name": name, "node_id": n} for name, n in children.items()]}

    nodes = [edges(a=1, b=2, o=3, c=1), edges(w=4), edges(v=5), edges(t=6)]
    nodes[3]["slot_variables"] = [{"variable": 4, "name": "m", "slot": 7}]
    nodes += [{"attributes": [{"checkpoint_key": key + VALUE}]} for key in KEYS]
    return {
        FILE: index,
        BLOCK: block,
        SNAPPY: bytes(cramjam.snappy.compress_raw(block)),
        V1: _table._build_block([(k, row.SerializeToString()) for k, row in rows.items()], 16),
        GRAPH: _objects._Graph(nodes=nodes).SerializeToString(),
        STATE: b'model_checkpoint_path: "C:\\\\a/ckpt"\nall_model_checkpoint_paths: "ckpt"\n',
        DATA: data,
    }


def exercise(path):
    with contextlib.suppress(InputError):
        stored = checkpoint.open(path)
        for name in stored:
            with contextlib.suppress(InputError):
                stored[name]
        checkpoint.verify(path)
        checkpoint.list(path)
        checkpoint.show(path)
        checkpoint.rename(path, scopes={"": "x"}, dry_run=True)


def exercise_graph(folder, graph):
    tensors = {key + VALUE: number for number, key in enumerate(KEYS)}
    write(folder / "objects", {_format.OBJECT_GRAPH: graph, **tensors})
    was_sound = checkpoint.verify(folder / "objects").passed
    for rules in [*RULES, None]:
        with contextlib.suppress(InputError):
            if rules:
                checkpoint.rename(folder / "objects", folder / "out", overwrite=True, **rules)
            else:
                checkpoint.strip(folder / "objects", folder / "out", overwrite=True)
            problems = checkpoint.verify(folder / "out").problems
            assert not (was_sound and problems), (rules, problems)


def main(folder):
    index, data = sample(folder)
    run = folder / "run"
    run.mkdir()

    def test_one_input(given):
        kind, rest = given[0] % len(KINDS) if given else FILE, given[1:]
        if kind == GRAPH:
            exercise_graph(folder, rest)
        elif kind == V1:
            (folder / "v1").write_bytes(sealed(rest))
            exercise(folder / "v1")
        else:
            indexes = {FILE: rest, BLOCK: sealed(rest), SNAPPY: sealed(rest, 1)}
            (run / "ckpt.index").write_bytes(indexes.get(kind, index))
            (run / "ckpt.data-00000-of-00001").write_bytes(rest if kind == DATA else data)
            (run / "checkpoint").write_bytes(rest if kind == STATE else b"")
            exercise(run if kind == STATE else run / "ckpt")

    (corpus := folder / "corpus").mkdir()
    for kind, seed in seeds(index, data).items():
        (corpus / str(kind)).write_bytes(bytes([kind]) + seed)
    replaying = any(not argument.startswith("-") for argument in sys.argv[1:])
    atheris.Setup(sys.argv + ([] if replaying else [str(corpus)]), test_one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
