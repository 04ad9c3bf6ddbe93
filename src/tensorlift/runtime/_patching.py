"""Wrap a function of another library, once."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

_done: set[tuple[object, str, str]] = set()


def wrap(owner: object, name: str, wrapper: Callable[..., Any], *extra: object) -> None:
    """Calls then go to `wrapper(*extra, original, ...)`. A name that has gone is left alone."""
    original = getattr(owner, name, None)
    if original is None or (owner, name, wrapper.__name__) in _done:
        return
    _done.add((owner, name, wrapper.__name__))

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*extra, original, *args, **kwargs)

    setattr(owner, name, call)
