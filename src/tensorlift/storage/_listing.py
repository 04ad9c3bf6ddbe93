"""List files: all of them, by extension, or by pattern."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from tensorlift._errors import InputError
from tensorlift.storage import _local
from tensorlift.storage._files import exists, is_dir
from tensorlift.storage._paths import PathLike, join, local_path, normalize
from tensorlift.storage._remote import Remote

_WILDCARD = re.compile(r"[*?]")


def children(path: PathLike) -> dict[str, bool]:
    """Each name directly inside a folder, and whether it is a folder."""
    if local := local_path(path):
        with os.scandir(local) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    return Remote(path).children()


def list_dir(path: PathLike) -> list[str]:
    """The sorted names directly inside a folder.

    versions = storage.list_dir("gs://bucket/models/ranker")
    """
    return sorted(children(path))


def list_files(path: PathLike, *, extension: str | Iterable[str] | None = None) -> list[str]:
    """The sorted files at any depth in a folder, relative to it. Links are followed.

    names = storage.list_files("s3://bucket/images", extension=["jpg", "png"])
    """
    if local := local_path(path):
        names = [name for name, is_folder in _local.walk(local) if not is_folder]
    else:
        names = Remote(path).files()
    if extension:
        given = [extension] if isinstance(extension, str) else extension
        endings = tuple("." + ending.lstrip("*.").lower() for ending in given)
        names = [name for name in names if name.lower().endswith(endings)]
    return sorted(names)


def glob(pattern: PathLike) -> list[str]:
    """The sorted paths of the files that match. None is no error.

    `*` and `?` match within a name and `**` any number of folders, but no name that starts with
    a dot, as in a shell. `[ ]` are plain characters.

        shards = storage.glob("gs://bucket/train/**/part-*.tfrecord")
    """
    text = normalize(pattern).replace(os.sep, "/")
    if not (wildcard := _WILDCARD.search(text)):
        return [text] if exists(text) and not is_dir(text) else []
    cut = text.rfind("/", 0, wildcard.start()) + 1
    base = text[:cut]
    if base.endswith("://"):
        raise InputError(f"{text} has a wildcard in place of a bucket or host. Name one.")
    return sorted(join(base, name) for name in matching(base, text[cut:]))


def matching(folder: PathLike, pattern: str) -> list[str]:
    """The sorted files that match a pattern within a folder, relative to it."""
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    if parts[-1:] == ["**"]:
        parts.append("*")
    return sorted(set(_search(folder, parts))) if parts else []


def _search(folder: PathLike, parts: Sequence[str]) -> Iterator[str]:
    first, *rest = parts
    try:
        if first == "**":  # One deep listing is far fewer requests than one for each folder.
            yield from (name for name in list_files(folder) if _fits(name.split("/"), parts))
            return
        found = children(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    for name, is_folder in found.items():
        if is_folder == bool(rest) and _fits([name], [first]):
            if rest:
                yield from (f"{name}/{inner}" for inner in _search(join(folder, name), rest))
            else:
                yield name


def _fits(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not names or not parts:
        return not names and not parts
    hidden = names[0].startswith(".") and not parts[0].startswith(".")
    if parts[0] == "**":
        return _fits(names, parts[1:]) or (not hidden and _fits(names[1:], parts))
    same = fnmatch.fnmatchcase(names[0], parts[0].replace("[", "[[]"))
    return same and not hidden and _fits(names[1:], parts[1:])
