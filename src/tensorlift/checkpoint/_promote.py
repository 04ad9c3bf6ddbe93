"""Make one checkpoint a folder's only one."""

from __future__ import annotations

import contextlib
import os

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift.checkpoint import _commit, _state
from tensorlift.checkpoint._backup import folder_for
from tensorlift.checkpoint._bundle import Bundle
from tensorlift.checkpoint._format import SHARD, CheckpointError
from tensorlift.checkpoint._locate import by_step
from tensorlift.checkpoint._open import open_v2
from tensorlift.checkpoint._repair import still_listed
from tensorlift.checkpoint._results import Copied
from tensorlift.storage._local import partial_name
from tensorlift.storage._paths import PathLike, is_within, local_path, normalize, split


def promote(src: PathLike, dst: PathLike, *, remove_source: bool = False) -> Copied:
    """Make a checkpoint the only one in a folder, whose other files stay.

    The others are removed once its copy has been read back. So is the source, with
    `remove_source`, unless it is the promoted checkpoint itself.

        checkpoint.promote("runs/7/ckpt-31", "runs/7/best")
    """
    stored, folder = open_v2(src), normalize(dst)
    origin, name = split(stored.prefix)
    elsewhere = folder_for(stored, folder)
    if elsewhere and remove_source:
        _commit.check_no_saved_model(origin)
        if _is_alias(origin, folder):
            elsewhere = None
    folder, notes = elsewhere or origin, stored.notes
    _commit.check_writable(folder)
    prefix = storage.join(folder, name)
    stored.check_all_present()
    with _commit.locked(folder):
        if elsewhere:
            _commit.duplicate(stored, prefix, check=True)
        else:
            Bundle(prefix).check_all()  # Again: another run may have held the lock.
            _own_files(prefix)
        _commit.point_state(folder, name, durable=True)
        with_data = (SHARD.fullmatch(file) for file in _commit.listing(folder))
        others = {*_commit.checkpoints(folder), *(found[1] for found in with_data if found)}
        removed = [storage.join(folder, other) for other in by_step(others - {name})]
        removed = [other for other in removed if not _commit.same_prefix(other, prefix)]
        for other in removed:
            _commit.remove(other)
    if remove_source and elsewhere:
        with _commit.locked(origin):
            _retire(stored)
        removed.append(stored.prefix)
    elif remove_source:
        notes += ("The source is the promoted checkpoint itself, and stays.",)
    return Copied(stored.prefix, prefix, tuple(removed), (), notes)


def _is_alias(first: str, second: str) -> bool:
    """Whether two remote paths are one folder, as `hdfs:///a` and `hdfs://name/a` may be."""
    if local_path(first) and local_path(second):
        return False
    probe = partial_name()
    storage.touch(storage.join(second, probe))
    try:
        return storage.exists(storage.join(first, probe))
    finally:
        storage.remove(storage.join(second, probe))


def _own_files(prefix: str) -> None:
    """Replace links to the folder's other checkpoints, such as `best.index`, by real files."""
    for file in _commit.files_of(prefix):
        if (local := local_path(file)) and local.is_symlink() and is_within(file, local.parent):
            partial = local.with_name(partial_name())
            storage.copy(local, partial)
            _commit.sync(str(partial))
            os.replace(partial, local)


def _retire(stored: Bundle) -> None:
    """Remove a checkpoint, after taking it out of its folder's state file."""
    folder, name = split(stored.prefix)
    if Bundle(stored.prefix).index.digest() != stored.index.digest():
        raise InputError(f"{stored.prefix} was saved again meanwhile, so it was not removed.")
    with contextlib.suppress(CheckpointError):  # Then the file is not TensorFlow's, and stays.
        state = _state.read(folder)
        latest = _state.last_part(state.model_checkpoint_path)
        listed = still_listed(folder, state)
        if name in [latest, *listed]:
            left = [other for other in listed if other != name]
            left = left or by_step(set(_commit.checkpoints(folder)) - {name})[-1:]
            if left:
                _commit.point_state(
                    folder, latest if latest in left else left[-1], left, durable=True
                )
            else:
                storage.remove(storage.join(folder, _state.FILE))
    _commit.remove(stored.prefix)
