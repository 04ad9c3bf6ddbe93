from datetime import date, datetime, timedelta, timezone

import pytest

from tensorlift import InputError, storage
from tensorlift.storage import _dated


def test_files_are_listed_by_extension(root, fill):
    fill("b.gz", "a.tar.GZ", "deep/c.lzo", "notgz")
    assert storage.list_dir(root) == ["a.tar.GZ", "b.gz", "deep", "notgz"]
    assert storage.list_files(root, extension="gz") == ["a.tar.GZ", "b.gz"]
    assert storage.list_files(root, extension=[".lzo", "tar.gz"]) == ["a.tar.GZ", "deep/c.lzo"]


def test_glob(root, fill):
    fill("a1.txt", "a[1].txt", ".a.txt", "x/b.txt", "x/y/c.txt", "x/.git/d.txt", "z.txt/e")
    for pattern, names in {
        "*.txt": ["a1.txt", "a[1].txt"],
        "a[1].*": ["a[1].txt"],
        "a?.txt": ["a1.txt"],
        ".*": [".a.txt"],
        "*/*.txt": ["x/b.txt"],
        "**/?.txt": ["x/b.txt", "x/y/c.txt"],
        "x/**": ["x/b.txt", "x/y/c.txt"],
        "a[1].txt": ["a[1].txt"],
        "x": [],
        "missing/*": [],
    }.items():
        assert storage.glob(f"{root}/{pattern}") == [f"{root}/{name}" for name in names], pattern


def test_a_relative_pattern_gives_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage.touch("x/a.txt")
    storage.touch("./~/b.txt")
    assert storage.glob("*/*.txt") == ["./~/b.txt", "x/a.txt"]


def test_a_dated_range_is_inclusive_and_reports_its_gaps(root, fill):
    wanted = ["2024/02/29/22/a.gz", "2024/02/29/22/b.gz", "2024/03/01/01/a.gz"]
    fill(*wanted, "2024/02/29/21/a.gz", "2024/03/01/02/a.gz", "2024/02/29/23/a.txt")
    fill("2024/02/29/22/_temporary/0/a.gz", "2024/02/29/22/.a.gz")
    with pytest.warns(storage.MissingPartitionsWarning, match="2 of 4") as caught:
        found = storage.list_dated_files(root, "2024/02/29/22", "2024/03/01/01", extension="gz")
    assert found == [f"{root}/{name}" for name in wanted]
    gaps = caught.pop(storage.MissingPartitionsWarning).message.partitions
    assert gaps == (f"{root}/2024/02/29/23", f"{root}/2024/03/01/00")


def test_no_start_means_the_base_and_no_file_shows_what_was_tried(root, fill):
    fill("a.gz", "_SUCCESS")
    assert storage.list_dated_files(root) == [f"{root}/a.gz"]
    with pytest.raises(FileNotFoundError, match=r"No lzo file in .*01/02/03, .*01/02/04"):
        storage.list_dated_files(root, "2024/01/02/03", "2024/01/02/04", extension="lzo")


@pytest.mark.parametrize(
    ("start", "end", "options", "partitions"),
    [
        ("2024/1/2/3", None, {}, ["2024/01/02/03"]),
        ("2024/1/2/9", "2024/1/2/10", {}, ["2024/01/02/09", "2024/01/02/10"]),
        (datetime(2024, 1, 2, 3, 30), "2024-01-02T04:10", {}, ["2024/01/02/03", "2024/01/02/04"]),
        (date(2024, 1, 2), None, {}, [f"2024/01/02/{hour:02}" for hour in range(24)]),
        ("2024-01-02", "2024/01/02", {"step": 12}, ["2024/01/02/00", "2024/01/02/12"]),
        ("2024/01/02/00", "2024/01/02/05", {"step": 3}, ["2024/01/02/00", "2024/01/02/03"]),
        ("31-12-23", "01-01-24", {"format": "%d-%m-%y"}, ["31-12-23", "01-01-24"]),
        (date(2024, 1, 31), date(2024, 2, 1), {"format": "month=%m"}, ["month=01", "month=02"]),
        (datetime(2024, 1, 2, tzinfo=timezone(timedelta(hours=2))), None, {}, ["2024/01/01/22"]),
    ],
)
def test_each_partition_is_listed_once(monkeypatch, start, end, options, partitions):
    asked = []
    monkeypatch.setattr(_dated, "list_files", lambda path, **_: asked.append(path) or ["f"])
    found = storage.list_dated_files("base", start, end, parallelism=1, **options)
    assert asked == [f"base/{name}" for name in partitions]
    assert found == sorted(f"{folder}/f" for folder in asked)


@pytest.mark.parametrize(
    ("start", "end", "options", "message"),
    [
        ("2024/01/02/10", "2024/01/02/9", {}, "before it starts"),
        ("01/02/2024", None, {}, "Write it like '2024/12/31/23'"),
        (20240102, None, {}, "is no time"),
        (None, "2024-01-02", {}, "no start"),
        ("2024-01-02", None, {"step": 0}, "positive"),
        ("0024-01-02", "2024-01-02", {}, "Check the years"),
        ("2024-01-02", None, {"parallelism": 0}, "at least 1"),
    ],
)
def test_a_range_that_cannot_be_meant(tmp_path, start, end, options, message):
    with pytest.raises(InputError, match=message):
        storage.list_dated_files(tmp_path, start, end, **options)
