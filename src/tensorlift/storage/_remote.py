"""Remote file systems, through fsspec, made to behave like the local one.

fsspec's bulk calls (`rm`, `get`, `put`, `copy`, `cat`) take `*` and `[ ]` for patterns, and its
`exists` and `isdir` may answer False to a failure. So only its one-file calls are used here.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tensorlift._errors import InputError
from tensorlift.storage._local import CHUNK, partial_name
from tensorlift.storage._paths import HADOOP, PathLike, file_error, normalize

_EXTRAS = {"s3": "s3", "gs": "gcs", "hdfs": "hdfs"}
_S3_MAX_PARTS = 10_000
_CODES = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
}
_VERSIONS = ("crc32c", "generation", "ETag", "modification_time")  # On gs://, s3:// and hdfs://.
_DENIED = ("NoCredentialsError", "PartialCredentialsError", "RefreshError")


class Remote:
    """One remote path."""

    def __init__(self, path: PathLike) -> None:
        self.url = normalize(path)
        self.scheme = self.url.partition("://")[0]
        self.has_folders = self.scheme in HADOOP
        kind = _file_system_class(self.scheme)
        self.inner: str = kind._strip_protocol(self.url).rstrip("/") or kind.root_marker
        self.check_name(self.url)
        with self.errors():
            options = {} if self.scheme in ("s3", "gs") else kind._get_kwargs_from_urls(self.url)
            if not self.has_folders:  # Other processes write too, so a listing is never kept.
                options["use_listings_cache"] = False
            self.system = kind(**options)

    def check_name(self, name: str) -> None:
        """The libraries cut a name short at some marks, and would then mean another file."""
        for mark in "?#;" if self.has_folders else ["?versionId="]:
            if mark in name:
                raise file_error(errno.EINVAL, name, f"{self.scheme}:// cannot take {mark!r} here")

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn what a library raises into Python's own file errors, naming the path."""
        try:
            yield
        except Exception as error:
            code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
            if code is None and (
                getattr(error, "code", None) in (401, 403)
                or type(error).__name__ in _DENIED
                or str(error).startswith("Forbidden")
            ):
                code = errno.EACCES
            code = code or getattr(error, "errno", None) or errno.EIO
            detail = None if code == errno.ENOENT else str(error) or type(error).__name__
            raise file_error(code, self.url, detail) from error

    def info(self) -> tuple[bool, int]:
        """Whether it is a folder, and its size."""
        with self.errors():
            info = self.system.info(self.inner)
        return info["type"] == "directory", int(info.get("size") or 0)

    def version(self) -> object:
        with self.errors():
            info = self.system.info(self.inner)
        return next((info[key] for key in _VERSIONS if info.get(key)), None)

    def children(self) -> dict[str, bool]:
        """Each name directly inside, and whether it is a folder."""
        with self.errors():
            listed = self.system.ls(self.inner, detail=True)
        found = {self.relative(item["name"]).rstrip("/"): item["type"] for item in listed}
        found.pop("", None)
        if not found:
            self._require_folder()
        return {name: kind == "directory" for name, kind in found.items()}

    def objects(self) -> list[str]:
        """The keys at any depth, with the empty ones ending in `/` that stand for folders."""
        with self.errors():
            if not self.has_folders:
                return [key for key in self.system.find(self.inner) if key != self.inner]
            keys: list[str] = []
            folders = [self.inner]
            while folders:  # fsspec's own walk passes over a folder that it may not read.
                for item in self.system.ls(folders.pop(), detail=True):
                    (folders if item["type"] == "directory" else keys).append(item["name"])
            return [key for key in keys if key != self.inner]

    def files(self) -> list[str]:
        names = [self.relative(key) for key in self.objects() if not key.endswith("/")]
        if not names:
            self._require_folder()
        return names

    def relative(self, key: str) -> str:
        return key[len(self.inner.rstrip("/")) + 1 :]

    def _require_folder(self) -> None:
        if not self.info()[0]:
            raise file_error(errno.ENOTDIR, self.url)

    def open(self, buffer_size: int = CHUNK) -> BinaryIO:
        is_folder, size = self.info()
        if is_folder:
            raise file_error(errno.EISDIR, self.url)
        with self.errors():
            file = self.system.open(self.inner, "rb", cache_type="none")
        return io.BufferedReader(_Reader(self, file, size), max(1, min(size, buffer_size)))

    def read_range(self, offset: int, count: int) -> bytes:
        with self.errors():
            if not self.has_folders:
                return bytes(self.system.cat_file(self.inner, start=offset, end=offset + count))
        with self.open(buffer_size=1) as file:
            file.seek(offset)
            return file.read(count)

    @contextlib.contextmanager
    def create(self) -> Iterator[BinaryIO]:
        with tempfile.TemporaryDirectory(prefix="tensorlift-") as scratch:
            with Path(scratch, "upload").open("wb") as spool:
                yield spool
            self.upload(Path(spool.name))

    def upload(self, file: Path) -> None:
        """An object appears whole by itself. On HDFS that takes a rename."""
        with contextlib.suppress(FileNotFoundError):
            if self.info()[0]:
                raise file_error(errno.EISDIR, self.url)
        part = max(2 * CHUNK, file.stat().st_size // _S3_MAX_PARTS + 1)
        # The defaults hold up to 500 MB for each upload.
        options = {"s3": {"chunksize": part, "max_concurrency": 3}, "gs": {"chunksize": 2 * CHUNK}}
        with self.errors():
            if not self.has_folders:
                self.system.put_file(os.fspath(file), self.inner, **options.get(self.scheme, {}))
                return
            partial = posixpath.join(posixpath.dirname(self.inner), partial_name())
            try:
                self.system.put_file(os.fspath(file), partial)
                self.system.mv(partial, self.inner, overwrite=True)
            except BaseException:
                with contextlib.suppress(Exception):  # The first failure is the one to report.
                    self.system.rm_file(partial)
                raise

    def copy_within(self, destination: Remote) -> bool:
        """Have the store copy an object itself. False where it cannot."""
        if self.scheme != destination.scheme or self.scheme not in ("s3", "gs"):
            return False
        with destination.errors():
            self.system.cp_file(self.inner, destination.inner)
        return True


class _Reader(io.RawIOBase):
    def __init__(self, remote: Remote, file: Any, size: int) -> None:
        self._remote, self._file, self._size, self._position = remote, file, size, 0
        self.name = remote.url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise file_error(errno.EINVAL, self.name)
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(self._size), b""))

    def _take(self, count: int) -> bytes:
        count = min(count, self._size - self._position)
        if count <= 0:
            return b""
        with self._remote.errors():
            self._file.seek(self._position)
            data = bytes(self._file.read(count))
        if not data:
            raise file_error(errno.EIO, self.name, "The file changed while it was read")
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file.close()
        super().close()


def _file_system_class(scheme: str) -> Any:
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(scheme)
        if scheme in HADOOP and kind.__module__ == "fsspec.implementations.arrow":
            raise ImportError("hdfs-native")  # The fallback needs a JVM, and renames differently.
    except (ImportError, ValueError) as error:
        remedy = (
            f"Install it: pip install 'tensorlift[{_EXTRAS[scheme]}]'"
            if scheme in _EXTRAS
            else "Use a local path, gs://, s3:// or hdfs://."
        )
        raise InputError(f"No file system for {scheme}:// is installed. {remedy}") from error
    return kind
