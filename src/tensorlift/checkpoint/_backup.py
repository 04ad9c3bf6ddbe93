"""Keep a checked copy of one checkpoint."""

from __future__ import annotations

import contextlib

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift.checkpoint import _commit, _ledger
from tensorlift.checkpoint._bundle import Bundle
from tensorlift.checkpoint._format import SHARD, CheckpointError
from tensorlift.checkpoint._locate import by_step
from tensorlift.checkpoint._open import open_v2
from tensorlift.checkpoint._results import Copied
from tensorlift.storage._paths import PathLike, normalize, split

_BACKUPS, _KEPT = ".tensorlift-backup.json", "kept"


def backup(src: PathLike, dst: PathLike, *, keep: bool = False) -> Copied:
    """Copy one checkpoint into a folder, read the copy back, and only then remove the old backup.

    With `keep` the old backup stays for good. A checkpoint that `backup` did not put there is
    never removed.

        checkpoint.backup("runs/7", "gs://bucket/backups/7")
    """
    stored, folder = open_v2(src), normalize(dst)
    name = split(stored.prefix)[1]
    if folder_for(stored, folder) is None:
        raise InputError(
            f"{folder} is where {name} is, so that is no backup. Choose another folder."
        )
    prefix, ledger = storage.join(folder, name), storage.join(folder, _BACKUPS)
    stored.check_all_present()
    with _commit.locked(folder):
        ours = _ledger.read(ledger).get("backups")
        ours = ours if isinstance(ours, list) and not keep else []
        old = {other: _digest(storage.join(folder, other)) for other in _commit.checkpoints(folder)}
        replaceable = [[other, digest] for other, digest in old.items() if [other, digest] in ours]
        new, kept = [name, stored.index.digest()], []
        is_same = old.get(name) == new[1] and not _commit.has_other_meta(prefix, stored.prefix)
        if name in old and not is_same and [name, old[name]] not in replaceable:
            kept.append(_set_aside(prefix))
        # One that was there for good, and is the same as the new, stays for good.
        is_ours = new in replaceable or not is_same
        # A stopped run may have left the data of one whose index is gone.
        gone = [pair for pair in ours if _is_orphan(pair, folder, old)]
        _ledger.write(ledger, backups=[*replaceable, *gone, *[new] * is_ours])
        _commit.duplicate(stored, prefix, check=True)
        removed = [other for other, _ in replaceable + gone if other != name]
        staying = by_step(set(old) - {name, *removed})
        _commit.point_state(folder, name, staying, durable=True)
        for other in removed:
            _commit.remove(storage.join(folder, other))
        _ledger.write(ledger, backups=[new] * is_ours)
    kept += [storage.join(folder, other) for other in staying]
    paths = tuple(storage.join(folder, other) for other in removed)
    return Copied(stored.prefix, prefix, paths, tuple(kept), stored.notes)


def folder_for(stored: Bundle, destination: str) -> str | None:
    """The folder to copy into, or None if the checkpoint is there already."""
    if destination.strip():
        if _commit.same_folder(split(stored.prefix)[0], destination):
            return None
        stem = destination.removesuffix(".index")
        if _commit.same_prefix(stored.prefix, stem):
            return None
        if storage.exists(f"{stem}.index") and not storage.is_dir(destination):
            raise InputError(f"{destination} is a checkpoint. Name a folder.")
    _commit.check_writable(destination)
    return destination


def _digest(prefix: str) -> str:
    with contextlib.suppress(CheckpointError):
        return Bundle(prefix).index.digest()
    return "unreadable"


def _is_orphan(pair: object, folder: str, present: dict[str, str]) -> bool:
    if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
        return False
    found = (SHARD.fullmatch(file) for file in _commit.listing(folder))
    return pair[0] not in present and any(shard and shard[1] == pair[0] for shard in found)


def _set_aside(prefix: str) -> str:
    """Keep a checkpoint in a folder below, since the new one needs its name."""
    folder, name = split(prefix)
    inner = _ledger.numbered(folder, _KEPT)[1]
    try:
        old = Bundle(prefix)
    except CheckpointError:
        for file in _commit.files_of(prefix):
            if storage.exists(file):
                storage.copy(file, storage.join(inner, split(file)[1]))
    else:
        _commit.duplicate(old, storage.join(inner, name), link=True)
        _commit.point_state(inner, name, durable=True)
    return storage.join(inner, name)
