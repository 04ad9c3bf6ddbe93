"""The small pieces of the formats: messages, checksums, file names, varints and slice keys."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from tensorlift._errors import InputError
from tensorlift._messages import declare


class CheckpointError(InputError):
    """A checkpoint is damaged or is of a kind that cannot be read."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message


_MESSAGES = declare(
    "tensorlift.bundle",
    {
        "Version": {1: "int32 producer", 2: "int32 min_consumer"},
        "Header": {1: "int32 num_shards", 2: "int32 endianness", 3: "Version version"},
        "Dim": {1: "int64 size"},
        "Shape": {2: "repeated Dim dim"},
        # A missing length means the whole dimension. A list tells missing from zero.
        "Extent": {1: "int64 start", 2: "repeated int64 length"},
        # They stay bytes, since that list would be written back in a form that aborts TensorFlow.
        "Slice": {1: "repeated bytes extent"},
        "Entry": {
            1: "int32 dtype",
            2: "Shape shape",
            3: "int32 shard_id",
            4: "int64 offset",
            5: "int64 size",
            6: "fixed32 crc32c",
            7: "repeated Slice slices",
        },
        "V1Record": {1: "V1Tensors meta", 2: "V1Slice data"},
        "V1Tensors": {1: "repeated V1Tensor tensor"},
        "V1Tensor": {
            1: "bytes name",
            2: "Shape shape",
            3: "int32 dtype",
            4: "repeated Slice slices",
        },
        "V1Slice": {3: "V1Values values"},
        # Packed floats are their own bytes, and are best taken as that.
        "V1Values": {
            5: "bytes float32",
            6: "bytes float64",
            7: "repeated int32 integers",
            8: "repeated bytes string",
            9: "bytes complex64",
            10: "repeated int64 int64",
            11: "repeated bool bool",
            12: "bytes complex128",
            13: "repeated int32 halves",
        },
    },
)
Header, Entry, V1Record = _MESSAGES["Header"], _MESSAGES["Entry"], _MESSAGES["V1Record"]

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
SHARD = re.compile(r"(.+)\.data-(\d{5,})-of-(\d{5,})", re.DOTALL)
V1_SHARD = re.compile(r"(.+)-(?:\d{5}|\?{5})-of-(\d{5})", re.DOTALL)


def to_key(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def to_name(key: bytes) -> str:
    return key.decode(errors="surrogateescape")


def extend_crc(crc: int, data: bytes) -> int:
    return int(google_crc32c.extend(crc, data))


def mask(crc: int) -> int:
    """The form in which a crc is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def shard_name(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def read_varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """`count` numbers and the position after them."""
    values = []
    for _ in range(count):
        value = shift = 0
        while True:
            if position >= len(data) or shift > 63:
                raise CheckpointError("a number is cut short")
            byte = data[position]
            position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                break
        values.append(value)
    return values, position


def length_bytes(length: int) -> bytes:
    """A string tensor's crc takes its lengths like this, not as the varints that are stored."""
    return length.to_bytes(4 if length < 1 << 32 else 8, "little")


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """The key of one slice, in OrderedCode. An extent is a start and a length, or -1 for all."""
    escaped = b"\xff\0".join(part.replace(b"\0", b"\0\xff") for part in name.split(b"\xff"))
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\0" + escaped + b"\0\x01" + rank + numbers


def slice_extents(piece: Any) -> list[tuple[int, int]]:
    try:
        extents = [_MESSAGES["Extent"].FromString(extent) for extent in piece.extent]
    except DecodeError as error:
        raise CheckpointError("a slice is malformed") from error
    return [(extent.start, extent.length[-1] if extent.length else -1) for extent in extents]


def _ordered(number: int) -> bytes:
    """A signed number whose leading bits give its length, so that bytes sort as numbers do."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    header = ((1 << size) - 1) << (7 * size)
    return ((number % (1 << 8 * size)) ^ header).to_bytes(size, "big")
