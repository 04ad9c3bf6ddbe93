import os
import uuid

import fsspec
import pytest

from tensorlift import storage
from tensorlift.storage import _publish


def publish(path, text, fail=False, **options):
    with storage.publish_dir(path, **options) as folder:
        (folder / "file").write_text(text)
        if fail:
            raise OSError("the disk is full")


def test_a_folder_appears_only_on_success(root):
    with pytest.raises(OSError, match="full"):
        publish(root, "new", fail=True)
    assert not storage.exists(root)
    publish(root, "new")
    assert storage.list_files(root) == ["file"]
    with pytest.raises((FileExistsError, PermissionError)):
        publish(root, "newer")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_old_folder_survives_until_the_new_one_is_whole(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(_publish, "_exchange", lambda *_: False)
    publish(tmp_path / "model", "old")
    with pytest.raises(OSError, match="full"):
        publish(tmp_path / "model", "new", fail=True, overwrite=True)
    assert (tmp_path / "model" / "file").read_text() == "old"
    publish(tmp_path / "model", "new", overwrite=True)
    assert (tmp_path / "model" / "file").read_text() == "new"
    assert os.listdir(tmp_path) == ["model"]


def test_a_run_killed_between_two_renames_is_undone_by_the_next(tmp_path):
    storage.write_bytes(tmp_path / ".tensorlift-staging-x" / "old" / "model" / "file", b"old")
    publish(tmp_path / "other", "new")
    assert (tmp_path / "model" / "file").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["model", "other"]


def test_a_live_run_is_not_cleared_by_another(tmp_path):
    with storage.publish_dir(tmp_path / "first") as folder:
        (folder / "file").write_text("first")
        publish(tmp_path / "second", "second")
    assert (tmp_path / "first" / "file").read_text() == "first"


def test_the_working_folder_is_never_replaced(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(PermissionError):
        publish(tmp_path, "new", overwrite=True)


def test_an_object_store_gets_the_marker_last_and_is_never_overwritten():
    root = f"memory://{uuid.uuid4().hex}"
    with storage.publish_dir(root, marker="a") as folder:
        (folder / "a").write_text("marker")
        (folder / "b").write_text("data")
    assert [name for name in fsspec.filesystem("memory").store if root[9:] in name][-1][-1] == "a"
    with pytest.raises(PermissionError):
        publish(root, "new", overwrite=True)
