"""Load a SavedModel from any file system, and pick one of its entry points."""

from __future__ import annotations

import dataclasses
import errno
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorlift import storage
from tensorlift._errors import InputError
from tensorlift.checkpoint._locate import is_saved_model
from tensorlift.ops._tensors import tensorflow, with_paths

_GLOB = set("[]*?")


def load(path: str) -> Any:
    """As `tf.saved_model.load`. A download lives as long as the result, which reads its assets."""
    tf = tensorflow()
    if not storage.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if not is_saved_model(path):
        raise InputError(f"{path} has no saved_model.pb. Name the folder that holds that file.")
    scratch = tempfile.mkdtemp(prefix="tensorlift-module-")
    try:
        folder = storage.fetch(path, Path(scratch, "download")).absolute()
        if _GLOB & set(str(folder)):  # TensorFlow would take the weights' path for a pattern.
            Path(scratch, "link").symlink_to(folder, target_is_directory=True)
            folder = Path(scratch, "link")
        try:
            loaded = tf.saved_model.load(str(folder))
        except Exception as error:
            raise InputError(
                f"tf.saved_model.load fails on {path}. If it has custom ops, import their library "
                f"first; if it is old or damaged, export it again. The cause: {error}"
            ) from error
    except BaseException:
        shutil.rmtree(scratch)
        raise
    weakref.finalize(loaded, _remove, scratch, os.getpid())
    return loaded


def _remove(scratch: str, owner: int) -> None:
    if os.getpid() == owner:  # Not when a forked worker exits.
        shutil.rmtree(scratch, ignore_errors=True)


@dataclasses.dataclass(frozen=True, eq=False)
class EntryPoint:
    """One way to call a loaded SavedModel, and the state that goes with it."""

    function: Any
    inputs: Any  # A nest of specs, or None if it takes several kinds.
    variables: Sequence[Any]
    trainable_variables: Sequence[Any] = ()
    regularization_losses: Sequence[Any] = ()
    takes_training: bool = False
    is_serving: bool = False

    def __call__(self, inputs: Any, training: bool, options: Mapping[str, Any]) -> Any:
        if self.is_serving:
            if isinstance(inputs, Mapping):
                inputs = {self._argument(key): value for key, value in inputs.items()}
            elif len(self.inputs) == 1:
                inputs = dict.fromkeys(self.inputs, inputs)
            return self.function(**self._fit(inputs), **options)
        flag = {"training": training} if self.takes_training else {}
        return self.function(self._fit(inputs), **flag, **options)

    def _argument(self, key: str) -> str:
        """Loading makes Python names of a signature's inputs, such as `user_age` of `user.age`."""
        name = re.sub(r"\W", "_", str(key))
        return next((known for known in (key, name, f"arg_{name}") if known in self.inputs), key)

    def _fit(self, inputs: Any) -> Any:
        """Check the inputs, and give floats their saved type, as mixed precision needs."""
        tf = tensorflow()
        if self.inputs is None:
            return inputs
        # Told to take a list for a tuple, `assert_same_structure` would take any key for another.
        specs, values = dict(with_paths(self.inputs)), dict(with_paths(inputs))
        if specs.keys() != values.keys():
            raise self._mismatch(inputs)
        fitted = []
        for keys, spec in specs.items():
            value = values[keys]
            if isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec | tf.RaggedTensorSpec):
                if not tf.is_tensor(value):
                    raise self._mismatch(inputs)
                if spec.dtype.is_floating and tf.as_dtype(value.dtype).is_floating:
                    value = tf.cast(value, spec.dtype)
                if not spec.is_compatible_with(value):
                    raise self._mismatch(inputs)
                if isinstance(spec, tf.TensorSpec):  # A trace refuses a vaguer shape than its own.
                    value = tf.ensure_shape(value, spec.shape)
            fitted.append(value)
        return tf.nest.pack_sequence_as(self.inputs, fitted)

    def _mismatch(self, inputs: Any) -> InputError:
        tf = tensorflow()
        found = tf.nest.map_structure(
            lambda leaf: tf.type_spec_from_value(leaf) if tf.is_tensor(leaf) else leaf, inputs
        )
        return InputError(f"The module takes {self.inputs}, but was given {found}.")


def find_entry_point(loaded: Any, signature: str | None, path: str) -> EntryPoint:
    """The callable of that name, or else the serving signature."""
    if signature is None and _is_reusable(loaded):
        return _reusable(loaded)
    pieces = {name: piece for name, piece in vars(loaded).items() if _is_reusable(piece)}
    name = "serving_default" if signature is None else signature
    if name in pieces:
        return _reusable(pieces[name])
    if name in loaded.signatures:
        function = loaded.signatures[name]
        inputs = dict(function.structured_input_signature[1])
        return EntryPoint(function, inputs, _distinct(function.variables), is_serving=True)
    known = sorted({*pieces, *loaded.signatures})
    remedy = f"Pass one of {known} as signature." if known else "Save it with export_module."
    raise InputError(f"{path} has no signature {name!r}. {remedy}")


def _distinct(variables: Sequence[Any]) -> tuple[Any, ...]:
    return tuple({id(variable): variable for variable in variables}.values())


def _is_reusable(piece: Any) -> bool:
    return callable(piece) and bool(getattr(piece.__call__, "concrete_functions", None))


def _reusable(piece: Any) -> EntryPoint:
    function = piece.__call__
    traces = function.concrete_functions
    firsts = [next(iter(trace.structured_input_signature[0]), None) for trace in traces]
    arguments = function.function_spec.fullargspec
    # A module saved by hand may have left the lists out. Then it has nothing to fine-tune.
    trainable = tuple(getattr(piece, "trainable_variables", ()))
    used = [variable for trace in traces for variable in trace.variables]
    return EntryPoint(
        function,
        inputs=firsts[0] if all(first == firsts[0] for first in firsts) else None,
        variables=_distinct([*getattr(piece, "variables", ()), *trainable, *used]),
        trainable_variables=trainable,
        regularization_losses=tuple(getattr(piece, "regularization_losses", ())),
        takes_training="training" in (*arguments.args, *arguments.kwonlyargs),
    )
