import codecs
import os
import stat
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

from tensorlift import InputError, storage
from tensorlift.storage import _paths


def test_bytes_text_and_json_round_trip(root):
    storage.write_bytes(f"{root}/x/é* 100%.bin", b"abc")
    storage.write_text(f"{root}/text", "süß\n")
    storage.write_json(f"{root}/json", {"loss": np.float32(0.25), "ids": np.arange(2)})
    assert storage.read_bytes(f"{root}/x/é* 100%.bin") == b"abc"
    assert storage.size(f"{root}/x/é* 100%.bin") == 3
    assert storage.read_text(f"{root}/text") == "süß\n"
    assert storage.read_json(f"{root}/json") == {"loss": 0.25, "ids": [0, 1]}


def test_a_path_object_names_the_same_file_as_its_text(root):
    storage.write_bytes(Path(root, "file"), b"1")
    assert storage.read_bytes(f"{root}/file") == b"1"
    assert storage.list_files(Path(root)) == ["file"]


def test_errors_are_pythons_own_and_name_the_path(root, fill):
    fill("folder/file")
    for call in (storage.read_bytes, storage.size, storage.list_files, storage.list_dir):
        with pytest.raises(FileNotFoundError) as raised:
            call(f"{root}/fold")
        assert str(raised.value.filename) == f"{root}/fold"
    for call in (storage.read_bytes, storage.size, lambda path: storage.write_bytes(path, b"")):
        with pytest.raises(IsADirectoryError):
            call(f"{root}/folder")
    for call in (storage.list_files, storage.list_dir):
        with pytest.raises(NotADirectoryError):
            call(f"{root}/folder/file")


def test_a_file_is_read_as_a_stream_and_from_any_place(root):
    storage.write_bytes(f"{root}/lines", b"one\ntwo\nthree")
    with storage.open_file(f"{root}/lines") as file:
        assert list(file) == [b"one\n", b"two\n", b"three"]
        file.seek(-5, os.SEEK_END)
        assert (file.read(3), file.tell(), file.read(), file.read()) == (b"thr", 11, b"ee", b"")


def test_a_file_of_several_parts(root):
    data = np.random.default_rng(0).bytes(33 << 20)
    storage.write_bytes(f"{root}/large", data)
    with storage.open_file(f"{root}/large") as file:
        assert b"".join(iter(lambda: file.read(9 << 20), b"")) == data
    storage.remove(root)


def test_a_failed_write_leaves_the_old_file(root, fill):
    fill("file")

    def fail():
        with storage.open_file(f"{root}/file", write=True) as file:
            file.write(b"new")
            file.flush()
            assert storage.read_bytes(f"{root}/file") == b"file"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert storage.read_bytes(f"{root}/file") == b"file"
    assert storage.list_files(root) == ["file"]


def test_touch_makes_a_file_and_never_truncates_one(root, fill):
    fill("old")
    storage.touch(f"{root}/old")
    storage.touch(f"{root}/deep/new")
    assert storage.read_bytes(f"{root}/old") == b"old"
    assert storage.read_bytes(f"{root}/deep/new") == b""


def test_what_another_process_writes_is_seen_at_once(root, fill):
    fill("first")
    assert storage.list_dir(root) == ["first"]
    assert not storage.exists(f"{root}/second")
    other, inner = fsspec.core.url_to_fs(f"{root}/second", skip_instance_cache=True)
    other.pipe_file(inner, b"2")
    assert storage.exists(f"{root}/second")
    assert storage.list_dir(root) == ["first", "second"]


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (OSError("Forbidden: b/bucket"), PermissionError),
        (type("NoCredentialsError", (Exception,), {})("no credentials"), PermissionError),
        (RuntimeError("the server hung up"), OSError),
    ],
)
def test_being_unable_to_look_is_not_absence(monkeypatch, raised, expected):
    def fail(*_):
        raise raised

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", fail)
    with pytest.raises(expected, match="memory://bucket/x") as caught:
        storage.exists("memory://bucket/x")
    assert type(caught.value) is expected


def test_files_as_windows_saves_them(tmp_path):
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + b"a\r\nb\r\n")
    assert storage.read_text(tmp_path / "text") == "a\nb\n"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "json").write_text('{"é": 1}\r\n', encoding)
        assert storage.read_json(tmp_path / "json") == {"é": 1}
    with pytest.raises(InputError, match="pass its encoding"):
        storage.read_text(tmp_path / "json")
    with pytest.raises(InputError, match=r"text is not JSON.*line 1"):
        storage.read_json(tmp_path / "text")


def test_replacing_a_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "link").symlink_to("secret")
    storage.write_bytes(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "secret").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "secret").stat().st_mode) == 0o600


def test_a_pipe_is_written_into_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    heard = []
    reader = threading.Thread(
        target=lambda: heard.append((tmp_path / "pipe").read_bytes()), daemon=True
    )
    reader.start()
    storage.write_bytes(tmp_path / "pipe", b"hello")
    reader.join(10)
    assert heard == [b"hello"]
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (Path("gs://bucket/a"), "gs://bucket/a"),
        ("S3A://bucket/A/", "s3://bucket/A"),
        (Path("hdfs:///user/a"), "hdfs:///user/a"),
        (Path("hdfs://node:8020/a"), "hdfs://node:8020/a"),
        ("hdfs:///", "hdfs:///"),
        ("file:///data/a", "/data/a"),
        ("data/gs:/a", "data/gs:/a"),
    ],
)
def test_spellings_of_a_path(given, meant):
    assert _paths.normalize(given) == meant


def test_three_slashes_mean_the_default_cluster(cluster):
    storage.write_bytes("hdfs:///data/file", b"1")
    assert storage.read_bytes("hdfs://node:8020/data/file") == b"1"
    assert cluster.urls == ["hdfs://", "hdfs://node:8020"]


def test_a_name_that_the_library_would_cut_short_is_refused(cluster):
    storage.write_bytes("hdfs:///data/run", b"1")
    with pytest.raises(OSError, match="cannot take '#'"):
        storage.remove("hdfs:///data/run#2")
    assert storage.exists("hdfs:///data/run")


def test_an_unknown_file_system_says_what_to_use():
    with pytest.raises(InputError, match="gs://"):
        storage.exists("nosuch://bucket/x")
