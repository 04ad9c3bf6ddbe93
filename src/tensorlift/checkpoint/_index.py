"""The index of a V2 checkpoint: where each tensor's bytes are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from tensorlift.checkpoint import _format, _table, _types
from tensorlift.checkpoint._format import CheckpointError
from tensorlift.checkpoint._reader import TensorInfo, checked_shape, slice_region, whole


@dataclass(frozen=True)
class Index:
    shards: int
    entries: dict[bytes, Any]

    @staticmethod
    def parse(data: bytes) -> Index:
        """Read an index, and refuse one whose entries contradict each other."""
        rows = iter(_table.parse(data))
        key, value = next(rows, (None, b""))
        try:
            header = _format.Header.FromString(value)
            if key != b"" or header.num_shards < 1 or header.endianness:
                raise CheckpointError("it has no little-endian V2 header")
            if header.version.min_consumer > 1:
                raise CheckpointError("it needs a newer reader than this one")
            index = Index(header.num_shards, {k: _format.Entry.FromString(v) for k, v in rows})
        except DecodeError as error:
            raise CheckpointError("an entry is malformed") from error
        index._check_extents()
        return index

    def serialize(self) -> bytes:
        header = _format.Header(num_shards=self.shards, version={"producer": 1})
        rows = {b"": header, **self.entries}
        return _table.build({key: row.SerializeToString() for key, row in rows.items()})

    def digest(self) -> str:
        """Stands for the names, places and crcs of the tensors, whatever the files are called."""
        import hashlib

        return hashlib.sha256(Index(1, self.entries).serialize()).hexdigest()

    def infos(self) -> dict[str, TensorInfo]:
        return {
            _format.to_name(key): TensorInfo(_types.name(entry.dtype), _shape(entry))
            for key, entry in self.entries.items()
            if not key.startswith(b"\0")
        }

    def used_shards(self) -> set[int]:
        return {entry.shard_id for entry in self.entries.values() if not entry.slices}

    def stored(self, name: str) -> list[tuple[list[tuple[int, int]], Any]]:
        """Each stored piece of a tensor: its region and its entry."""
        key = _format.to_key(name)
        entry = self.entries[key]
        shape = _shape(entry)
        if not entry.slices:
            return [(whole(shape), entry)]
        pieces, places = [], set()
        for extents in map(_format.slice_extents, entry.slices):
            region = slice_region(extents, shape)
            piece = self.entries.get(_format.slice_key(key, extents))
            if piece is None or piece.slices or piece.dtype != entry.dtype:
                raise CheckpointError("one of its slices is missing")
            if piece.size and (piece.shard_id, piece.offset) in places:
                raise CheckpointError("two of its slices are the same bytes")
            places.add((piece.shard_id, piece.offset) if piece.size else None)
            pieces.append((region, piece))
        return pieces

    def rows(self, name: str, new_name: str) -> Iterator[tuple[bytes, Any]]:
        """The rows of a tensor and of its slices, under a new name."""
        old, new = _format.to_key(name), _format.to_key(new_name)
        yield new, self.entries[old]
        for extents in map(_format.slice_extents, self.entries[old].slices):
            yield _format.slice_key(new, extents), self.entries[_format.slice_key(old, extents)]

    def renamed(self, pairs: Iterable[tuple[str, str]]) -> Index:
        """An index of the same bytes, with each tensor that is listed under its second name."""
        return Index(self.shards, dict(row for pair in pairs for row in self.rows(*pair)))

    def _check_extents(self) -> None:
        """Two names may share their bytes. Any other overlap would multiply the work of reading."""
        extents = set()
        for entry in self.entries.values():
            if min(entry.offset, entry.size) < 0 or not 0 <= entry.shard_id < self.shards:
                raise CheckpointError("a tensor lies outside its files")
            if entry.size:
                extents.add((entry.shard_id, entry.offset, entry.size))
        for (shard, offset, size), following in itertools.pairwise(sorted(extents)):
            if following[:2] < (shard, offset + size):
                raise CheckpointError("two tensors overlap")


def _shape(entry: Any) -> tuple[int, ...]:
    return checked_shape(dim.size for dim in entry.shape.dim)
