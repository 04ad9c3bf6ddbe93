"""Read, check and operate on TensorFlow's checkpoints as streams, without TensorFlow.

A path is a folder, a prefix, any one file of a checkpoint, a SavedModel or a Keras file, on any
file system of `tensorlift.storage`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensorlift import _lazy

if TYPE_CHECKING:
    from tensorlift.checkpoint._average import average
    from tensorlift.checkpoint._backup import backup
    from tensorlift.checkpoint._diff import diff
    from tensorlift.checkpoint._export import export
    from tensorlift.checkpoint._format import CheckpointError
    from tensorlift.checkpoint._inspect import list_tensors as list
    from tensorlift.checkpoint._inspect import show, verify
    from tensorlift.checkpoint._maps import init_map, scope_map, variable_names
    from tensorlift.checkpoint._open import open
    from tensorlift.checkpoint._promote import promote
    from tensorlift.checkpoint._reader import Checkpoint, TensorInfo
    from tensorlift.checkpoint._rename import rename
    from tensorlift.checkpoint._repair import repair
    from tensorlift.checkpoint._results import (
        Copied,
        Diff,
        Listing,
        Renamed,
        Repaired,
        Shown,
        Verified,
        WarmStart,
        Written,
    )
    from tensorlift.checkpoint._strip import strip
    from tensorlift.checkpoint._warm_start import warm_start
    from tensorlift.checkpoint._writer import Writer, create

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "Copied",
    "Diff",
    "Listing",
    "Renamed",
    "Repaired",
    "Shown",
    "TensorInfo",
    "Verified",
    "WarmStart",
    "Writer",
    "Written",
    "average",
    "backup",
    "create",
    "diff",
    "export",
    "init_map",
    "list",
    "open",
    "promote",
    "rename",
    "repair",
    "scope_map",
    "show",
    "strip",
    "variable_names",
    "verify",
    "warm_start",
]

_HOMES = {
    "_average": "average",
    "_backup": "backup",
    "_diff": "diff",
    "_export": "export",
    "_format": "CheckpointError",
    "_inspect": "list=list_tensors show verify",
    "_maps": "init_map scope_map variable_names",
    "_open": "open",
    "_promote": "promote",
    "_reader": "Checkpoint TensorInfo",
    "_rename": "rename",
    "_repair": "repair",
    "_results": "Copied Diff Listing Renamed Repaired Shown Verified WarmStart Written",
    "_strip": "strip",
    "_warm_start": "warm_start",
    "_writer": "Writer create",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.on_first_use(__name__, _HOMES), __all__.copy
