"""Compare two checkpoints."""

from __future__ import annotations

import math

from tensorlift._errors import InputError
from tensorlift.checkpoint import _types
from tensorlift.checkpoint._format import OBJECT_GRAPH
from tensorlift.checkpoint._inspect import select
from tensorlift.checkpoint._objects import graph_of
from tensorlift.checkpoint._open import open
from tensorlift.checkpoint._reader import Array, Checkpoint
from tensorlift.checkpoint._results import Diff, Finding
from tensorlift.checkpoint._rules import Names
from tensorlift.storage._paths import PathLike


def diff(
    first: PathLike,
    second: PathLike,
    *,
    scopes: Names | None = None,
    exclude: Names | None = None,
    values: bool = True,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Diff:
    """Compare names, types, shapes and values. The values are read: equal crcs prove too little.

    Floats agree within `atol + rtol * abs(second)`, and NaN with NaN. The rest must be equal.

        changed = checkpoint.diff("runs/7/ckpt-1", "runs/7/ckpt-2", scopes="encoder").changed
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise InputError(f"The tolerances are {rtol} and {atol}. Give numbers that are 0 or more.")
    if (rtol or atol) and not values:
        raise InputError("--rtol and --atol are for values. Leave them out, or --no-values.")
    with open(first) as one, open(second) as other:
        names = select(sorted({*one, *other} - {OBJECT_GRAPH}), scopes, exclude)
        both = [name for name in names if name in one and name in other]
        changed = []
        for name in both:
            a, b = one.info(name), other.info(name)
            if a.shape != b.shape:
                changed.append(Finding(name, "shape", f"{list(a.shape)} and {list(b.shape)}"))
            elif a.dtype != b.dtype:
                changed.append(Finding(name, "dtype", f"{a.dtype} and {b.dtype}"))
            elif values and (detail := _compare(one, other, name, rtol, atol)):
                changed.append(Finding(name, "values", detail))
        notes = tuple(dict.fromkeys(one.notes + other.notes))
        equal = len(both) == len(names) and not changed
        if equal and values and not (scopes or exclude) and _paths(one) != _paths(other):
            notes += ("The object graphs differ, so the two may restore to different attributes.",)
        return Diff(
            one.prefix,
            other.prefix,
            equal,
            same=len(both) - len(changed),
            only_in_first=tuple(name for name in names if name not in other),
            only_in_second=tuple(name for name in names if name not in one),
            changed=tuple(changed),
            notes=notes,
        )


def _compare(one: Checkpoint, other: Checkpoint, name: str, rtol: float, atol: float) -> str | None:
    import numpy as np

    info = one.info(name)
    count, largest = 0, 0.0
    for a, b in zip(one.blocks(name), other.blocks(name), strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            unequal = a != b
            if not unequal.any():
                continue
            a, b = a[unequal], b[unequal]
            if _types.is_inexact(info.dtype):
                a, b = _types.widen(a), _types.widen(b)
                apart = ~np.isclose(a, b, rtol=rtol, atol=atol, equal_nan=True)
                a, b = a[apart], b[apart]
            count += a.size
            if a.size and info.dtype not in _types.BYTES:
                largest = float(np.maximum(largest, _distance(a, b).max()))
    if not count:
        return None
    by = "" if info.dtype in _types.BYTES else f", by up to {largest:.3g}"
    return f"{count:,} of {math.prod(info.shape):,} differ{by}"


def _distance(a: Array, b: Array) -> Array:
    import numpy as np

    if a.dtype.kind in "iu":  # Exact where float64 is not. The wrap-around of uint64 cancels.
        return np.subtract(np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64))
    return np.asarray(np.abs(_types.widen(a) - _types.widen(b)))


def _paths(stored: Checkpoint) -> dict[str, str] | None:
    """Where each key would be restored to."""
    if (graph := graph_of(stored)) is None:
        return None
    paths = graph.paths_with_slots()
    return {key: paths.get(node, "") for key, node in graph.owners.items()}
