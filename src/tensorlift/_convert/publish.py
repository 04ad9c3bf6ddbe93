"""Where the output may go, and the files that go with its graph."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from tensorlift import storage
from tensorlift._convert import warmup
from tensorlift._convert.bench import Bench
from tensorlift._convert.emit import INDEX_FILE, WEIGHTS_FILE
from tensorlift._convert.manifest import MANIFEST_FILE, REPORT_FILE, made_its_warmup
from tensorlift._convert.options import Options
from tensorlift._convert.tfrecord import join_records, read_records
from tensorlift._errors import InputError
from tensorlift._graph.meta_graph import signature_defs
from tensorlift._graph.model import Model
from tensorlift._graph.session import Request
from tensorlift._graph.source import carried_files, locate
from tensorlift.checkpoint._locate import MODEL_FILES, is_saved_model
from tensorlift.storage._paths import canonical, is_within
from tensorlift.storage._publish import check_destination


def check_paths(source: str, destination: str, options: Options) -> None:
    """Refuse a destination that would harm the source or anything else, before any work."""
    if not destination.strip():
        raise InputError("The destination is empty. Name a new folder.")
    model = locate(source)
    if is_within(model, destination) or is_within(source, destination):
        raise InputError(f"{destination} is or holds the source {source}. Choose another folder.")
    parent, name = os.path.split(canonical(destination))
    is_version = name.isdecimal() and parent == canonical(source) and not is_saved_model(source)
    if is_within(destination, model) or (is_within(destination, source) and not is_version):
        raise InputError(
            f"{destination} lies inside the source {source}. Choose a folder outside it, "
            "or a new version number beside the old."
        )
    _check_destination(destination, options)
    if options.samples and is_within(options.samples, destination):
        raise InputError(f"Replacing {destination} would delete the samples. Move them out first.")
    for name in storage.list_files(destination) if storage.exists(destination) else ():
        inner, _, file = name.rpartition("/")
        if inner and file in MODEL_FILES:
            raise InputError(
                f"{destination} holds other models, such as {inner}, and replacing it would "
                "delete them. Name one model's folder, such as a new version."
            )


def check_emit_path(source: str, destination: str | None, options: Options) -> None:
    """The StableHLO gets a folder of its own, and replaces only an earlier one of its kind."""
    if (folder := options.emit_stablehlo) is None:
        return
    for other in filter(None, (source, destination)):
        if not folder.strip() or is_within(folder, other) or is_within(other, folder):
            raise InputError(f"--emit-stablehlo needs a folder of its own, apart from {other}.")
    held = storage.list_files(folder) if storage.is_dir(folder) else []
    ours = all(name.endswith(".mlir") or name in (INDEX_FILE, WEIGHTS_FILE) for name in held)
    if held and not (ours and INDEX_FILE in held):
        raise InputError(f"{folder} holds other files. Name a new folder for --emit-stablehlo.")
    _check_destination(folder, options)


def _check_destination(destination: str, options: Options) -> None:
    try:
        check_destination(destination, overwrite=options.overwrite)
    except FileExistsError as error:
        raise InputError(f"{destination} exists. Pass --overwrite to replace it.") from error
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(
            f"Cannot write to {destination}. {error.strerror}. Choose a new folder."
        ) from error


def with_assets_inside(model: Model) -> Model:
    """The model with any asset that the user allowed from outside its folder renamed into it."""
    assets = []
    for index, asset in enumerate(model.assets):
        if not is_within(os.path.join("/assets", asset.filename), "/assets"):
            asset = dataclasses.replace(asset, filename=f"outside_{index}/{asset.source.name}")
        assets.append(asset)
    return dataclasses.replace(model, assets=tuple(assets))


def carry_files(source: Path, folder: Path) -> None:
    """Copy the user's files, and assets that no node names but a custom op may open."""
    for name in carried_files(source):
        if name not in (MANIFEST_FILE, REPORT_FILE) and not (folder / name).exists():
            storage.copy(source / name, folder / name)


def write_warmup(bench: Bench, folder: Path) -> str:
    """Write the warm-up file unless the user has one. Returns where its requests came from."""
    file, kind = folder / warmup.WARMUP_FILE, bench.options.warmup
    users = file.exists() and not made_its_warmup(bench.source.folder)
    if users and bench.options.image_input:
        bench.notes.append("The model's own warm-up file is for its old input, and was left out.")
    elif users:
        _drop_stale_records(bench, file)
        if kind == "samples":
            bench.notes.append("The model's own warm-up file was kept, without the samples.")
        return "source"
    file.unlink(missing_ok=True)
    if kind == "none":
        return kind
    requests = []
    for name in bench.cases:
        own = [r for r in _warmup_requests(bench, name) if bench.reference.answered(name, r)]
        if why := _unfit_for_warmup(bench, name) or (not own and "no request could be made up"):
            bench.notes.append(f"{name} is not warmed up: {why}.")
        else:
            requests += [(name, request) for request in own]
    if requests:
        storage.write_bytes(file, warmup.encode(requests))
    return kind if requests else "none"


def _drop_stale_records(bench: Bench, file: Path) -> None:
    """A record for a signature that was left out would stop TF Serving from loading the model."""
    left_out = signature_defs(bench.source.meta_graph).keys() - bench.cases.keys()
    try:
        with file.open("rb") as reader:
            records = list(read_records(reader)) if left_out else []
    except ValueError:  # Not a file that we understand, so not one to touch.
        return
    kept = [r for r in records if left_out.isdisjoint(name for name, _ in warmup.decode(r))]
    if stale := len(records) - len(kept):
        storage.write_bytes(file, join_records(kept))
        bench.notes.append(f"Warm-up requests for signatures that were left out went too: {stale}.")


def _warmup_requests(bench: Bench, name: str) -> list[Request]:
    cases = bench.cases[name]
    if bench.options.warmup == "samples" and cases.samples:
        wanted = {*bench.options.batch_sizes, *cases.tuning}
        shaped = [request for (_, size), request in cases.shaped.items() if size in wanted]
        return [*shaped, *cases.samples[: warmup.MAX_RECORDS // 20]]
    return cases.warmup


def _unfit_for_warmup(bench: Bench, name: str) -> str | None:
    """One failing record fails the load, so only what Predict is sure to take goes in."""
    signature = bench.source.model.signatures[name]
    definition = signature.definition
    if name in bench.reference.changes_state:
        return "it may change a variable or table"
    if not all(info.name for info in [*definition.inputs.values(), *definition.outputs.values()]):
        return "Predict takes no sparse or composite tensor"
    if not definition.method_name.startswith("tensorflow/serving/"):
        return "its method is not one of TF Serving's"
    return "two inputs are one tensor" if len(signature.feeds) < len(definition.inputs) else None
