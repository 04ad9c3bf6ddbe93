"""Find the model that a path means, in whatever form, and open it as a local SavedModel."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift._graph.frozen import wrap_frozen_graph
from tensorlift._graph.image_input import change_image_inputs
from tensorlift._graph.keras_file import export_keras
from tensorlift._graph.meta_graph import graph_file, read_meta_graph
from tensorlift._graph.model import Model
from tensorlift._graph.read import read_model
from tensorlift._graph.session import RunError, Session
from tensorlift._graph.tensorflow import tf
from tensorlift._graph.unsafe import unsafe_ops
from tensorlift._records.image_input import ImageInput
from tensorlift.checkpoint._locate import MODEL_FILES, is_saved_model
from tensorlift.storage._paths import is_within

_GRAPH_SUFFIXES = (".pb", ".pbtxt")


@dataclass(frozen=True)
class Source:
    """A model as the user gave it.

    Attributes:
        path: The SavedModel folder or the file that was meant.
        folder: A local SavedModel with its contents.
        other_tags: The tag sets of the graphs that were not chosen.
    """

    path: str
    folder: Path
    meta_graph: Any
    model: Model
    other_tags: Sequence[str]

    def serving_only(self, name: str) -> Source:
        model = dataclasses.replace(self.model, signatures={name: self.model.signatures[name]})
        return dataclasses.replace(self, model=model)

    def load(self, threads: int | None = None, gpu: bool = False) -> Session:
        """A fresh load of the files as they are, untouched by our reader and writer."""
        try:
            return Session(self.folder, self.meta_graph, threads, gpu)
        except RunError as error:
            raise InputError(
                f"TensorFlow cannot load {self.path}: {error} Check that it was copied whole, "
                "and that a newer TensorFlow did not write it."
            ) from error


def locate(path: str) -> str:
    """The SavedModel folder or the file that a path means: the newest, if it holds versions."""
    if not storage.exists(path):
        raise InputError(f"{path} does not exist. Give a SavedModel, .keras or frozen graph.")
    if not storage.is_dir(path):
        folder, name = os.path.split(path)
        return (folder or ".") if name in MODEL_FILES else path
    if is_saved_model(path):
        return path
    names = storage.list_dir(path)
    for version in sorted(filter(str.isdecimal, names), key=int, reverse=True):
        if is_saved_model(storage.join(path, version)):
            return storage.join(path, version)
    files = [n for n in names if n.lower().endswith((*_GRAPH_SUFFIXES, ".keras")) and n[0] != "."]
    if len(files) == 1 and "variables" not in names:
        return storage.join(path, files[0])
    inside = [n for n in names if is_saved_model(storage.join(path, n))] + files
    hint = f"Did you mean {storage.join(path, inside[0])}?" if inside else "Give a model's folder."
    raise InputError(f"{path} holds no saved_model.pb and no numbered version with one. {hint}")


def open_source(
    path: str,
    scratch: Path,
    *,
    tags: Collection[str] | None = None,
    signatures: Collection[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    allow_unsafe: bool = False,
    image_input: ImageInput | None = None,
) -> Source:
    """Read a model. `scratch` is an empty folder for downloads and exports."""
    path = locate(path)
    folder = local = storage.fetch(path, scratch / "download")
    frozen = local.is_file() and local.suffix.lower() not in (".keras", ".h5", ".hdf5")
    if (inputs or outputs) and not frozen:
        raise InputError("--inputs and --outputs are for frozen graphs. Use --signature here.")
    if local.is_file():
        folder = scratch / "saved_model"
        if frozen:
            wrap_frozen_graph(local, folder, inputs, outputs)
        else:
            export_keras(local, folder, allow_unsafe)
    meta_graph, other_tags = read_meta_graph(folder, tags)
    if image_input:
        change_image_inputs(meta_graph, image_input, signatures)
    model = read_model(folder, meta_graph, signatures)
    _check_assets(folder, model, allow_unsafe)
    return Source(path, folder, meta_graph, model, other_tags)


def check_safe_to_run(source: Source) -> None:
    if found := unsafe_ops(source.meta_graph, source.model.signatures.values()):
        raise InputError(
            f"Testing {source.path} means running it, and {'; '.join(found)}. "
            "If you trust the model, pass --allow-unsafe."
        )


def import_ops(modules: Sequence[str]) -> None:
    """Import the packages, or load the libraries, that register a model's custom ops."""
    for module in modules:
        try:
            if module.endswith((".so", ".dylib", ".dll")):
                tf.load_op_library(os.path.abspath(module))
            else:
                importlib.import_module(module)
        except Exception as error:  # Importing runs the package's own code.
            raise InputError(f"Cannot import {module!r}: {error}. Install it first.") from error


def carried_files(folder: Path) -> list[str]:
    """The files that go with a model besides its graph and variables, relative to its folder."""
    parts = [part for part in ("assets", "assets.extra") if (folder / part).is_dir()]
    return [f"{part}/{name}" for part in parts for name in storage.list_files(folder / part)]


def _check_assets(folder: Path, model: Model, allow_unsafe: bool) -> None:
    # Caches and build systems make a model out of links. Then its files lie by its real graph.
    homes = (folder, graph_file(folder).resolve().parent)
    paths = [asset.source for asset in model.assets] + [folder / n for n in carried_files(folder)]
    for path in paths:
        if not allow_unsafe and not any(is_within(path, home) for home in homes):
            raise InputError(
                f"The asset {path} leads out of the model's folder, to {path.resolve()}. "
                "If you trust the model, pass --allow-unsafe, which copies the file in."
            )
        if not path.exists():
            raise InputError(f"The asset {path} is missing. Copy the whole folder again.")
