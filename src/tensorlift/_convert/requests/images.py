"""Tell from an image's header how many pixels it would decode to.

TensorFlow can do that only for JPEG. A BMP needs no check, since it is as large as its pixels.
"""

from __future__ import annotations

import re
import struct

from google.protobuf.message import DecodeError

from tensorlift._graph.tensorflow import tf

MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # Those that a length follows.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def pixels_in(data: bytes) -> int:
    """Of this image, or of the largest in this `tf.Example`. Anything else has none."""
    if MAGIC.match(data) or not MAGIC.search(data):
        return _pixels(data)
    try:
        features = tf.train.Example.FromString(data).features.feature.values()
    except DecodeError:
        return 0
    return max((_pixels(item) for one in features for item in one.bytes_list.value), default=0)


def _pixels(data: bytes) -> int:
    if not MAGIC.match(data):
        return 0
    try:
        width, height, frames = _HEADERS[data[:1]](data)
    except (struct.error, IndexError):  # It is cut short, which its decoder will say.
        return 0
    return width * height * frames


def _png(data: bytes) -> tuple[int, int, int]:
    width, height = struct.unpack_from(">2I", data, 16)
    return width, height, 1


def _jpeg(data: bytes) -> tuple[int, int, int]:
    position = 2
    while marker := _JPEG_MARKER.search(data, position):
        length, height, width = struct.unpack_from(">HxHH", data, marker.end())
        if marker[0][1] in _JPEG_FRAMES:
            return width, height, 1
        position = marker.end() + length
    return 0, 0, 0


def _gif(data: bytes) -> tuple[int, int, int]:
    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<2HB", data, 6)
    position, frames = 13 + palette(flags), 0
    while (kind := data[position : position + 1]) in (b",", b"!"):
        if kind == b",":  # A frame, which may be larger than the canvas.
            across, down, flags = struct.unpack_from("<2HB", data, position + 5)
            width, height, frames = max(width, across), max(height, down), frames + 1
            position += 9 + palette(flags)
        position += 2
        while position < len(data) and data[position]:
            position += data[position] + 1
        position += 1
    return width, height, frames


def _webp(data: bytes) -> tuple[int, int, int]:
    if data[12:16] == b"VP8 ":
        width, height = struct.unpack_from("<2H", data, 26)
        return width & 0x3FFF, height & 0x3FFF, 1
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1, 1
    width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    return width, height, max(1, data.count(b"ANMF"))


_HEADERS = {b"\xff": _jpeg, b"\x89": _png, b"G": _gif, b"R": _webp}
