"""Write tensors to a checkpoint, one at a time."""

from __future__ import annotations

import contextlib
import errno
import math
import struct
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift.checkpoint import _format, _types
from tensorlift.checkpoint._bundle import Bundle
from tensorlift.checkpoint._index import Index
from tensorlift.checkpoint._reader import CHUNK, TensorInfo
from tensorlift.storage._paths import PathLike, file_error, normalize

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


@contextlib.contextmanager
def create(prefix: PathLike) -> Iterator[Writer]:
    """Write a new V2 checkpoint. Its index comes last, so a failure leaves no checkpoint.

    with checkpoint.create("out/ckpt") as writer:
        writer.add("bias", np.zeros(3, np.float32))
    """
    prefix = normalize(prefix)
    index = prefix + ".index"
    if storage.exists(index):
        raise file_error(errno.EEXIST, index, "It already exists. Choose another prefix")
    with storage.open_file(_format.shard_name(prefix, 0, 1), write=True) as file:
        writer = Writer(file)
        yield writer
    storage.write_bytes(index, writer._index().serialize())


class Writer:
    """Appends tensors to the checkpoint that `create` opened."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: dict[bytes, Any] = {}
        self._copied: dict[tuple[str, int, int, int], int] = {}

    def add(self, name: str, value: ArrayLike) -> None:
        """Add an array of numbers, or of bytes or text."""
        import numpy as np

        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            # NumPy's own string types drop the zeros that a string ends in.
            exact = np.asarray(value, object)
            self._add_strings(name, exact.shape, exact.flat)
            return
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        chunks = (data[at : at + CHUNK].tobytes() for at in range(0, data.size, CHUNK))
        self.add_chunks(name, TensorInfo(array.dtype.name, array.shape), chunks)

    def add_chunks(self, name: str, info: TensorInfo, chunks: Iterable[bytes]) -> None:
        """Add a tensor of numbers from its row-major bytes, holding one chunk at a time."""
        self._check_name(name)
        if info.dtype not in _types.SIZES:
            raise InputError(f"{name!r} is of {info.dtype}, which is no type of number.")
        crc, offset = 0, self._file.tell()
        for chunk in chunks:
            self._file.write(chunk)
            crc = _format.extend_crc(crc, chunk)
        size, expected = (
            self._file.tell() - offset,
            math.prod(info.shape) * _types.SIZES[info.dtype],
        )
        if size != expected:
            raise InputError(f"{name!r} needs {expected} bytes, and {size} were given.")
        self._record(name, info, offset, crc)

    def _copy(self, stored: Bundle, name: str, new_name: str) -> None:
        """Add a tensor's bytes and slices as they are. Names that shared their bytes still do."""
        for key, old in stored.index.rows(name, new_name):
            self._entries[key] = entry = _format.Entry.FromString(old.SerializeToString())
            if not old.slices:
                place = (stored.prefix, old.shard_id, old.offset, old.size)
                if place not in self._copied:
                    self._copied[place] = self._file.tell()
                    self._file.writelines(stored.stored_chunks(name, old))
                entry.shard_id, entry.offset = 0, self._copied[place]

    def _add_strings(self, name: str, shape: tuple[int, ...], values: Iterable[Any]) -> None:
        self._check_name(name)
        items = [item.encode() if isinstance(item, str) else item for item in values]
        if not all(isinstance(item, bytes) for item in items):
            raise InputError(f"{name!r} holds objects that are neither bytes nor text.")
        offset = self._file.tell()
        crc = _format.extend_crc(0, b"".join(_format.length_bytes(len(item)) for item in items))
        self._file.write(b"".join(_format.varint(len(item)) for item in items))
        for part in (struct.pack("<I", _format.mask(crc)), *items):
            self._file.write(part)
            crc = _format.extend_crc(crc, bytes(part))
        self._record(name, TensorInfo("string", shape), offset, crc)

    def _check_name(self, name: str) -> None:
        if name[:1] in ("", "\0") or _format.to_key(name) in self._entries:
            raise InputError(f"The name {name!r} is empty or is already in the checkpoint.")

    def _record(self, name: str, info: TensorInfo, offset: int, crc: int) -> None:
        self._entries[_format.to_key(name)] = _format.Entry(
            dtype=_types.NUMBERS[info.dtype],
            shape={"dim": [{"size": dim} for dim in info.shape]},
            offset=offset,
            size=self._file.tell() - offset,
            crc32c=_format.mask(crc),
        )

    def _index(self) -> Index:
        return Index(1, self._entries)
