"""The index file: a LevelDB table of sorted keys and values."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping

import cramjam

from tensorlift.checkpoint._format import CheckpointError, extend_crc, mask, read_varints, varint

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER, _TRAILER = 48, 5
_BLOCK_SIZE = 262_144
_RAW, _SNAPPY = 0, 1
_MAX_SNAPPY = 22  # At best, three bytes of snappy stand for 64.
_MAX_GROWTH, _ENTRY_COST = 256, 256  # Bytes of memory: for each in the file, and for each entry.
_Pairs = list[tuple[bytes, bytes]]


class Table:
    """Reads a table through `read(offset, size)`, a block at a time, with each crc checked.

    Snappy and shared key prefixes both let a few bytes stand for very many. So a block may not
    unfold to more than a fixed multiple of its size, and no two blocks may overlap.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._end = read, size - _FOOTER
        footer = read(self._end, _FOOTER) if size >= _FOOTER else b""
        if not footer.endswith(MAGIC):
            raise CheckpointError("it is cut short, or is no checkpoint index")
        (_, _, offset, length), _ = read_varints(footer, 0, 4)
        self._last_keys: list[bytes] = []
        self._blocks: list[tuple[int, int]] = []
        self._last: tuple[int, dict[bytes, bytes]] = (-1, {})
        free = 0
        for key, handle in self._entries(offset, length):
            (offset, length), _ = read_varints(handle, 0, 2)
            if offset < free:
                raise CheckpointError("its blocks overlap")
            free = offset + length + _TRAILER
            self._last_keys.append(key)
            self._blocks.append((offset, length))

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        previous = None
        for block in self._blocks:
            for key, value in self._entries(*block):
                if previous is not None and key <= previous:
                    raise CheckpointError("its keys are out of order")
                previous = key
                yield key, value

    def get(self, key: bytes) -> bytes | None:
        index = bisect.bisect_left(self._last_keys, key)
        if index != self._last[0]:
            entries = self._entries(*self._blocks[index]) if index < len(self._blocks) else ()
            self._last = index, dict(entries)
        return self._last[1].get(key)

    def _entries(self, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
        block, room = self._block(offset, size), _MAX_GROWTH * (size + _TRAILER)
        end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
        if end < 0:
            raise CheckpointError("a block is shorter than its own ending")
        position, key = 0, b""
        while position < end:
            (shared, own, length), position = read_varints(block, position, 3)
            if shared > len(key) or position + own + length > end:
                raise CheckpointError("an entry runs past its block")
            if (room := room - shared - own - _ENTRY_COST) < 0:
                raise CheckpointError("a block unfolds to far more than its size")
            key = key[:shared] + block[position : position + own]
            position += own + length
            yield key, block[position - length : position]

    def _block(self, offset: int, size: int) -> bytes:
        if offset + size + _TRAILER > self._end:
            raise CheckpointError("a block lies outside the file")
        contents, trailer = self._read(offset, size), self._read(offset + size, _TRAILER)
        if trailer[1:] != struct.pack("<I", mask(extend_crc(extend_crc(0, contents), trailer[:1]))):
            raise CheckpointError("a block fails its checksum")
        if trailer[0] == _RAW:
            return contents
        if trailer[0] == _SNAPPY and read_varints(contents, 0, 1)[0][0] <= _MAX_SNAPPY * size:
            with contextlib.suppress(cramjam.DecompressionError):
                return bytes(cramjam.snappy.decompress_raw(contents))
        raise CheckpointError("a block cannot be decompressed")


def parse(data: bytes) -> Table:
    """The table in a file that is already in memory."""
    return Table(lambda offset, size: data[offset : offset + size], len(data))


def build(table: Mapping[bytes, bytes]) -> bytes:
    """The file that holds `table`."""
    out = bytearray()

    def append(pairs: _Pairs, restart_interval: int) -> bytes:
        block = _build_block(pairs, restart_interval) + bytes([_RAW])
        handle = varint(len(out)) + varint(len(block) - 1)
        out.extend(block + struct.pack("<I", mask(extend_crc(0, block))))
        return handle

    index: _Pairs = []
    pending: _Pairs = []
    pending_bytes = 0
    for count, (key, value) in enumerate(sorted(table.items()), 1):
        pending.append((key, value))
        pending_bytes += len(key) + len(value)
        if pending_bytes >= _BLOCK_SIZE or count == len(table):
            index.append((key, append(pending, 16)))
            pending, pending_bytes = [], 0
    handles = append([], 1) + append(index, 1)
    return bytes(out) + handles.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC


def _build_block(pairs: _Pairs, restart_interval: int) -> bytes:
    out, restarts, previous = bytearray(), [], b""
    for count, (key, value) in enumerate(pairs):
        if count % restart_interval == 0:
            restarts.append(len(out))
            previous = b""
        shared = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, previous, key)))
        out += varint(shared) + varint(len(key) - shared) + varint(len(value))
        out += key[shared:] + value
        previous = key
    restarts = restarts or [0]
    return bytes(out) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
