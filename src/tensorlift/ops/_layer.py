"""What `import_module` returns. Importing this file imports TensorFlow and Keras."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tensorlift._errors import InputError
from tensorlift.ops._loading import find_entry_point, load
from tensorlift.ops._tensors import traceable


class ImportedModule(keras.layers.Layer, tf.Module):  # type: ignore[misc]
    """A loaded SavedModel, called as `module(inputs, training=False)`. See `import_module`.

    Keras 3 and `tf.Module` each find only their own kind of child and of variable. So this is both
    kinds of child, and holds each variable both bare and in a Keras wrapper.
    """

    name = ""  # Keras assigns to it, which the property of `tf.Module` forbids.

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        signature: str | None = None,
        trainable: bool = False,
        **layer_options: Any,
    ) -> None:
        if keras.backend.backend() != "tensorflow":
            raise InputError(
                f"A SavedModel cannot run on Keras's {keras.backend.backend()} backend. "
                "Set KERAS_BACKEND=tensorflow before importing TensorFlow."
            )
        tf.Module.__init__(self, name="imported_module")
        keras.layers.Layer.__init__(self, autocast=False, **layer_options)
        self._source, self._signature = os.fspath(path), signature
        self._loaded = load(self._source)
        self._entry = find_entry_point(self._loaded, signature, self._source)
        if trainable and self._entry.is_serving:
            raise InputError(
                f"{signature or 'serving_default'!r} is a serving signature, which has no training "
                "behaviour. Import it frozen, or import a callable saved by export_module."
            )
        self._bare_variables = tuple(self._entry.variables)
        self._track_in_keras()
        self.trainable = trainable
        self.built = True

    def _track_in_keras(self) -> None:
        tunable = set(map(id, self._entry.trainable_variables))
        for variable in self._entry.variables:
            if variable.shape.is_fully_defined():  # Keras has no other kind.
                name = variable.name.partition(":")[0].replace("/", "_")
                wrapper = keras.Variable(
                    variable,
                    dtype=variable.dtype.name,
                    trainable=id(variable) in tunable,
                    name=name,
                )
                self._track_variable(wrapper)
        # As a weight's regularizer they count once, where `add_loss` would count each call.
        if self._entry.regularization_losses and self.trainable_weights:
            self.trainable_weights[0].regularizer = _SavedLosses(self._entry.regularization_losses)

    @property
    def trainable(self) -> bool:
        """Whether the weights learn. After setting it, compile or trace the outer model again."""
        return bool(super().trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value)
        tunable = set(map(id, self._entry.trainable_variables))
        for variable in self._entry.variables:
            # `tf.Module` and `tf.GradientTape` ask the variable, which has no public setter.
            for copy in getattr(variable, "values", [variable]):  # One a replica.
                copy._trainable = bool(value) and id(variable) in tunable

    @property
    def regularization_losses(self) -> list[Callable[[], Any]]:
        """Functions whose results a custom loop adds to its loss. Keras adds them by itself."""
        return list(self._entry.regularization_losses) if self.trainable else []

    @traceable
    def call(self, inputs: Any, training: Any = None, **options: Any) -> Any:
        """Run the module. Other keyword arguments are handed on to it."""
        training = training if self.trainable else False
        if tf.is_tensor(training):
            return tf.cond(
                training,
                lambda: self._entry(inputs, True, options),
                lambda: self._entry(inputs, False, options),
            )
        return self._entry(inputs, bool(training), options)

    def get_config(self) -> dict[str, Any]:
        """A `.keras` file holds this layer's weights, and only the path of its graph."""
        return {**super().get_config(), "path": self._source, "signature": self._signature}


class _SavedLosses(keras.regularizers.Regularizer):  # type: ignore[misc]
    def __init__(self, losses: Sequence[Callable[[], Any]]) -> None:
        self._losses = losses

    def __call__(self, weight: Any) -> Any:
        return tf.add_n([tf.cast(loss(), weight.dtype) for loss in self._losses])
