"""Export tensors to safetensors or npz.

Both libraries want every array in memory to write a file, so the plain formats are streamed here.
"""

from __future__ import annotations

import json
import math
import struct
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift.checkpoint import _types
from tensorlift.checkpoint._format import OBJECT_GRAPH
from tensorlift.checkpoint._inspect import select
from tensorlift.checkpoint._open import open
from tensorlift.checkpoint._reader import CHUNK, Checkpoint
from tensorlift.checkpoint._results import Written
from tensorlift.checkpoint._rules import Names
from tensorlift.storage._paths import PathLike, canonical, normalize

_SAFETENSORS = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_NPZ = {*_SAFETENSORS, "complex128"} - {"bfloat16", "float8_e4m3fn", "float8_e5m2"}
_MAX_PADDED = 64 << 10  # npz pads each string to the longest.


def export(
    src: PathLike,
    dst: PathLike,
    *,
    scopes: Names | None = None,
    exclude: Names | None = None,
    overwrite: bool = False,
) -> Written:
    """Write a checkpoint's tensors, under their names, to a `.safetensors` or `.npz` file.

    A type that the format lacks is widened where that is exact, and else the tensor is left out
    and listed in `dropped`.

        checkpoint.export("runs/7", "weights.safetensors", exclude="optimizer")
    """
    path = normalize(dst)
    is_npz = path.lower().endswith(".npz")
    if not is_npz and not path.lower().endswith(".safetensors"):
        raise InputError(f"{path} ends in neither .safetensors nor .npz. Name the file so.")
    if not overwrite and storage.exists(path):
        raise InputError(f"{path} exists. Pass --overwrite to replace it.")
    with open(src) as stored:
        if canonical(path) in (canonical(stored.prefix), canonical(f"{stored.prefix}.index")):
            raise InputError(f"{path} is the source. Choose another file.")
        names = select((name for name in stored if name != OBJECT_GRAPH), scopes, exclude)
        types = {name: kind for name in names if (kind := _type_for(stored, name, is_npz))}
        if not types:
            raise InputError(f"{stored.prefix} has no such tensor that {path} could hold.")
        for name in types:
            stored.check_present(name)
            if not name.isprintable() or name == "__metadata__":
                raise InputError(f"{name!r} cannot be a name in {path}. Rename or exclude it.")
        stored._check_file()
        with storage.open_file(path, write=True) as file:
            (_write_npz if is_npz else _write_safetensors)(file, stored, types)
            size = file.tell()
        changes = {(stored.info(name).dtype, kind) for name, kind in types.items()}
        notes = [f"{a} is stored as {b}." for a, b in sorted(changes) if a not in (b, "string")]
        dropped = tuple(name for name in names if name not in types)
        if lacking := sorted({stored.info(name).dtype for name in dropped}):
            notes.append(f"Left out, since the format cannot hold them: {', '.join(lacking)}.")
        lost = sum(map(stored._stored_bytes, dropped))
        all_notes = (*stored.notes, *notes)
        return Written((stored.prefix,), path, True, len(types), size, dropped, lost, all_notes)


def _type_for(stored: Checkpoint, name: str, is_npz: bool) -> str | None:
    """The type that holds every value exactly, if the format has one."""
    dtype = stored.info(name).dtype
    if dtype == "string" and is_npz:
        width = 1
        for block in stored.blocks(name):
            if any(item.endswith(b"\0") for item in block):  # NumPy would drop those.
                return None
            width = max(width, *map(len, block))
        fits = width <= _MAX_PADDED or math.prod(stored.info(name).shape) == 1
        return f"S{width}" if fits else None
    if (plain := dtype.removeprefix("q")) in (_NPZ if is_npz else _SAFETENSORS):
        return plain
    if dtype not in _types.SIZES or dtype == "complex128":
        return None
    return "float32" if "float" in dtype else "int8"


def _data(stored: Checkpoint, name: str, dtype: str) -> Iterator[bytes]:
    import numpy as np

    kind = np.dtype(dtype) if dtype.startswith("S") else _types.to_numpy(dtype)
    step = max(1, CHUNK // kind.itemsize)
    for block in stored.blocks(name):
        for at in range(0, block.size, step):
            with np.errstate(invalid="ignore"):
                data = block[at : at + step].astype(kind, copy=False).tobytes()
            yield data


def _write_safetensors(file: BinaryIO, stored: Checkpoint, types: dict[str, str]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "tf"}}
    # The widest first, so that each tensor is aligned.
    names, end = sorted(types, key=lambda name: -_types.SIZES[types[name]]), 0
    for name in names:
        shape = stored.info(name).shape
        offsets = [end, end := end + math.prod(shape) * _types.SIZES[types[name]]]
        header[name] = {"dtype": _SAFETENSORS[types[name]], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)
    for name in names:
        file.writelines(_data(stored, name, types[name]))


def _write_npz(file: BinaryIO, stored: Checkpoint, types: dict[str, str]) -> None:
    import numpy as np

    with zipfile.ZipFile(file, "w") as archive:
        for name, dtype in types.items():
            shape = stored.info(name).shape
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(_data(stored, name, dtype))
