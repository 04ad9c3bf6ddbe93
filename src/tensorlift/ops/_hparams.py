"""Settings that cannot change once they are read."""

from __future__ import annotations

import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from tensorlift._errors import InputError
from tensorlift.storage._paths import normalize

if TYPE_CHECKING:
    import argparse

_STORAGE_PATH = re.compile(r"~/|(gs|gcs|s3a?|hdfs|viewfs|file):/", re.IGNORECASE)


def hparams(values: argparse.Namespace | types.SimpleNamespace | Mapping[str, Any]) -> HParams:
    """A frozen copy of a `Namespace` or a mapping, with attribute access. It needs no TensorFlow.

    >>> params = hparams({"rate": 0.1, "net": {"sizes": [64, 8]}, "data": "gcs://bucket/clicks/"})
    >>> params.rate, params.net.sizes, params["data"]
    (0.1, (64, 8), 'gs://bucket/clicks')

    Mappings, lists and sets are frozen at every depth. Each `Path`, and each string that is a
    storage URL or begins with `~/`, becomes a string in one spelling. No file is looked at.
    """
    if not (isinstance(values, Mapping) or _is_namespace(values)):
        raise InputError(
            f"Expected an argparse.Namespace or a mapping, not a {type(values).__name__}. "
            "For a dataclass, pass dataclasses.asdict(it)."
        )
    return HParams(values if isinstance(values, Mapping) else vars(values))


class HParams(Mapping[str, Any]):
    """What `hparams` returns. A key that is also a method, such as `items`, needs `[ ]`."""

    __slots__ = ("__values",)
    __values: dict[str, Any]

    def __init__(self, values: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        frozen = {key: _freeze(value) for key, value in dict(values).items()}
        object.__setattr__(self, "_HParams__values", frozen)

    def to_dict(self) -> dict[str, Any]:
        """A copy in plain dicts and lists, as `json.dumps` takes."""
        return {key: _thaw(value) for key, value in self.items()}

    def __getitem__(self, key: str) -> Any:
        return self.__values[key]

    def __getattr__(self, name: str) -> Any:
        if name in self.__values:
            return self.__values[name]
        raise AttributeError(f"No hyperparameter is named {name!r}. There are {list(self)}.")

    def __iter__(self) -> Iterator[str]:
        return iter(self.__values)

    def __len__(self) -> int:
        return len(self.__values)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(key for key in self if isinstance(key, str))]

    def __repr__(self) -> str:
        return f"hparams({self.__values!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return hparams, (self.__values,)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(
            f"hparams are frozen. Make new ones: hparams({{**old, {name!r}: ...}})"
        )

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"hparams are frozen. Make new ones without {name!r}.")


def _is_namespace(value: object) -> bool:
    argparse = sys.modules.get("argparse")  # Not worth importing: whoever has a Namespace did.
    return isinstance(value, (types.SimpleNamespace, argparse.Namespace if argparse else ()))


def _freeze(value: Any) -> Any:
    if isinstance(value, Mapping) or _is_namespace(value):
        return hparams(value)
    if isinstance(value, list | tuple):
        items = [_freeze(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, set | frozenset):
        return frozenset(map(_freeze, value))
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _STORAGE_PATH.match(value)):
        return normalize(value)
    return value


def _thaw(value: Any) -> Any:
    if isinstance(value, HParams):
        return value.to_dict()
    if isinstance(value, frozenset):
        value = tuple(sorted(value, key=repr))
    return [_thaw(item) for item in value] if isinstance(value, tuple) else value
