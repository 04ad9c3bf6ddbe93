"""What a path names. Nothing here touches a network."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path

PathLike = str | os.PathLike[str]

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
# `Path("gs://bucket/x")` keeps only one of the slashes.
_COLLAPSED = re.compile(r"(gs|gcs|s3a?|hdfs|viewfs|file):/(?!/)(.*)", re.IGNORECASE | re.DOTALL)
_ALIASES = {"gcs": "gs", "s3a": "s3"}
HADOOP = ("hdfs", "viewfs")


def normalize(path: PathLike) -> str:
    """A path as text: a URL with its usual scheme and no last slash, or a local path."""
    text = os.fspath(path)
    if collapsed := _COLLAPSED.fullmatch(text):
        scheme, rest = collapsed[1].lower(), collapsed[2]
        # Like Hadoop, take hdfs:/a/b to be on the default cluster, unless a port marks a host.
        no_host = scheme == "file" or (scheme in HADOOP and not re.match(r"[^/]+:\d+(/|$)", rest))
        text = f"{scheme}://{'/' * no_host}{rest}"
    if not (found := _SCHEME.match(text)):
        return os.path.expanduser(text)
    scheme, rest = found[1].lower(), text[found.end() :]
    if scheme == "file":
        return os.path.expanduser(rest)
    return f"{_ALIASES.get(scheme, scheme)}://{rest.rstrip('/') or rest[:1]}"


def local_path(path: PathLike) -> Path | None:
    """The path on this machine, or None if it is on another file system."""
    text = normalize(path)
    return None if _SCHEME.match(text) else Path(text)


def join(path: PathLike, *parts: str) -> str:
    """Append names to a local or remote path.

    >>> join("gs://bucket/run/", "eval", "metrics.json")
    'gs://bucket/run/eval/metrics.json'
    """
    local = local_path(path)
    if local is not None:
        text = str(local.joinpath(*parts))
        return text if normalize(text) == text else f"./{text}"  # A file named ~ is not the home.
    return posixpath.join(normalize(path), *(part.lstrip("/") for part in parts if part))


def split(path: PathLike) -> tuple[str, str]:
    """The folder that holds a path, and its name there."""
    local = local_path(path)
    if local is not None:
        return str(local.parent), local.name
    scheme, _, rest = normalize(path).partition("://")
    folder, slash, name = rest.rpartition("/")
    return (f"{scheme}://{folder or '/'}", name) if slash else (f"{scheme}://{rest}", "")


def canonical(path: PathLike) -> str:
    """One spelling for each place: absolute, with links resolved."""
    local = local_path(path)
    return normalize(path) if local is None else Path(os.path.realpath(local)).as_posix()


def is_within(path: PathLike, folder: PathLike) -> bool:
    """Whether `path` is `folder` or lies inside it."""
    return (canonical(path) + "/").startswith(canonical(folder).rstrip("/") + "/")


def file_error(code: int, path: PathLike, message: str | None = None) -> OSError:
    """Python's own error for an `errno` code, such as FileNotFoundError."""
    return OSError(code, message or os.strerror(code), os.fspath(path))
