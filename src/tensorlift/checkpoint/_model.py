"""The variables of a live model, and the names by which a checkpoint may know them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorlift._environment import import_tensorflow
from tensorlift._errors import InputError
from tensorlift.checkpoint._objects import Node, below, escape

import_tensorflow()

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

_NO_WEIGHTS = (keras.optimizers.Optimizer, keras.metrics.Metric, keras.random.SeedGenerator)
_OLD_LAYERS = "_layer_checkpoint_dependencies"


@dataclass(eq=False)
class Variable:
    """`names` are those that it may be stored under, the best first."""

    label: str
    value: Any
    names: list[str] = field(default_factory=list)


class Model:
    def __init__(self, root: Any) -> None:
        if not isinstance(root, tf.__internal__.tracking.Trackable):
            raise InputError(f"A {type(root).__name__} is no tf.Module or Keras model. Give one.")
        self.root = root
        self._by_id: dict[int, Variable] = {}
        queue, seen = [(root, "")], {id(root)}
        for item, path in queue:
            if isinstance(item, keras.layers.Layer):
                for weight in item.weights:
                    self._add(weight, None)
            if isinstance(item, tf.Variable | keras.Variable):
                self._add(item, path)
                continue
            for name, child in _children(item).items():
                if id(child) not in seen:
                    seen.add(id(child))
                    queue.append((child, below(path, name)))
        self.variables = list(self._by_id.values())
        for item, _ in queue:
            if isinstance(item, keras.layers.Layer):
                for key, variable in self._own(item).items():
                    variable.names.append(f"{item.name}/{key}")

    def _add(self, value: Any, path: str | None) -> None:
        if id(value) not in self._by_id:
            if isinstance(value, keras.Variable):
                label = value.path
                names = [label, label.removeprefix(f"{getattr(self.root, 'name', '')}/")]
            else:
                label, names = path or value.name, [value.name.removesuffix(":0")]
            self._by_id[id(value)] = Variable(label, value, names)
        self._by_id[id(value)].names += [path] if path else []

    def _own(self, layer: Any) -> dict[str, Variable]:
        """A layer's own variables, under the keys that Keras 3 saves them with."""
        store: dict[str, Any] = {}
        layer.save_own_variables(store)
        return {key: self._by_id[id(v)] for key, v in store.items() if id(v) in self._by_id}

    def along(self, start: Node) -> dict[Variable, Node]:
        """Walk the model and an object graph side by side, as a restore does."""
        found: dict[Variable, Node] = {}
        queue, seen = [(self.root, start)], {id(self.root)}
        for item, node in queue:
            if variable := self._by_id.get(id(item)):
                found[variable] = node
                continue
            for name, child in _children(item).items():
                if name in node.children and id(child) not in seen:
                    seen.add(id(child))
                    queue.append((child, node.children[name]))
        return found

    def at_keras_path(self, path: str) -> Variable | None:
        """The variable that Keras 3 saves at a path such as `layers/dense_1/vars/0`."""
        before, found, key = f"/{path}".rpartition("/vars/")
        item, previous = self.root, ""
        for part in before.split("/")[1:]:
            if previous == _OLD_LAYERS:  # Keras 2.13 counts each layer with weights twice.
                part = re.sub(r"_(\d+)$", lambda count: f"_{int(count[1]) // 2}", part)
            if isinstance(item, keras.layers.Layer):
                item = getattr(item, "layers" if part == _OLD_LAYERS else part, None)
            elif isinstance(item, dict | list | tuple):
                item = _by_class(item.values() if isinstance(item, dict) else item).get(part)
            else:
                return None
            previous = part
        return self._own(item).get(key) if found and isinstance(item, keras.layers.Layer) else None


def _children(item: Any) -> dict[str, Any]:
    """What an object tracks, without optimizers, metrics and seeds."""
    found = tf.train.TrackableView.children(item).items()
    return {
        escape(name): child
        for name, child in found
        if not isinstance(child, _NO_WEIGHTS) and not hasattr(child, "apply_gradients")
    }


def _by_class(items: Iterable[Any]) -> dict[str, Any]:
    """Keras 3 names what a list holds by class and count: `dense`, `dense_1`."""
    counts: Counter[str] = Counter()
    named = {}
    for item in items:
        name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", type(item).__name__).lower()
        name = "container" if isinstance(item, dict | list | tuple) else name
        named[f"{name}_{counts[name]}" if counts[name] else name] = item
        counts[name] += 1
    return named
