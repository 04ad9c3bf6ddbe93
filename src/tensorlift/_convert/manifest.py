"""The manifest: which function of a converted model is which stage, and what was chosen for it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from tensorlift import storage
from tensorlift._convert.options import Options
from tensorlift._convert.staging import Slot
from tensorlift._convert.warmup import WARMUP_FILE
from tensorlift._errors import InputError
from tensorlift._graph.ir import Graph
from tensorlift._graph.model import Model
from tensorlift._graph.source import locate
from tensorlift._graph.tensorflow import tf
from tensorlift._records.image_input import ImageInput
from tensorlift._records.report import Report, StageChoice
from tensorlift._targets.cpu import XLA

MANIFEST_FILE = "assets.extra/tensorlift/manifest.json"
REPORT_FILE = "assets.extra/tensorlift/report.json"
FORMAT_VERSION = 1
_SHAPING = ("shapes", "length_buckets", "pad_values", "keep_on_host", "max_stages")
_REPEATED = (  # The options that a recipe repeats, unless they are given again.
    *("precision", "full_precision", "layout", "space_to_depth", "byte_packing", "batching"),
    *(*_SHAPING, "xla"),
)


@dataclass(frozen=True)
class Recipe:
    """The choices of an earlier conversion.

    Attributes:
        choices: By signature and stage.
        unconverted: The signatures that were fastest as they were.
    """

    batch_sizes: tuple[int, ...] = ()
    choices: Mapping[tuple[str, str], StageChoice] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dropped_passes: tuple[str, ...] = ()
    unconverted: tuple[str, ...] = ()
    architectures: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def applied_to(self, model: Model, notes: list[str]) -> Recipe:
        """The part of the recipe that is for signatures like the model's."""
        same = {
            name
            for name, signature in model.signatures.items()
            if self.architectures.get(name) == architecture(signature.graph)
        }
        if other := [name for name in model.signatures if name not in same]:
            notes.append(f"The recipe is for another {', '.join(other)}, so fixed rules were used.")
        return dataclasses.replace(
            self,
            choices={key: choice for key, choice in self.choices.items() if key[0] in same},
            unconverted=tuple(name for name in self.unconverted if name in same),
            dropped_passes=self.dropped_passes if same else (),
        )


def build(
    original: Model,
    report: Report,
    slots: Sequence[Slot],
    functions: Mapping[Graph, str],
    options: Options,
    warmup: Mapping[str, Any],
) -> dict[str, Any]:
    exercised = {check.name for check in report.verification.signatures if not check.not_exercised}
    return {
        "format_version": FORMAT_VERSION,
        "tensorlift": metadata.version("tensorlift"),
        "tensorflow": tf.__version__,
        "target": report.target,
        "precision": report.precision,
        "batch_sizes": list(options.batch_sizes),
        "image_input": options.image_input and options.image_input.to_dict(),
        "options": {key: getattr(options, key) for key in _REPEATED},
        "dropped_passes": [fault.name for fault in report.dropped_passes],
        "warmup": warmup,
        "signatures": {
            signature.name: {
                "architecture": architecture(original.signatures[signature.name].graph),
                "converted": signature.converted,
                "exercised": signature.name in exercised,
                "stages": [
                    _stage(slot, functions)
                    for slot in slots
                    if signature.converted and signature.name in slot.signatures
                ],
            }
            for signature in report.signatures
        },
    }


def _stage(slot: Slot, functions: Mapping[Graph, str]) -> dict[str, Any]:
    stage = slot.part.stage
    guards = [(case.batch_size, case.guard) for case in slot.cases]
    if not slot.lowered:
        guards = list(slot.guards(slot.choice.compiled_batch_sizes).items())
    return {
        "name": stage.name,
        "function": functions[slot.call.bodies[0]],
        "inside": stage.inside,
        "inputs": [spec.to_dict() for spec in stage.inputs],
        "outputs": [spec.to_dict() for spec in stage.outputs],
        "options": list(slot.choice.options),
        "guards": [
            {"batch_size": size, "shapes": guard.shapes, "values": guard.values}
            for size, guard in guards
        ],
        "lowering": list(slot.lowered.passes) if slot.lowered else [],
    }


def as_converted(path: str, options: Options) -> tuple[Options, str]:
    """The options with which to verify a model, if `convert` wrote it, and its target."""
    try:
        manifest = json.loads(storage.read_bytes(storage.join(locate(path), MANIFEST_FILE)))
        target, precision = str(manifest["target"]), manifest.get("precision", "float32")
        sizes = options.batch_sizes if target == "cpu" else map(int, manifest["batch_sizes"])
        sizes = tuple(dict.fromkeys([*options.batch_sizes, *sizes]))
        tolerance = dataclasses.replace(options, precision=precision).allowed_error
        shapes = {key: tuple(shape) for key, shape in _options(manifest).get("shapes", {}).items()}
        changed = dataclasses.replace(
            options, batch_sizes=sizes, tolerance=tolerance, shapes=shapes
        )
        if front := manifest.get("image_input"):
            fields: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in front.items()}
            changed = dataclasses.replace(changed, image_input=ImageInput(**fields))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return options, "cpu"
    return changed, target


def read_conversion(folder: Path) -> Options:
    """What a local model was converted with. One with no usable manifest gets the defaults."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        stored = _options(manifest) if manifest["format_version"] <= FORMAT_VERSION else {}
        given = {key: stored[key] for key in _SHAPING if key in stored}
        sizes = tuple(map(int, manifest["batch_sizes"]))
        return Options(batch_sizes=sizes, precision=manifest.get("precision", "float32"), **given)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return Options(precision="float32")


def read_recipe(path: str | None, target: str) -> Recipe:
    if not path:
        return Recipe()
    file = path if path.endswith(".json") else storage.join(locate(path), MANIFEST_FILE)
    if not storage.exists(file):
        raise InputError(f"{file} is missing. --recipe takes a folder that `convert` wrote.")
    try:
        manifest = json.loads(storage.read_bytes(file))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file} is from a newer tensorlift. Upgrade, or leave out --recipe.")
        if manifest["target"] != target:
            raise InputError(f"{file} is for {manifest['target']}. Pass that as --target.")
        signatures = manifest["signatures"].items()
        return Recipe(
            batch_sizes=tuple(map(int, manifest["batch_sizes"])),
            choices={(n, s["name"]): _choice(s) for n, own in signatures for s in own["stages"]},
            options=_options(manifest),
            dropped_passes=tuple(map(str, manifest["dropped_passes"])),
            architectures={name: str(own["architecture"]) for name, own in signatures},
            unconverted=tuple(n for n, s in signatures if s["exercised"] and not s["converted"]),
        )
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged ({error!r}). Convert without --recipe.") from error


def _options(manifest: Mapping[str, Any]) -> dict[str, Any]:
    stored = manifest.get("options", {})
    given = {key: stored[key] for key in _REPEATED if stored.get(key) not in (None, [], {})}
    Options(target=manifest["target"], **given)  # Raises if they are damaged.
    return given


def _choice(stage: Mapping[str, Any]) -> StageChoice:
    sizes = tuple(int(guard["batch_size"]) for guard in stage["guards"] if XLA in stage["options"])
    return StageChoice(str(stage["name"]), tuple(map(str, stage["options"])), sizes, "recipe")


def made_its_warmup(folder: Path) -> bool:
    """Whether a model's warm-up file is still the one that an earlier conversion generated."""
    try:
        listed = json.loads((folder / MANIFEST_FILE).read_bytes())["warmup"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(listed == describe_warmup(folder, "generated"))


def describe_warmup(folder: Path, origin: str) -> dict[str, str | None]:
    file = folder / WARMUP_FILE
    digest = hashlib.sha256(file.read_bytes()).hexdigest() if file.exists() else None
    return {"origin": origin, "sha256": digest}


def architecture(graph: Graph) -> str:
    """A digest of a graph's op counts, which retraining leaves alone."""
    counts = Counter(node.op for node in graph.all_nodes())
    return hashlib.sha256(repr(sorted(counts.items())).encode()).hexdigest()[:16]
