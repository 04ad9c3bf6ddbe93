"""Run file operations side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tensorlift._errors import InputError

PARALLELISM = 8
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def each(
    action: Callable[[_Item], _Result], items: Sequence[_Item], parallelism: int = PARALLELISM
) -> list[_Result]:
    """The results in order. After a failure nothing more starts, and none is left running."""
    if parallelism < 1:
        raise InputError(f"parallelism is {parallelism}. It must be at least 1.")
    if parallelism == 1 or len(items) < 2:
        return [action(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(parallelism) as pool:
        return list(pool.map(action, items))
