"""Backups and promotions."""

import os
import threading

import numpy as np
import pytest
import tensorflow as tf
from checkpoint.making import files, judged, write

from tensorlift import InputError, checkpoint
from tensorlift.checkpoint import _commit

DATA = ".data-00000-of-00001"


def saved(prefix, value):
    write(prefix, {"w": np.float32(value)})
    prefix.with_name(f"{prefix.name}.meta").write_text(f"graph {value}")
    return prefix


def names(folder):
    return sorted(path.stem for path in folder.glob("*.index"))


@pytest.fixture
def run(tmp_path):
    for step in (1, 2, 10):
        saved(tmp_path / "run" / f"ckpt-{step}", step)
    checkpoint.repair(tmp_path / "run")
    return tmp_path / "run"


def test_a_backup_is_a_real_copy_of_just_that_checkpoint(run, tmp_path):
    checkpoint.backup(run / "ckpt-1", tmp_path / "safe")
    copied = {name: data for name, data in files(tmp_path / "safe").items() if "ckpt" in name}
    assert copied == {name: data for name, data in files(run).items() if name.startswith("ckpt-1.")}
    assert (tmp_path / "safe" / f"ckpt-1{DATA}").stat().st_nlink == 1
    assert judged(tmp_path / "safe") == {"w": 1}


def test_the_old_backup_goes_unless_it_is_kept_for_good(run, tmp_path):
    safe = tmp_path / "safe"
    saved(safe / "mine", 0)
    checkpoint.backup(run / "ckpt-1", safe)
    checkpoint.backup(run / "ckpt-2", safe, keep=True)
    assert names(safe) == ["ckpt-1", "ckpt-2", "mine"]
    result = checkpoint.backup(run, safe)
    assert result.removed == (f"{safe}/ckpt-2",)
    assert names(safe) == ["ckpt-1", "ckpt-10", "mine"]
    assert judged(safe) == {"w": 10}
    assert not list(safe.glob("ckpt-2*"))


def test_an_old_backup_of_the_same_name(tmp_path):
    safe = tmp_path / "safe"
    saved(safe / "ckpt", 0)
    for value, keep in [(1, False), (2, False), (3, True)]:
        checkpoint.backup(saved(tmp_path / str(value) / "ckpt", value), safe, keep=keep)
    found = [judged(safe / folder)["w"] for folder in ("kept-1", "kept-2", "")]
    assert found == [0, 2, 3]  # The first was not a backup of ours, and so was kept unasked.
    assert (safe / "ckpt.meta").read_text() == "graph 3"
    assert [path.name for path in safe.glob("*.data-*")] == [f"ckpt{DATA}"]


def test_a_graph_that_only_the_old_copy_has_is_kept(tmp_path):
    saved(tmp_path / "safe/ckpt", 1)
    checkpoint.backup(write(tmp_path / "ckpt", {"w": np.float32(1)}), tmp_path / "safe")
    assert (tmp_path / "safe/kept-1/ckpt.meta").read_text() == "graph 1"


@pytest.mark.parametrize("action", [checkpoint.backup, checkpoint.promote])
def test_a_damaged_source_or_a_bad_copy_replaces_nothing(run, tmp_path, monkeypatch, action):
    action(run / "ckpt-1", tmp_path / "safe")
    before = {name: data for name, data in files(tmp_path / "safe").items() if name[0] != "."}
    (run / f"ckpt-2{DATA}").write_bytes(b"oops")
    with pytest.raises(checkpoint.CheckpointError, match="run/ckpt-2: it fails its checksum"):
        action(run / "ckpt-2", tmp_path / "safe")
    monkeypatch.setattr(
        _commit, "copy_file", lambda _, to: _commit.storage.write_bytes(to, b"oops")
    )
    with pytest.raises(OSError, match="copy differs"):
        action(run / "ckpt-10", tmp_path / "safe")
    assert {n: data for n, data in files(tmp_path / "safe").items() if n[0] != "."} == before


def test_promote_spares_other_files_and_the_source(run, tmp_path):
    best = tmp_path / "best"
    saved(best / "ckpt-7", 7)
    others = {
        "metrics.json": b"{}",
        "words.index": b"faiss",
        "ckpt-7.txt": b"",
        "eval/a.index": b"",
    }
    (best / "eval").mkdir()
    for name, data in others.items():
        (best / name).write_bytes(data)
    before = files(run)
    checkpoint.promote(run / "ckpt-1", best)
    assert set(files(best)) == {
        *others,
        "checkpoint",
        "ckpt-1.index",
        "ckpt-1.meta",
        f"ckpt-1{DATA}",
    }
    assert (judged(best), files(run)) == ({"w": 1}, before)


def test_a_source_is_removed_when_asked_and_its_state_file_follows(run, tmp_path):
    for step, left in [(10, "ckpt-2"), (1, "ckpt-2"), (2, None)]:
        checkpoint.promote(run / f"ckpt-{step}", tmp_path / "best", remove_source=True)
        assert judged(tmp_path / "best") == {"w": step}
        assert tf.train.latest_checkpoint(str(run)) == (left and f"{run}/{left}")
    assert files(run) == {}


@pytest.mark.parametrize("spelling", ["run", "run/.", "alias", "run/ckpt-2", "run/ckpt-2.index"])
def test_source_equal_to_destination_loses_nothing(run, tmp_path, spelling):
    (tmp_path / "alias").symlink_to(run)
    source, same, before = run / "ckpt-2", f"{tmp_path}/{spelling}", files(run)
    for call in (
        lambda: checkpoint.backup(source, same),
        lambda: checkpoint.rename(source, same, scopes={"w": "k"}, overwrite=True),
        lambda: checkpoint.strip(source, same, overwrite=True),
        lambda: checkpoint.average([run / "ckpt-1", source], same, overwrite=True),
    ):
        with pytest.raises(InputError, match=r"is the source|no backup"):
            call()
    assert files(run) == before
    checkpoint.promote(source, same, remove_source=True)
    assert (names(run), judged(run)) == (["ckpt-2"], {"w": 2})


def test_promoting_links_to_a_neighbour_keeps_the_data(run):
    for ending in (".index", DATA):
        (run / f"best{ending}").symlink_to(f"ckpt-2{ending}")
    checkpoint.promote(run / "best", run)
    assert (names(run), judged(run)) == (["best"], {"w": 2})


def test_another_programs_state_file_is_not_written_over(run, tmp_path):
    (tmp_path / "orbax").mkdir()
    (tmp_path / "orbax/checkpoint").write_bytes(b"\x84\xaa")
    with pytest.raises(InputError, match="not a state file"):
        checkpoint.promote(run, tmp_path / "orbax")
    assert files(tmp_path / "orbax") == {"checkpoint": b"\x84\xaa"}


def test_a_promotion_waits_for_another_in_the_same_folder(run, tmp_path):
    worker = threading.Thread(target=checkpoint.promote, args=(run, tmp_path / "best"))
    with _commit.locked(str(tmp_path / "best")):
        worker.start()
        worker.join(0.2)
        assert os.listdir(tmp_path / "best") == []
    worker.join()
    assert names(tmp_path / "best") == ["ckpt-10"]
