"""Read a V2 checkpoint, which TensorFlow calls a tensor bundle."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

from tensorlift import storage
from tensorlift.checkpoint import _format, _types
from tensorlift.checkpoint._format import CheckpointError
from tensorlift.checkpoint._index import Index
from tensorlift.checkpoint._reader import CHUNK, Array, Checkpoint, Piece, Take, volume
from tensorlift.storage._files import read_range

_READ_AHEAD = 64 << 10
_MAX_INDEX = 1 << 30


class Bundle(Checkpoint):
    def __init__(self, prefix: str, index: Index | None = None) -> None:
        """Read the index at `prefix`, or use one that is not there yet."""
        self.prefix = prefix
        self.index_bytes = b""
        try:
            if index is None:
                if (size := storage.size(f"{prefix}.index")) > _MAX_INDEX:
                    raise CheckpointError("it is too large for a checkpoint index")
                self.index_bytes = read_range(f"{prefix}.index", 0, size)
                index = Index.parse(self.index_bytes)
            self.index, self._infos = index, index.infos()
        except CheckpointError as error:
            raise CheckpointError(f"Cannot read {prefix}.index: {error}. Copy it again.") from error
        self.format = "object-based" if _format.OBJECT_GRAPH in self else "name-based"
        self._sizes: dict[int, int] = {}

    def shard_path(self, shard: int) -> str:
        return _format.shard_name(self.prefix, shard, self.index.shards)

    def check_all_present(self) -> None:
        for name in self:
            self._stored(name)

    def check_all(self) -> None:
        """Raise unless every tensor has its crc."""
        seen = set()
        for name in self:
            if (identity := self.identity(name)) not in seen:
                self._check(name)
                seen.add(identity)

    def identity(self, name: str) -> bytes:
        """Equal for two names of the very same bytes."""
        self._parts(name)
        return b"".join(entry.SerializeToString() for _, entry in self.index.rows(name, name))

    def stored_chunks(self, name: str, entry: Any) -> Iterator[bytes]:
        """The bytes of one of a tensor's entries as they are in the file, with the crc checked."""
        cursor = self._cursor(name, entry)
        if self.info(name).dtype in _types.BYTES:  # Their crc is not simply that of their bytes.
            self._check(name)
            yield from cursor.chunks(entry.size)
            return
        while cursor.left:
            yield cursor.checked(min(CHUNK, cursor.left))
        cursor.finish(entry.crc32c)

    def bytes_of(self, name: str) -> bytes:
        """A scalar string, without NumPy."""
        if self.info(name).dtype != "string" or self.info(name).shape:
            raise self._damaged(name, "it is not one string")
        (value,) = self._strings(name, self._stored(name)[0][1], 1, keep=True)
        return value

    def _stored_bytes(self, name: str) -> int:
        entry = self.index.entries[_format.to_key(name)]
        if entry.slices and self.info(name).dtype in _types.BYTES:
            return sum(piece.size for _, piece in self._parts(name))
        return super()._stored_bytes(name) if entry.slices else int(entry.size)

    def _parts(self, name: str) -> list[tuple[list[tuple[int, int]], Any]]:
        try:
            return self.index.stored(name)
        except CheckpointError as error:
            raise self._damaged(name, str(error)) from error

    def _stored(self, name: str) -> list[tuple[list[tuple[int, int]], Any]]:
        """The pieces of a tensor, once it is clear that the files hold as much as they claim."""
        dtype, parts = self.info(name).dtype, self._parts(name)
        for region, entry in parts:
            path = self.shard_path(entry.shard_id)
            if entry.shard_id not in self._sizes:
                try:
                    self._sizes[entry.shard_id] = storage.size(path)
                except FileNotFoundError as error:
                    raise self._damaged(name, f"{path} is missing") from error
            if entry.offset + entry.size > (available := self._sizes[entry.shard_id]):
                raise self._damaged(name, f"{path} is truncated at {available:,} bytes")
            needed = volume(region) * _types.SIZES.get(dtype, 1)
            if entry.size != needed if dtype in _types.SIZES else entry.size < needed:
                raise self._damaged(name, "its size does not match its shape")
        return parts

    def _pieces(self, name: str) -> list[Piece]:
        return [
            Piece(region, functools.partial(self._open, name, entry, volume(region)))
            for region, entry in self._stored(name)
        ]

    def _check(self, name: str) -> None:
        dtype, parts = self.info(name).dtype, self._stored(name)
        if sum(volume(region) for region, _ in parts) != math.prod(self.info(name).shape):
            raise self._damaged(name, "its slices do not cover it")
        for region, entry in parts:
            if dtype in _types.BYTES:
                read = self._strings if dtype == "string" else self._variants
                collections.deque(read(name, entry, volume(region), keep=False), maxlen=0)
            else:
                cursor = self._cursor(name, entry)
                cursor.skip(entry.size)
                cursor.finish(entry.crc32c)

    def _open(self, name: str, entry: Any, count: int) -> Take:
        import numpy as np

        dtype = self.info(name).dtype
        if dtype in _types.BYTES:
            read = self._strings if dtype == "string" else self._variants
            items = read(name, entry, count, keep=True)
            return lambda wanted: np.fromiter(itertools.islice(items, wanted), object, wanted)
        cursor, kind = self._cursor(name, entry), _types.to_numpy(dtype)

        def take(wanted: int) -> Array:
            data = cursor.checked(wanted * kind.itemsize)
            if not cursor.left:
                cursor.finish(entry.crc32c)
            return np.frombuffer(data, kind)

        return take

    def _strings(self, name: str, entry: Any, count: int, *, keep: bool) -> Iterator[bytes]:
        """The file has all the lengths, their crc, and then the strings."""
        cursor, total = self._cursor(name, entry), 0
        for _ in range(count):
            total += (length := cursor.varint())
            cursor.crc = _format.extend_crc(cursor.crc, _format.length_bytes(length))
        cursor.expect_crc()
        if total != cursor.left:
            raise self._damaged(name, "its size does not match its strings")
        if not keep or not count:
            cursor.skip(total)
            cursor.finish(entry.crc32c)
            return
        lengths = self._cursor(name, entry)
        for number in range(1, count + 1):
            item = cursor.checked(lengths.varint())
            if number == count:
                cursor.finish(entry.crc32c)
            yield item

    def _variants(self, name: str, entry: Any, count: int, *, keep: bool) -> Iterator[bytes]:
        """For each element the file has its length, its bytes and the crc so far."""
        cursor = self._cursor(name, entry)
        for number in range(1, count + 1):
            length = cursor.varint()
            cursor.crc = _format.extend_crc(cursor.crc, struct.pack("<Q", length))
            item = cursor.checked(length if keep else 0)
            cursor.skip(length - len(item))
            cursor.expect_crc()
            if number == count:
                cursor.finish(entry.crc32c)
            yield item

    def _cursor(self, name: str, entry: Any) -> _Cursor:
        ahead = _READ_AHEAD if self.info(name).dtype in _types.BYTES else 0
        fail = functools.partial(self._damaged, name)
        return _Cursor(self.shard_path(entry.shard_id), entry, ahead, fail)


class _Cursor:
    """Reads the bytes of one entry from start to end, and keeps their crc. It holds no file."""

    def __init__(self, path: str, entry: Any, ahead: int, fail: Callable[[str], Exception]) -> None:
        self._path, self._ahead, self._fail = path, ahead, fail
        self._end, self._buffer, self._used = entry.offset + entry.size, b"", 0
        self.left: int = entry.size
        self.crc = 0

    def read(self, count: int) -> bytes:
        if count > self.left:
            raise self._fail("it fails its checksum")
        if self._used + count > len(self._buffer):
            size = min(max(count, self._ahead), self.left)
            self._buffer, self._used = read_range(self._path, self._end - self.left, size), 0
            if len(self._buffer) != size:
                raise self._fail(f"{self._path} is truncated")
        data = self._buffer[self._used : self._used + count]
        self._used, self.left = self._used + count, self.left - count
        if self._used == len(self._buffer):
            self._buffer, self._used = b"", 0
        return data

    def chunks(self, count: int) -> Iterator[bytes]:
        return (self.read(min(CHUNK, count - done)) for done in range(0, count, CHUNK))

    def checked(self, count: int) -> bytes:
        data = self.read(count)
        self.crc = _format.extend_crc(self.crc, data)
        return data

    def skip(self, count: int) -> None:
        for chunk in self.chunks(count):
            self.crc = _format.extend_crc(self.crc, chunk)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            (byte,) = self.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self._fail("it fails its checksum")

    def expect_crc(self) -> None:
        expected = struct.pack("<I", _format.mask(self.crc))
        if self.checked(4) != expected:
            raise self._fail("it fails its checksum")

    def finish(self, stored_crc: int) -> None:
        if self.left or _format.mask(self.crc) != stored_crc:
            raise self._fail("it fails its checksum")
