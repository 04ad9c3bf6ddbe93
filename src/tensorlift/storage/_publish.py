"""Make a folder appear whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tensorlift.storage import _files
from tensorlift.storage._copying import copy
from tensorlift.storage._listing import list_dir, list_files
from tensorlift.storage._local import sync
from tensorlift.storage._paths import PathLike, is_within, join, local_path
from tensorlift.storage._removing import remove

_PREFIX = ".tensorlift-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def publish_dir(
    dst: PathLike, *, overwrite: bool = False, marker: str | None = None
) -> Iterator[Path]:
    """Yield an empty local folder, which becomes `dst` if the block succeeds.

    Locally that is one rename, and what was there survives any failure. An object store cannot
    rename: there the file `marker` is uploaded last, and nothing is ever overwritten.

        with publish_dir("models/7") as folder:
            (folder / "notes.txt").write_text("whole or not at all")
    """
    import filelock  # Slow to import, and few commands need it.

    check_destination(dst, overwrite=overwrite)
    local = local_path(dst)
    if local is None:
        with tempfile.TemporaryDirectory(prefix=_PREFIX) as scratch:
            yield Path(scratch)
            check_destination(dst, overwrite=overwrite)
            _upload(Path(scratch), dst, marker)
        return
    local = local.resolve()
    local.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(local.parent)
    staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=local.parent))
    try:
        with filelock.FileLock(staging / "lock"):
            (staging / "new").mkdir()
            yield staging / "new"
            for path in [*(staging / "new").rglob("*"), staging / "new"]:
                sync(path)
            check_destination(local, overwrite=overwrite)
            _move_into_place(staging, local, overwrite)
            sync(local.parent)
    finally:
        _clear(staging)


def check_destination(dst: PathLike, *, overwrite: bool) -> None:
    """Raise the error that `publish_dir` would, before any work is done."""
    name = os.fspath(dst)
    local = local_path(dst)
    if local is not None and (is_within(Path.cwd(), local) or is_within(Path.home(), local)):
        raise PermissionError(errno.EPERM, "It is or holds the working or home folder", name)
    if not _files.exists(dst):
        return
    if not _files.is_dir(dst):
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, not a folder", name)
    if not list_dir(dst):
        return
    if local is None:
        raise PermissionError(errno.EPERM, "A remote folder cannot be replaced atomically", name)
    if not overwrite:
        raise FileExistsError(errno.EEXIST, "It already exists", name)


def _move_into_place(staging: Path, dst: Path, overwrite: bool) -> None:
    new = staging / "new"
    if not (overwrite and dst.exists()):
        new.rename(dst)  # Fails if someone else has filled it meanwhile.
    elif not _exchange(new, dst):
        # Between these two renames the old folder is in `old`, from where `_clear` puts it back.
        (staging / "old").mkdir()
        dst.rename(staging / "old" / dst.name)
        new.rename(dst)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False where the system or file system cannot."""
    import ctypes

    swap = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if swap is None:
        return False
    return bool(swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _clear(staging: Path) -> None:
    for old in staging.glob("old/*"):
        if not (staging.parent / old.name).exists():
            old.rename(staging.parent / old.name)
    shutil.rmtree(staging, ignore_errors=True)


def _clear_abandoned(parent: Path) -> None:
    """Remove what killed runs left. A live run holds its lock from before `new` exists."""
    import filelock

    for staging in parent.glob(_PREFIX + "*"):
        with contextlib.suppress(filelock.Timeout, OSError):
            if (staging / "new").exists() or (staging / "old").exists():
                with filelock.FileLock(staging / "lock", timeout=0):
                    _clear(staging)


def _upload(folder: Path, dst: PathLike, marker: str | None) -> None:
    uploaded = []
    try:
        for name in sorted(list_files(folder), key=lambda name: name == marker):
            copy(folder / name, join(dst, name))
            uploaded.append(name)
    except BaseException:
        for name in uploaded:
            with contextlib.suppress(OSError):  # The first failure is the one to report.
                remove(join(dst, name))
        raise
