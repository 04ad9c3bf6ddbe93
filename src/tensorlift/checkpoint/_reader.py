"""What every kind of checkpoint is to its reader: a mapping, over tensors stored in pieces."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

from tensorlift._errors import InputError
from tensorlift.checkpoint import _types
from tensorlift.checkpoint._format import CheckpointError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Region = Sequence[tuple[int, int]]
Take = Callable[[int], "NDArray[Any]"]
CHUNK = 8 << 20
_MAX_RANK = 254


@dataclass(frozen=True)
class TensorInfo:
    """What the index says of a tensor."""

    dtype: str
    shape: tuple[int, ...]


class Piece(NamedTuple):
    """A stored part of a tensor. `open()` gives a function that takes its next elements."""

    region: list[tuple[int, int]]
    open: Callable[[], Take]


class Checkpoint(Mapping[str, "NDArray[Any]"]):
    """A lazy mapping of names to arrays, from `open`. Each read checks the tensor's crc.

    `prefix` is what the path came to, `notes` say how, and `format` is "name-based",
    "object-based", "v1" or "keras". Strings, and variants in their stored form, are `bytes`.
    """

    prefix: str
    format: str
    notes: tuple[str, ...] = ()
    _infos: dict[str, TensorInfo]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __contains__(self, name: object) -> bool:
        return name in self._infos

    def __getitem__(self, name: str) -> Array:
        return self.read(name)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.prefix!r} of {len(self)} tensors>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the file now. Only a Keras file is held open between reads."""

    def info(self, name: str) -> TensorInfo:
        """A tensor's type and shape, without reading it."""
        return self._infos[name]

    def read(self, name: str, region: Region | None = None) -> Array:
        """A tensor, or the part of it with the given start and length in each dimension."""
        import numpy as np

        region, blocks = self._blocks(name, region)
        shape = [size for _, size in region]
        out = np.empty(math.prod(shape), _types.to_numpy(self.info(name).dtype))
        position = 0
        for block in blocks:
            out[position : position + block.size] = block
            position += block.size
        try:
            return out.reshape(shape)
        except ValueError as error:
            raise self._damaged(name, f"NumPy cannot hold its shape ({error})") from error

    def blocks(self, name: str) -> Iterator[Array]:
        """A tensor of any size as flat arrays of a few MiB, in row-major order.

        Tensors of one shape are cut alike. A bad crc is raised at the latest with the last block.
        """
        return self._blocks(name, None)[1]

    def chunks(self, name: str, region: Region | None = None) -> Iterator[bytes]:
        """The row-major bytes of a tensor of numbers, a few MiB at a time."""
        if self.info(name).dtype in _types.BYTES:
            raise CheckpointError(f"{name!r} is of {self.info(name).dtype}, not of numbers.")
        return (block.tobytes() for block in self._blocks(name, region)[1])

    def check_present(self, name: str) -> None:
        """Raise unless the data files are long enough to hold the tensor."""
        self._pieces(name)

    @abc.abstractmethod
    def _pieces(self, name: str) -> list[Piece]:
        """The stored pieces of a tensor, which are known to be there."""

    def _check(self, name: str) -> None:
        """Raise unless the tensor can be read."""
        for _ in self.blocks(name):
            pass

    def _check_file(self) -> tuple[str, ...]:
        """Check what no one tensor's crc covers. Returns notes on what cannot be checked."""
        return ()

    def _stored_bytes(self, name: str) -> int:
        info = self.info(name)
        return math.prod(info.shape) * _types.SIZES.get(info.dtype, 0)

    def _damaged(self, name: str, cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot read {name!r} from {self.prefix}: {cause}. Copy the files again.", cause
        )

    def _blocks(self, name: str, region: Region | None) -> tuple[Region, Iterator[Array]]:
        info = self.info(name)
        if info.dtype not in _types.NUMBERS or (info.dtype == "variant" and region is not None):
            raise CheckpointError(f"{name!r} is of {info.dtype}, which NumPy cannot hold.")
        wanted = list(region) if region else whole(info.shape)
        if not _lies_in(wanted, info.shape):
            raise InputError(f"{wanted} is no part of {name!r}, whose shape is {info.shape}.")
        pieces = [piece for piece in self._pieces(name) if _overlap(piece.region, wanted)[0]]
        if sum(_overlap(piece.region, wanted)[0] for piece in pieces) != volume(wanted):
            raise self._damaged(name, "its slices do not cover it")
        return wanted, self._assemble(name, wanted, pieces)

    def _assemble(self, name: str, region: Region, pieces: list[Piece]) -> Iterator[Array]:
        """Boxes that follow each other in a tensor also do so in each piece of it.

        So however it was sliced, each piece is read once from start to end.
        """
        import numpy as np

        dtype = self.info(name).dtype
        streams = [_clipped(piece, region) for piece in pieces]
        for box in _boxes(region, 1 << 14 if dtype in _types.BYTES else 1 << 20):
            parts = [(*_overlap(stored, box), take) for stored, take in streams]
            parts = [part for part in parts if part[0]]
            if len(parts) == 1 and parts[0][1] == box:
                yield parts[0][2](volume(box))
                continue
            out = np.empty([size for _, size in box], _types.to_numpy(dtype))
            filled = np.zeros(out.shape, bool)
            for count, part, take in parts:
                out[_relative(part, box)] = take(count).reshape([size for _, size in part])
                filled[_relative(part, box)] = True
            if not filled.all():
                raise self._damaged(name, "its slices do not cover it")
            yield out.reshape(-1)


def checked_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) >= 1 << 63:
        raise CheckpointError("a tensor has an impossible shape")
    return shape


def slice_region(extents: Region, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The region that a slice stands for. A length of -1 is the whole dimension."""
    pairs = zip(extents, shape, strict=False)
    region = [(0, size) if length == -1 else (start, length) for (start, length), size in pairs]
    if len(extents) != len(shape) or not _lies_in(region, shape):
        raise CheckpointError("a slice lies outside its tensor")
    return region


def whole(shape: Sequence[int]) -> list[tuple[int, int]]:
    return [(0, size) for size in shape]


def volume(region: Region) -> int:
    return math.prod(size for _, size in region)


def taking(load: Callable[[], Array]) -> Take:
    """Take from an array, which is loaded at the first call and let go at the last."""
    rest: Array | None = None

    def take(count: int) -> Array:
        nonlocal rest
        rest = load().reshape(-1) if rest is None else rest
        taken, rest = rest[:count], rest[count:] if count < rest.size else None
        return taken

    return take


def _clipped(piece: Piece, region: Region) -> tuple[Region, Take]:
    """The part of a piece that lies in `region`. Its crc covers all of it, so all is read."""
    part = _overlap(piece.region, region)[1]
    if part == piece.region:
        return part, piece.open()

    def load() -> Array:
        array = piece.open()(volume(piece.region)).reshape([size for _, size in piece.region])
        return array[_relative(part, piece.region)]

    return part, taking(load)


def _boxes(region: Region, limit: int) -> Iterator[list[tuple[int, int]]]:
    """Cut a region into boxes of at most `limit` elements, in row-major order."""
    if volume(region) <= limit:
        yield from [list(region)] if volume(region) else []
        return
    (start, size), *rest = region
    rows = max(1, limit // volume(rest))
    for at in range(start, start + size, rows):
        for inner in _boxes(rest, limit):
            yield [(at, min(rows, start + size - at)), *inner]


def _overlap(first: Region, second: Region) -> tuple[int, list[tuple[int, int]]]:
    """How many elements two regions share, and which."""
    pairs = zip(first, second, strict=True)
    shared = [(max(a, b), max(0, min(a + m, b + n) - max(a, b))) for (a, m), (b, n) in pairs]
    return volume(shared), shared


def _lies_in(region: Region, shape: Sequence[int]) -> bool:
    pairs = zip(region, shape, strict=False)
    return len(region) == len(shape) and all(0 <= a <= a + n <= size for (a, n), size in pairs)


def _relative(part: Region, region: Region) -> tuple[slice, ...]:
    pairs = zip(part, region, strict=True)
    return tuple(slice(at - start, at - start + size) for (at, size), (start, _) in pairs)
