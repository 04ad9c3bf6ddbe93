"""Names and assignment maps, for `tf.compat.v1.train.init_from_checkpoint`."""

from __future__ import annotations

import warnings

from tensorlift._errors import InputError
from tensorlift.checkpoint import _optimizers
from tensorlift.checkpoint._format import OBJECT_GRAPH
from tensorlift.checkpoint._open import open
from tensorlift.checkpoint._rules import (
    Names,
    Rules,
    as_scope,
    as_scopes,
    check_new_name,
    collision,
    ends_with,
    in_scope,
)
from tensorlift.storage._paths import PathLike


def variable_names(
    path: PathLike, *, exclude: Names | None = None, exclude_names: Names | None = None
) -> list[str]:
    """The sorted names, without those that start with a scope or end with a name, in whole parts.

    checkpoint.variable_names("runs/7", exclude="head", exclude_names=["Adam", "Adam_1"])
    """
    return _without(_names(path), exclude, exclude_names)


def init_map(
    path: PathLike,
    *,
    remove_scope: str | None = None,
    prepend_scope: str | None = None,
    exclude: Names | None = None,
    exclude_names: Names | None = None,
) -> dict[str, str]:
    """Each variable's old name to its new: without one scope, and then under another.

    What is excluded goes by the old names.

        names = checkpoint.init_map("runs/7", prepend_scope="teacher", exclude_names="global_step")
        tf.compat.v1.train.init_from_checkpoint("runs/7", names)
    """
    names = _without(_names(path), exclude, exclude_names)
    return _new_names(names, remove_scope, prepend_scope)


def scope_map(
    path: PathLike,
    *,
    remove_scope: str | None = None,
    prepend_scope: str | None = None,
    exclude: Names | None = None,
    exclude_names: Names | None = None,
) -> dict[str, str]:
    """Each old scope to its new, such as `"dense/"` to `"teacher/dense/"`.

    `global_step` and optimizer state are left out. TensorFlow takes a scope for everything in
    it, so variables at the top, or beside one that is excluded, get entries of their own.

        scopes = checkpoint.scope_map("runs/7", prepend_scope="teacher")
        tf.compat.v1.train.init_from_checkpoint("runs/7", scopes)
    """
    everything = _names(path)
    state = _optimizers.state_names(everything)
    names = [name for name in everything if name not in state]
    wanted = _without(names, exclude, [*as_scopes(exclude_names), "global_step"])
    left_out = set(names) - set(wanted)
    found = {}
    for old, new in _new_names(wanted, remove_scope, prepend_scope).items():
        old_scope, new_scope = old.rpartition("/")[0], new.rpartition("/")[0]
        if old_scope and new_scope and not any(in_scope(name, old_scope) for name in left_out):
            found[f"{old_scope}/"] = f"{new_scope}/"
        else:
            found[old] = new
    return found


def _names(path: PathLike) -> list[str]:
    with open(path) as stored:
        for note in stored.notes:  # TensorFlow, given the same path, may read another checkpoint.
            warnings.warn(note, stacklevel=3)
        return sorted(name for name in stored if name != OBJECT_GRAPH)


def _without(names: list[str], scopes: Names | None, endings: Names | None) -> list[str]:
    starts, ends = as_scopes(scopes), as_scopes(endings)
    return [
        name
        for name in names
        if not any(in_scope(name, scope) for scope in starts)
        and not any(ends_with(name, ending) for ending in ends)
    ]


def _new_names(names: list[str], remove: str | None, prepend: str | None) -> dict[str, str]:
    if not names:
        raise InputError("No variable is left to initialise. Exclude less.")
    removing = Rules({remove: ""} if remove and as_scope(remove) else None)
    prepending = Rules({"": prepend} if prepend else None)
    holders: dict[str, str] = {}
    for old in names:
        check_new_name(old, bare := removing.apply(old))
        if (other := holders.setdefault(new := prepending.apply(bare), old)) != old:
            raise collision(other, old, new)
    removing.check_all_used(names)
    return {old: new for new, old in holders.items()}
