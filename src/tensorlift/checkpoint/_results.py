"""What the checkpoint functions return. Each has `to_dict()`, which is what `--json` prints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorlift._records.base import Record


@dataclass(frozen=True)
class ListedTensor(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class ScopeSize(Record):
    """The tensors in one scope. Those at the top are in the scope ""."""

    name: str
    tensors: int
    elements: int
    bytes: int


@dataclass(frozen=True)
class Listing(Record):
    prefix: str
    format: str
    tensors: tuple[ListedTensor, ...]
    scopes: tuple[ScopeSize, ...]
    elements: int
    bytes: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Statistics(Record):
    """One tensor. The figures are of its finite values, and of the magnitudes of complex ones.

    `first` has its first values. Strings have no figures.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    first: tuple[Any, ...]
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    zeros: int = 0
    nans: int = 0
    infinities: int = 0


@dataclass(frozen=True)
class Shown(Record):
    prefix: str
    tensors: tuple[Statistics, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Finding(Record):
    """What is the matter with one tensor. `kind` is one word for programs, `detail` for people."""

    name: str
    kind: str
    detail: str


@dataclass(frozen=True)
class Verified(Record):
    """The kinds of problem are "damaged", "not_finite" and "unreachable"."""

    prefix: str
    passed: bool
    tensors: int
    problems: tuple[Finding, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Diff(Record):
    """The kinds of change are "dtype", "shape" and "values". `same` counts the rest."""

    first: str
    second: str
    equal: bool
    same: int
    only_in_first: tuple[str, ...]
    only_in_second: tuple[str, ...]
    changed: tuple[Finding, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Renamed(Record):
    """`renamed` has (old, new) names, and `moved` the same for the edges of an object graph."""

    source: str
    destination: str
    written: bool
    renamed: tuple[tuple[str, str], ...] = ()
    moved: tuple[tuple[str, str], ...] = ()
    dropped: tuple[str, ...] = ()
    backup: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Copied(Record):
    """A backup or a promotion. `removed` and `kept` are the prefixes of other checkpoints."""

    source: str
    destination: str
    removed: tuple[str, ...]
    kept: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Repaired(Record):
    """`checkpoints` are those that the state file now lists, with `latest` last."""

    file: str
    changed: bool
    latest: str
    checkpoints: tuple[str, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Written(Record):
    """A checkpoint or file made from others: what it holds, and what it leaves out."""

    sources: tuple[str, ...]
    destination: str
    written: bool
    tensors: int
    bytes: int
    dropped: tuple[str, ...]
    dropped_bytes: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class WarmStart(Record):
    """`loaded` has (variable, tensor) names.

    `missing`, `excluded` and `mismatched` are of the model's variables, and `unused` is of the
    checkpoint's tensors. The kinds of mismatch are "shape" and "dtype".
    """

    prefix: str
    loaded: tuple[tuple[str, str], ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: tuple[Finding, ...]
    excluded: tuple[str, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [f"Loaded {len(self.loaded)} variables from {self.prefix}."]
        mismatched = [f"{found.name} ({found.detail})" for found in self.mismatched]
        groups = {"Missing": self.missing, "Mismatched": mismatched, "Excluded": self.excluded}
        for title, names in {**groups, "Unused": self.unused}.items():
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            lines += [f"{title}: {', '.join(names[:5])}{more}"] if names else []
        return "\n".join([*lines, *self.notes])
