import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from tensorlift import storage
from tensorlift.storage import _copying


def contents(folder):
    return {name: storage.read_text(f"{folder}/{name}") for name in storage.list_files(folder)}


def test_a_tree_is_copied_out_in_and_across(root, fill, tmp_path):
    fill("tree/a [0]", "tree/deep/b", "tree2/other")
    storage.copy(f"{root}/tree", tmp_path / "out")
    storage.copy(tmp_path / "out", f"{root}/back")
    storage.copy(f"{root}/back/", f"{root}/across")
    assert contents(f"{root}/across") == {"a [0]": "tree/a [0]", "deep/b": "tree/deep/b"}


def test_from_one_store_to_another(s3, gs):
    storage.write_bytes(f"{s3}/between/file", b"1")
    storage.copy(f"{s3}/between", f"{gs}/between")
    assert contents(f"{gs}/between") == {"file": "1"}


def test_copy_overwrites_only_when_told_and_else_copies_nothing(root, fill):
    fill("from/a", "from/b", "to/b", "to/c")
    with pytest.raises(FileExistsError, match="to/b"):
        storage.copy(f"{root}/from", f"{root}/to")
    assert contents(f"{root}/to") == {"b": "to/b", "c": "to/c"}
    storage.copy(f"{root}/from", f"{root}/to", overwrite=True)
    assert contents(f"{root}/to") == {"a": "from/a", "b": "from/b", "c": "to/c"}


def test_copies_that_make_no_sense_change_nothing(root, fill):
    fill("tree/a", "file")
    for source, destination, error in [
        ("file", "file", OSError),
        ("tree", "tree/inner", OSError),
        ("file", "tree", IsADirectoryError),
        ("tree", "file", NotADirectoryError),
        ("missing", "file", FileNotFoundError),
    ]:
        with pytest.raises(error):
            storage.copy(f"{root}/{source}", f"{root}/{destination}", overwrite=True)
    assert contents(root) == {"tree/a": "tree/a", "file": "file"}


def test_files_are_copied_side_by_side(tmp_path, monkeypatch):
    for name in "abc":
        storage.touch(tmp_path / "from" / name)
    together, copy_file = threading.Barrier(3), _copying.copy_file
    monkeypatch.setattr(_copying, "copy_file", lambda *pair: (together.wait(10), copy_file(*pair)))
    storage.copy(tmp_path / "from", tmp_path / "to", parallelism=3)
    assert storage.list_files(tmp_path / "to") == ["a", "b", "c"]


def test_a_copy_goes_on_where_the_kernel_gives_up(tmp_path, monkeypatch):
    def three_bytes_and_no_more(source, destination, count):
        os.write(destination, os.read(source, 3))
        raise OSError(errno.EXDEV, "another device")

    monkeypatch.setattr(os, "copy_file_range", three_bytes_and_no_more, raising=False)
    (tmp_path / "from" / "empty").mkdir(parents=True)
    (tmp_path / "from" / "file").write_text("0123456789")
    storage.copy(tmp_path / "from", tmp_path / "to")
    assert contents(tmp_path / "to") == {"file": "0123456789"}
    assert (tmp_path / "to" / "empty").is_dir()


def test_copying_over_a_hard_link_leaves_its_twin(tmp_path):
    (tmp_path / "twin").write_text("old")
    (tmp_path / "link").hardlink_to(tmp_path / "twin")
    (tmp_path / "new").write_text("new")
    storage.copy(tmp_path / "new", tmp_path / "link", overwrite=True)
    assert contents(tmp_path) == {"twin": "old", "link": "new", "new": "new"}


def test_a_key_cannot_lead_out_of_the_destination(tmp_path):
    fsspec.filesystem("memory").pipe_file("/dots/tree/../outside", b"1")
    with pytest.raises(OSError, match="leads out"):
        storage.copy("memory://dots/tree", tmp_path / "inside")
    assert not list(tmp_path.iterdir())


def test_fetch_gives_a_local_path(root, fill, tmp_path):
    fill("tree/a", "file")
    assert (storage.fetch(f"{root}/tree/", tmp_path / "got") / "a").read_text() == "tree/a"
    assert storage.fetch(f"{root}/file", tmp_path / "got").read_text() == "file"
    with pytest.raises(FileNotFoundError):
        storage.fetch(f"{root}/missing", tmp_path / "got")


def test_several_workers_copy_the_side_files_at_once(root, fill):
    fill("run/a.json", "run/vocab/b.txt", "run/ckpt.index", "run/eval/c.json")
    with ThreadPoolExecutor(4) as pool:
        arguments = (f"{root}/run", f"{root}/out", ["*.json", "vocab/*", "*.yaml"])
        workers = [pool.submit(storage.copy_side_files, *arguments) for _ in range(4)]
    for worker in workers:
        assert worker.result() == [f"{root}/out/a.json", f"{root}/out/vocab/b.txt"]
    assert contents(f"{root}/out") == {"a.json": "run/a.json", "vocab/b.txt": "run/vocab/b.txt"}


def test_a_side_file_with_other_contents_is_replaced_only_when_told(root, fill):
    fill("run/a.json", "out/a.json")
    with pytest.raises(FileExistsError, match="other contents"):
        storage.copy_side_files(f"{root}/run", f"{root}/out", "*.json")
    storage.copy_side_files(f"{root}/run", f"{root}/out", "*.json", overwrite=True)
    assert contents(f"{root}/out") == {"a.json": "run/a.json"}
    with pytest.raises(FileNotFoundError):
        storage.copy_side_files(f"{root}/typo", f"{root}/out", "*.json")


def test_a_large_file_is_copied_to_the_byte(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.seek(70 << 20)
        file.write(b"end")
    storage.copy(tmp_path / "large", tmp_path / "copy")
    assert _copying.same_contents(tmp_path / "large", tmp_path / "copy")
