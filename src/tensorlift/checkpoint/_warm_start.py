"""Load what fits from a checkpoint into a live model, and say what did not."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING, Any, Literal

from tensorlift._errors import InputError
from tensorlift.checkpoint import _types
from tensorlift.checkpoint._format import OBJECT_GRAPH
from tensorlift.checkpoint._objects import Node, graph_of
from tensorlift.checkpoint._open import open
from tensorlift.checkpoint._reader import Checkpoint
from tensorlift.checkpoint._regraph import move_edges
from tensorlift.checkpoint._results import Finding, WarmStart
from tensorlift.checkpoint._rules import (
    Names,
    Pairs,
    Rules,
    as_scopes,
    in_scope,
    matches_nothing,
    short,
)
from tensorlift.storage._paths import PathLike

if TYPE_CHECKING:
    from tensorlift.checkpoint._model import Model, Variable

_KERAS_3_KEY = re.compile(r"(?:^|/)vars/([^/]+)$")


def warm_start(
    model: Any,
    path: PathLike,
    *,
    scopes: Pairs | None = None,
    regexes: Pairs | None = None,
    exclude: Names | None = None,
    by: Literal["structure", "name"] | None = None,
    strict: bool = False,
) -> WarmStart:
    """Load the weights of a built `tf.Module` or Keras 3 model from any kind of checkpoint.

    Variables are matched `by` structure, as a restore does, where the checkpoint has one, and
    else by name. `scopes` and `regexes` rename the checkpoint's side first, as in `rename`.
    `exclude` takes scopes of either side. Loading nothing is an `InputError`, and so with `strict`
    is a variable that is missing or mismatched. After an error the model is as it was.

        print(checkpoint.warm_start(model, "runs/7", scopes={"teacher": ""}, exclude="head"))
    """
    from tensorlift.checkpoint._model import Model  # It imports TensorFlow.

    if by not in (None, "structure", "name"):
        raise InputError(f"by is {by!r}. It must be 'structure' or 'name'.")
    live, rules = Model(model), Rules(scopes, regexes)
    if not live.variables:
        raise InputError("The model has no variables yet. Build it, or call it once, first.")
    with open(path) as stored:
        notes = list(stored.notes)
        keys = _by_structure(live, stored, rules, notes) if by != "name" else {}
        if not keys and by != "structure":
            keys = _by_name(live, stored, rules)
        rules.check_all_used(stored)
        excluded = _excluded(live, stored, keys, as_scopes(exclude))
        found = {v: key for v, key in keys.items() if v not in excluded}
        wrong = {v: why for v, key in found.items() if (why := _mismatch(v, stored, key))}
        loaded = {v: found[v] for v in live.variables if v in found and v not in wrong}
        used = {OBJECT_GRAPH, *found.values()}
        report = WarmStart(
            stored.prefix,
            loaded=tuple((variable.label, key) for variable, key in loaded.items()),
            missing=tuple(v.label for v in live.variables if v not in keys and v not in excluded),
            unused=tuple(name for name in stored if name not in used),
            mismatched=tuple(wrong.values()),
            excluded=tuple(v.label for v in live.variables if v in excluded),
            notes=tuple(notes),
        )
        if not loaded or (strict and (report.missing or report.mismatched)):
            raise InputError(
                f"{'Not every' if loaded else 'No'} variable of the model fits {stored.prefix}, "
                "so none was loaded. Map its names with scopes={old: new}, or exclude some.\n"
                + str(report).partition("\n")[2]
            )
        stored._check_file()
        for key in loaded.values():  # All before any, so that damage leaves the model untouched.
            stored._check(key)
        for variable, key in loaded.items():
            variable.value.assign(stored[key].astype(_types.to_numpy(_dtype(variable)), copy=False))
    return report


def _by_structure(
    live: Model, stored: Checkpoint, rules: Rules, notes: list[str]
) -> dict[Variable, str]:
    if stored.format == "keras":
        pairs = [(live.at_keras_path(rules.apply(key)), key) for key in stored]
        return {variable: key for variable, key in pairs if variable}
    if (graph := graph_of(stored)) is None:
        return {}
    keys = {node: key for key, node in graph.owners.items() if short(key) != key}
    if rules:
        move_edges(graph, rules, keep_old=False)

    def match(start: Node) -> dict[Variable, str]:
        return {v: keys[node] for v, node in live.along(start).items() if node in keys}

    if (found := match(graph.root)) or rules:
        return found
    # tf.train.Checkpoint(model=model) puts the model one step below the root.
    options = {node: name for name, node in reversed(graph.root.children.items())}
    fitting = {name: inner for node, name in options.items() if (inner := match(node))}
    if len(fitting) > 1:
        names = sorted(fitting)
        raise InputError(
            f"The model fits each of {', '.join(names)} in {stored.prefix}. "
            f"Choose one, as in scopes={{{names[0]!r}: ''}}."
        )
    notes += [f"The model was found under {name!r}." for name in fitting]
    return next(iter(fitting.values()), {})


def _by_name(live: Model, stored: Checkpoint, rules: Rules) -> dict[Variable, str]:
    """A name that two variables or two tensors share, such as `Variable`, matches none."""
    named = [(rules.apply(name), key) for name, key in _stored_names(stored)]
    tensors = Counter(name for name, _ in set(named))
    variables = Counter(name for variable in live.variables for name in set(variable.names))
    keys = {name: key for name, key in named if tensors[name] == variables[name] == 1}
    found = {
        v: next((keys[name] for name in v.names if name in keys), None) for v in live.variables
    }
    return {variable: key for variable, key in found.items() if key}


def _stored_names(stored: Checkpoint) -> list[tuple[str, str]]:
    """What the variable that each key was saved from was called."""
    if graph := graph_of(stored):
        owners = graph.owners.items()
        pairs = [(a.full_name, a.checkpoint_key) for _, n in owners for a in n.proto.attributes]
        return [(name, key) for name, key in pairs if name and key in stored]
    if stored.format != "keras":
        return [(key, key) for key in stored]
    names = []
    for key in stored:
        if own := _KERAS_3_KEY.search(key):
            layer = stored.layer_name(key)  # type: ignore[attr-defined]
            names += [(f"{layer}/{own[1]}", key)] if layer else []
        elif not key.startswith("optimizer_weights/"):  # Keras 2: model_weights/LAYER/NAME:0.
            name = key.removeprefix("model_weights/").partition("/")[2]
            names.append((name.removesuffix(":0"), key))
    return names


def _excluded(
    live: Model, stored: Checkpoint, keys: dict[Variable, str], scopes: list[str]
) -> set[Variable]:
    names = {v: [v.label, *v.names, *([keys[v]] if v in keys else [])] for v in live.variables}
    excluded: set[Variable] = set()
    for scope in scopes:
        found = {v for v in names if any(in_scope(name, scope) for name in names[v])}
        if not found and not any(in_scope(name, scope) for name in stored):
            labels = [name for known in names.values() for name in known]
            raise matches_nothing(f"The scope to exclude, {scope},", scope, labels)
        excluded |= found
    return excluded


def _mismatch(variable: Variable, stored: Checkpoint, key: str) -> Finding | None:
    """Floats of another width are cast. Any other change of type could change a value."""
    info, dtype, shape = stored.info(key), _dtype(variable), variable.value.shape
    fits = shape == info.shape if isinstance(shape, tuple) else shape.is_compatible_with(info.shape)
    if not fits:
        return Finding(variable.label, "shape", f"it is {shape}, and {key} is {info.shape}")
    if dtype != info.dtype and not ("float" in dtype and "float" in info.dtype):
        return Finding(variable.label, "dtype", f"it is {dtype}, and {key} is {info.dtype}")
    return None


def _dtype(variable: Variable) -> str:
    dtype = variable.value.dtype
    return str(getattr(dtype, "name", dtype))
