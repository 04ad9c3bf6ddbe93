"""Whatever is passed to `remove` or `reset_dir` here lies in a temporary folder or a test's server.

Real roots go only to `check_removable`, which changes nothing.
"""

import errno
import os

import fsspec
import pytest

from tensorlift import storage
from tensorlift.storage._removing import check_removable


def test_remove_takes_just_what_is_named(root, fill):
    fill("run[1]/a", "run[1]/deep/b", "run1/a", "run[1]0/a", "f*", "f1")
    storage.remove(f"{root}/run[1]")
    storage.remove(f"{root}/f*")
    assert storage.list_files(root) == ["f1", "run1/a", "run[1]0/a"]
    assert not storage.exists(f"{root}/run[1]")
    storage.remove(f"{root}/run[1]", missing_ok=True)
    with pytest.raises(FileNotFoundError):
        storage.remove(f"{root}/run[1]")


def test_reset_dir_empties_a_folder_and_refuses_a_file(root, fill):
    fill("out/a", "out/.hidden", "out/deep/b", "out2/a")
    for _ in range(2):
        storage.reset_dir(f"{root}/out")
    with pytest.raises(NotADirectoryError):
        storage.reset_dir(f"{root}/out2/a")
    assert storage.list_files(root) == ["out2/a"]


def test_the_markers_that_a_console_makes_for_folders_are_no_files(s3):
    for key in ("marked/", "marked/inner/", "marked/file"):
        fsspec.filesystem("s3").call_s3("put_object", Bucket="bucket", Key=key, Body=b"")
    assert storage.list_files(f"{s3}/marked") == ["file"]
    assert storage.list_dir(f"{s3}/marked") == ["file", "inner"]
    storage.remove(f"{s3}/marked")
    assert not storage.exists(f"{s3}/marked")


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A home and a working folder, deep enough that `..` stays in the temporary folder."""
    for name in ("users/me/file", "work/project/here/file"):
        storage.touch(tmp_path / name)
    (tmp_path / "alias").symlink_to("work")
    (tmp_path / "me").symlink_to("users/me")
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    monkeypatch.chdir(tmp_path / "work/project/here")
    return tmp_path


@pytest.mark.parametrize("action", [storage.remove, storage.reset_dir])
@pytest.mark.parametrize(
    "path",
    ["", ".", "..", "../here/", "missing/..", "{}", "{}/me", "{}/users", "{}/alias/project"],
)
def test_the_home_and_working_folders_and_those_above_are_refused(world, action, path):
    before = sorted(world.rglob("*"))
    with pytest.raises(PermissionError, match="Refusing"):
        action(path.format(world))
    assert sorted(world.rglob("*")) == before


@pytest.mark.parametrize(
    "path",
    [
        *["/", "//", "/..", "file:///", "~", "~/"],
        *["s3://", "s3://bucket", "gs://bucket//", "gs://bucket/.", "s3:///bucket"],
        *["hdfs:///", "hdfs://node:8020", "hdfs:///data/..", "hdfs:///user/me", "hdfs://n/user"],
    ],
)
def test_roots_are_refused(world, path):
    with pytest.raises(PermissionError, match="Refusing"):
        check_removable(path)


@pytest.mark.parametrize("action", [storage.remove, storage.reset_dir])
def test_a_bucket_is_refused(s3, action):
    storage.touch(f"{s3}/kept")
    with pytest.raises(PermissionError, match="bucket's root"):
        action(s3)
    assert storage.exists(f"{s3}/kept")


def test_what_is_inside_the_home_and_working_folders_can_go(world):
    storage.remove(world / "me" / "file")
    storage.remove("file")
    storage.reset_dir("new")
    assert (os.listdir(world / "me"), os.listdir(), os.listdir("new")) == ([], ["new"], [])


@pytest.mark.parametrize("action", [storage.remove, storage.reset_dir])
def test_no_link_is_followed(tmp_path, action):
    storage.touch(tmp_path / "data" / "kept")
    (tmp_path / "out" / "deep").mkdir(parents=True)
    for link in ("out/link", "out/deep/link", "link"):
        (tmp_path / link).symlink_to(tmp_path / "data")
    (tmp_path / "out" / "broken").symlink_to("nowhere")
    action(tmp_path / "out")
    with pytest.raises(PermissionError, match="is a link"):
        storage.reset_dir(tmp_path / "link")
    storage.remove(f"{tmp_path}/link/")
    assert storage.list_files(tmp_path) == ["data/kept"]


@pytest.mark.parametrize("action", [storage.remove, storage.reset_dir])
def test_a_failure_is_not_hidden(root, fill, monkeypatch, action):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "held")

    fill("out/deep/a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", refuse)
        if root.startswith(("s3", "gs")):
            patch.setattr(storage._remote.Remote(root).system, "rm_file", refuse)
        with pytest.raises(PermissionError, match="held"):
            action(f"{root}/out")
