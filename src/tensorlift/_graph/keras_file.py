"""Export a `.keras` file as a SavedModel, running no code that the file brings."""

from __future__ import annotations

import contextlib
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from tensorlift._errors import InputError
from tensorlift._graph.limits import MAX_BYTES, MAX_READ, size_text

_CONFIG = "config.json"
_MAX_PACKING = 100  # Keras compresses nothing, and trained weights would hardly shrink.
# What Keras's safe mode lets through depends on its version, so these are refused here.
_UNSAFE_CLASSES = {
    "__lambda__": "holds Python code, in a Lambda layer",
    "TFSMLayer": "loads another model, in a TFSMLayer",
    "TorchModuleWrapper": "holds a pickled PyTorch module",
}
_PICKLED_WEIGHTS = "model.weights.npz"
_TOOLS = re.compile(
    r"keras\.(src\.)?(legacy\.)?"
    r"(config|backend\.config|datasets|export|models|preprocessing|saving|utils)\b"
)


def export_keras(path: Path, folder: Path, allow_unsafe: bool) -> None:
    if path.suffix.lower() != ".keras":
        raise InputError(f"{path} is in Keras's old format. Load it and save it as .keras.")
    import keras

    if keras.backend.backend() != "tensorflow":
        raise InputError("Reading a .keras file needs KERAS_BACKEND=tensorflow.")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, archive)
            if not allow_unsafe and (deeds := _unsafe_deeds(archive)):
                raise InputError(f"{path} {deeds[0]}. If you trust it, pass --allow-unsafe.")
        with contextlib.redirect_stdout(io.StringIO()):
            model = keras.saving.load_model(path, compile=False, safe_mode=not allow_unsafe)
            model.export(str(folder), verbose=False)
    except InputError:
        raise
    except Exception as error:  # Keras raises whatever a layer's own code raises.
        cause = str(error).strip().splitlines()[0][:300] if str(error).strip() else repr(error)
        raise InputError(
            f"Keras cannot load {path}: {cause} If the file is whole, pass --import MODULE for "
            "custom layers, or --allow-unsafe for a Lambda layer that you trust."
        ) from error


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    unpacked = sum(member.file_size for member in archive.infolist())
    too_dense = unpacked > max(MAX_BYTES, _MAX_PACKING * path.stat().st_size)
    if too_dense or archive.getinfo(_CONFIG).file_size > MAX_READ:
        raise InputError(
            f"{path} unpacks to {size_text(unpacked)}, far more than a model of its size would. "
            "Save it again with Keras."
        )


def _unsafe_deeds(archive: zipfile.ZipFile) -> list[str]:
    deeds = ["holds weights that may be pickled"] * (_PICKLED_WEIGHTS in archive.namelist())

    def look(item: dict[str, Any]) -> None:
        kind, module = str(item.get("class_name")), str(item.get("module"))
        if kind in _UNSAFE_CLASSES:
            deeds.append(_UNSAFE_CLASSES[kind])
        elif kind == "function" and _TOOLS.match(module):
            deeds.append(f"calls a function of {module}, which is no part of a model")

    json.loads(archive.read(_CONFIG), object_hook=look)
    return deeds
