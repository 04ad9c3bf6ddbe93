"""The local file system."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensorlift.storage._paths import file_error

CHUNK = 8 << 20
_KEEP_SIZE = 1


def partial_name() -> str:
    """A hidden name for a file that is not whole yet."""
    return f".{os.urandom(16).hex()}.partial"


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise file_error(errno.ENOTDIR, error.filename) from None


@contextlib.contextmanager
def create(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write beside `path`, and rename into place on success."""
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    if old and not stat.S_ISREG(old.st_mode):  # A pipe or /dev/null must not be renamed over.
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    make_folder(target.parent)
    partial = target.with_name(partial_name())
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    partial.chmod(stat.S_IMODE(old.st_mode))
            yield file
        if old:  # Or a power cut could leave neither the old contents nor the new.
            sync(partial)
        os.replace(partial, target)
    except OSError as error:
        if error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with contextlib.suppress(OSError):  # It is gone, or the first failure is the one to show.
            partial.unlink()


def copy_file(source: Path, destination: Path) -> None:
    with source.open("rb") as reader:
        found = os.fstat(reader.fileno())
        with create(destination, mode=found.st_mode & 0o777 | 0o200) as writer:
            _reserve(writer.fileno(), found.st_size)
            # The kernel copies without passing through us, or shares the blocks where it can.
            # Wherever it gives up, the plain copy goes on, and meets any real fault again.
            with contextlib.suppress(OSError, AttributeError):
                while os.copy_file_range(reader.fileno(), writer.fileno(), 8 * CHUNK):
                    pass
            shutil.copyfileobj(reader, writer, CHUNK)


def _reserve(descriptor: int, size: int) -> None:
    """Ask for a large file's blocks at once, which is faster than one by one. It may say no.

    `os.posix_fallocate` would not: where the file system cannot, it writes to every block.
    """
    if sys.platform == "linux" and size > 8 * CHUNK:
        import ctypes

        if reserve := getattr(ctypes.CDLL(None), "fallocate64", None):
            reserve(descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))


def sync(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Each name at any depth, and whether it is a folder. Links are followed."""
    real = folder.resolve()
    if real in above:
        raise file_error(errno.ELOOP, folder, "A link points at a folder that holds it")
    with os.scandir(folder) as entries:
        children = [(entry.name, entry.is_dir()) for entry in entries]
    for name, is_folder in children:
        yield name, is_folder
        if is_folder:
            for inner, kind in walk(folder / name, (*above, real)):
                yield f"{name}/{inner}", kind
