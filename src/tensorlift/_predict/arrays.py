"""Read `.npz` and `.npy` data sets a row at a time."""

from __future__ import annotations

import contextlib
import itertools
import math
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from tensorlift._convert.requests.fit import has_batch
from tensorlift._convert.requests.samples import MAX_BYTES, Sample, read_arrays
from tensorlift._graph.types import Array, Shape

_UNNAMED = "arr_0"


@dataclass
class _Column:
    file: IO[bytes]
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]

    @classmethod
    def open(cls, file: IO[bytes]) -> _Column:
        short = npy.read_magic(file) == (1, 0)
        return cls(file, *(npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(file))

    def read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if size > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES >> 30} GiB that must be read at once")
        if len(data := self.file.read(size)) < size:
            raise ValueError("it is truncated")
        return np.ndarray(shape, self.dtype, data, order="F" if self.fortran else "C")

    def rows(self) -> Iterator[Array]:
        if self.fortran:  # As pandas leaves it. No row lies in one place.
            yield from self.read(self.shape)
        else:
            yield from (self.read(self.shape[1:]) for _ in range(self.shape[0]))


def read_rows(declared: Mapping[str, Shape], path: str, file: IO[bytes]) -> Iterator[Sample]:
    """A sample for each row if the arrays have the signature's batch dimension, and else one."""
    with contextlib.ExitStack() as stack:
        members = {_UNNAMED: file}
        if zipfile.is_zipfile(file):
            archive = stack.enter_context(zipfile.ZipFile(file))
            if damaged := archive.testzip():  # Or else its rows would be answered first.
                raise ValueError(f"its {damaged} is damaged")
            names = archive.namelist()
            members = {n.removesuffix(".npy"): stack.enter_context(archive.open(n)) for n in names}
        else:
            file.seek(0)
        columns = {key: _Column.open(member) for key, member in members.items()}
        if list(columns) == [_UNNAMED] and len(declared) == 1:
            columns = dict.fromkeys(declared, columns[_UNNAMED])
        batched = {key: c for key, c in columns.items() if _has_rows(declared.get(key), c.shape)}
        counts = {column.shape[0] for column in batched.values()}
        if len(counts) != 1 or any(column.dtype.hasobject for column in columns.values()):
            file.seek(0)
            yield Sample(path, read_arrays(file), is_row=False)
            return
        shared = {key: c.read(c.shape) for key, c in columns.items() if key not in batched}
        rows = zip(*(column.rows() for column in batched.values()), strict=True)
        step = max(_fixed_batch(declared.get(key), c.shape) for key, c in batched.items())
        for start in range(1, counts.pop() + 1, step):
            if step == 1:
                yield Sample(
                    f"{path}, row {start}",
                    shared | dict(zip(batched, next(rows), strict=True)),
                    True,
                )
            else:
                stacked = map(np.stack, zip(*itertools.islice(rows, step), strict=True))
                where = f"{path}, rows {start} to {start + step - 1}"
                yield Sample(where, shared | dict(zip(batched, stacked, strict=True)), False)


def _fixed_batch(declared: Shape, shape: tuple[int, ...]) -> int:
    """How many rows a request must have, where the array holds several such requests."""
    size = declared[0] if declared and len(declared) == len(shape) else None
    return size if size and shape[0] > size and not shape[0] % size else 1


def _has_rows(declared: Shape, shape: tuple[int, ...]) -> bool:
    if declared is None or not shape:
        return bool(shape)
    batched = has_batch(declared, np.empty(1)) or declared[:1] == (1,)
    if (
        len(shape) == len(declared) + 1 or _fixed_batch(declared, shape) > 1
    ):  # A stack of whole requests.
        return True
    return batched and shape != declared[1:]
