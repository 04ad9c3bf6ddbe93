"""Stop a command before each of its file operations in turn: a whole checkpoint is always there.

A kill leaves the files as they are at that moment, so a copy of them stands for it. A failure
also runs the command's own cleaning up.
"""

import errno
import functools
import io
import itertools
import os
import shutil

import pytest
import tensorflow as tf
from checkpoint.making import VALUE, judged

from tensorlift import checkpoint
from tensorlift.checkpoint import _commit
from tensorlift.storage import _local

OPERATIONS = [
    (os, name) for name in ("link", "mkdir", "open", "rename", "replace", "rmdir", "unlink")
]
OPERATIONS += [(io, "open"), (shutil, "copyfileobj")]


def save(prefix, value):
    tf.train.Checkpoint(a=tf.Variable(value)).write(str(prefix))
    prefix.with_suffix(".meta").write_text(f"graph {value}")
    checkpoint.repair(prefix)


def value_at(path):
    """What TensorFlow restores from a folder or a prefix: the attribute and its value."""
    found = {name: tf.Variable(0.0) for name in "ab"}
    prefix = tf.train.latest_checkpoint(str(path)) if path.is_dir() else str(path)
    tf.train.Checkpoint(**found).read(prefix).expect_partial()
    ((name, value),) = [(name, float(v)) for name, v in found.items() if float(v)]
    assert judged(prefix)[name + VALUE] == value
    return name, value


def plain_value_at(path):
    ((name, value),) = judged(path).items()
    return name, value


def rename(root, source="run", destination=None, **options):
    destination = destination and root / destination
    checkpoint.rename(root / source, destination, scopes={"a": "b"}, **options)


NEW, OLD, RENAMED = ("a", 2.0), ("a", 1.0), ("b", 2.0)
# What to run, and for each place what may be there meanwhile. The last is there in the end.
CASES = {
    "rename": (
        functools.partial(rename, destination="new", overwrite=True),
        {"run": [NEW], "new/ckpt-2": [None, RENAMED]},
    ),
    "rename over another": (
        functools.partial(rename, destination="same", overwrite=True),
        {"run": [NEW], "same": [OLD, RENAMED]},
    ),
    "rename in place": (
        functools.partial(rename, in_place=True),
        {"run": [NEW, RENAMED], "run/before-rename-1/ckpt-2": [None, NEW]},
    ),
    "rename names in place": (
        functools.partial(rename, source="plain", in_place=True),
        {"plain": [NEW, RENAMED], "plain/before-rename-1/ckpt": [None, NEW]},
    ),
    "backup": (
        lambda root: checkpoint.backup(root / "run", root / "other"),
        {"run": [NEW], "other": [OLD, NEW], "other/ckpt-1": [OLD, None]},
    ),
    "backup of the same name": (
        lambda root: checkpoint.backup(root / "run", root / "same"),
        {"same": [OLD, NEW], "same/ckpt-2": [OLD, NEW]},
    ),
    "backup and keep": (
        lambda root: checkpoint.backup(root / "run", root / "same", keep=True),
        {"same": [OLD, NEW]},
    ),
    "promote": (
        lambda root: checkpoint.promote(root / "run", root / "other"),
        {"run": [NEW], "other": [OLD, NEW], "other/ckpt-1": [OLD, None]},
    ),
    "promote and remove": (
        lambda root: checkpoint.promote(root / "run", root / "same", remove_source=True),
        {"run/ckpt-2": [NEW, None], "same": [OLD, NEW]},
    ),
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    root, sources = tmp_path_factory.mktemp("start"), tmp_path_factory.mktemp("sources")
    save(root / "run/ckpt-2", 2.0)
    for folder, name in [("other", "ckpt-1"), ("same", "ckpt-2")]:
        save(sources / name, 1.0)
        checkpoint.backup(sources / name, root / folder)
    with checkpoint.create(root / "plain/ckpt") as writer:
        writer.add("a", 2.0)
    checkpoint.repair(root / "plain")
    return root


def intercepted(action, root, before, can_link):
    """Run `action`, calling `before` ahead of each operation that may change a file."""
    busy = False

    def wrap(name, real):
        def operation(*arguments, **options):
            nonlocal busy
            if name == "link" and not can_link:
                raise OSError(errno.EPERM, "this file system has no links")
            mode = arguments[1] if name == "open" and len(arguments) > 1 else "w"
            if not busy and mode not in ("r", "rb", os.O_RDONLY):
                busy = True
                try:
                    before()
                finally:
                    busy = False
            return real(*arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_commit, "each", lambda function, items, _: list(map(function, items)))
        for owner, name in OPERATIONS:
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        action(root)


def look(root, places):
    read = plain_value_at if "plain" in places else value_at
    there = {
        place: (root / place).is_dir() or (root / f"{place}.index").exists() for place in places
    }
    return {place: read(root / place) if there[place] else None for place in places}


def assert_whole(root, case):
    places = CASES[case][1]
    found = look(root, places)
    assert all(found[place] in allowed for place, allowed in places.items()), found
    if "in place" in case:  # The old one is never gone before its backup is there.
        assert NEW in found.values()
    if case == "promote and remove":
        assert NEW in found.values()
    if case == "backup and keep":
        assert OLD in [
            found["same"],
            *map(value_at, (i.with_suffix("") for i in root.glob("same/*/*.index"))),
        ]
    return found


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(_local, "sync", lambda path: None)


@pytest.mark.parametrize("can_link", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_kill_at_any_moment_and_the_run_after_it(start, tmp_path, case, can_link):
    action, places = CASES[case]
    root, moments = shutil.copytree(start, tmp_path / "live"), {}

    def remember():
        found = (path for path in root.rglob("*") if path.is_file())
        seen = frozenset((p, p.read_bytes()) for p in found if p.suffix != ".partial")
        if seen not in moments:
            moments[seen] = shutil.copytree(root, tmp_path / str(len(moments)))

    intercepted(action, root, remember, can_link)
    assert len(moments) > 2
    finished = {place: allowed[-1] for place, allowed in places.items()}
    assert look(root, places) == finished
    for moment in moments.values():
        if assert_whole(moment, case).get("run/ckpt-2", True):
            action(moment)
            assert look(moment, places) == finished
            if "keep" not in case:
                assert len(list(moment.rglob("*.data-*"))) == len(list(root.rglob("*.data-*")))


@pytest.mark.parametrize("case", CASES)
def test_a_failure_at_any_moment(start, tmp_path, case):
    checked = set()
    for stop in itertools.count():
        root, steps = shutil.copytree(start, tmp_path / str(stop)), itertools.count()

        def interrupt(stop=stop, steps=steps):
            if next(steps) == stop:
                raise KeyboardInterrupt

        try:
            intercepted(CASES[case][0], root, interrupt, can_link=True)
        except KeyboardInterrupt:
            found = (path for path in root.rglob("*") if path.is_file())
            if (
                left := frozenset((p.relative_to(root), p.read_bytes()) for p in found)
            ) not in checked:
                checked.add(left)
                assert_whole(root, case)
        else:
            break
    assert stop > 8
