"""Save a sub-model as a reusable SavedModel.

The convention is TensorFlow Hub's: https://www.tensorflow.org/hub/reusable_saved_models
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from tensorlift._errors import InputError
from tensorlift.ops._serving import serving_signature
from tensorlift.ops._state import find_state
from tensorlift.ops._tensors import tensorflow

_DEFAULT = "serving_default"
_RESERVED = (_DEFAULT, "signatures", "variables", "trainable_variables", "regularization_losses")
_SET_BY_LOADER = ("graph_debug_info", "tensorflow_version", "tensorflow_git_version")
_PYTHON_OPS = {"EagerPyFunc", "PyFunc", "PyFuncStateless"}


def export_module(
    module: Callable[..., Any],
    path: str | os.PathLike[str],
    *,
    inputs: Any = None,
    signatures: Mapping[str, tuple[Callable[..., Any], Any]] | None = None,
    overwrite: bool = False,
) -> None:
    """Save a `tf.Module`, Keras 3 layer or model, or function, for training and for serving.

    >>> encoder = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    >>> export_module(encoder, "encoder")
    >>> tf.saved_model.load("encoder")(tf.ones([5, 3]), training=True).shape
    TensorShape([5, 2])

    Args:
        module: Called with one nest of tensors, and with `training` if it takes that.
        path: A local or remote folder, which appears whole or not at all.
        inputs: A `tf.TensorSpec` or a nest of specs. By default, the inputs of a Keras model or the
            `input_signature` of a `tf.function`.
        signatures: More entry points, as `{name: (callable, inputs)}`.
        overwrite: Replace a local folder that holds a SavedModel.
    """
    tf = tensorflow()
    from tensorlift import storage

    if not tf.executing_eagerly():
        raise InputError("export_module needs eager execution. Call it outside any tf.function.")
    if overwrite and storage.is_dir(path) and storage.list_dir(path):
        if not storage.exists(storage.join(path, "saved_model.pb")):
            raise InputError(
                f"{os.fspath(path)} holds files and no SavedModel, so it is not overwritten. "
                "Name a folder of the module's own."
            )
    root, serving = _reusable(module, inputs, "The module")
    served = {_DEFAULT: serving}
    for name, entry in (signatures or {}).items():
        _check_signature(name, entry)
        piece, served[name] = _reusable(entry[0], entry[1], f"Signature {name!r}")
        setattr(root, name, piece)
    with storage.publish_dir(path, overwrite=overwrite, marker="saved_model.pb") as folder:
        _save(root, str(folder), served)


def _save(root: Any, folder: str, served: Mapping[str, Any]) -> None:
    tf = tensorflow()
    try:
        tf.saved_model.save(root, folder, signatures=served)
    except (AssertionError, TypeError, ValueError) as error:
        if "untracked" not in str(error):
            raise InputError(f"tf.saved_model.save fails on the module: {error}") from error
        raise InputError(
            "The module uses a lookup table or other resource that it does not hold. "
            "Make that an attribute of a tf.Module or Keras layer within it."
        ) from error


def _check_signature(name: str, entry: object) -> None:
    taken = (*_RESERVED, *_SET_BY_LOADER)
    if not (isinstance(name, str) and name.isidentifier()) or name[0] == "_" or name in taken:
        raise InputError(
            f"{name!r} cannot name a signature. Use a Python identifier that begins with a letter "
            f"and is none of {', '.join(taken)}."
        )
    if not (isinstance(entry, tuple | list) and len(entry) == 2):
        raise InputError(f"Signature {name!r} must be a pair: (callable, inputs).")


def _reusable(fn: Callable[..., Any], inputs: Any, what: str) -> tuple[Any, Any]:
    """An object with the convention's attributes, and its serving signature."""
    tf = tensorflow()
    if not callable(fn):
        raise InputError(f"{what} is a {type(fn).__name__}, which cannot be called. Add __call__.")
    specs = _input_specs(fn, inputs, what)
    forward, flag = _with_training_flag(fn)

    def call(inputs: Any, training: bool = False) -> Any:
        return forward(inputs, **({flag: training} if flag else {}))

    function = tf.function(call)
    traces = [_trace(function, specs, training, what) for training in (False, True)]
    state = find_state(fn, traces)
    piece = tf.__internal__.tracking.AutoTrackable()  # A tf.Module would not let these be set.
    piece.__call__ = function
    piece.variables = state.variables
    piece.trainable_variables = state.trainable_variables
    piece.regularization_losses = state.regularization_losses
    piece._hidden = state.hidden
    return piece, serving_signature(function, specs)


def _trace(function: Any, specs: Any, training: bool, what: str) -> Any:
    try:
        trace = function.get_concrete_function(specs, training=training)
    except Exception as error:
        raise InputError(
            f"{what} could not be traced on {specs} with training={training}. It must work in a "
            f"tf.function, with all its inputs in the first argument. The cause: {error}"
        ) from error
    if not trace.outputs:
        raise InputError(f"{what} returns no tensor. Return a tensor or a nest of them.")
    graph = trace.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    if any(node.op in _PYTHON_OPS for node in nodes):
        raise InputError(
            f"{what} uses tf.py_function or tf.numpy_function, whose Python code cannot be saved. "
            "Write that step in TensorFlow ops, or leave it outside the module."
        )
    return trace


def _with_training_flag(fn: Callable[..., Any]) -> tuple[Callable[..., Any], str | None]:
    """What to call, and its argument that says whether it is training."""
    code = _code(fn)
    parameters = inspect.signature(code).parameters
    flag = next((name for name in ("training", "is_training") if name in parameters), None)
    if flag and getattr(code, "input_signature", None) is not None:
        return code.python_function, flag  # An input signature pins the flag to its default.
    if flag is None and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return fn, "training"
    return fn, flag


def _code(fn: Any) -> Any:
    """The function or `tf.function` that runs when `fn` is called."""
    polymorphic = tensorflow().types.experimental.PolymorphicFunction
    return fn.__call__ if isinstance(fn.__call__, polymorphic) else fn


def _input_specs(fn: Callable[..., Any], inputs: Any, what: str) -> Any:
    import keras

    tf = tensorflow()
    if inputs is None and isinstance(fn, keras.layers.Layer):
        inputs = getattr(fn, "input", None)
        if inputs is None and isinstance(fn, keras.Sequential) and fn.built:
            inputs = next(iter(getattr(fn, "inputs", [])), None)
    if inputs is None:
        inputs = next(iter(getattr(_code(fn), "input_signature", None) or []), None)
    remedy = "Describe each input with a spec, such as tf.TensorSpec([None, 3], tf.float32)."
    if inputs is None:
        raise InputError(f"{what} does not declare its inputs, so pass inputs. {remedy}")

    def as_spec(leaf: Any) -> Any:
        if isinstance(leaf, tf.TypeSpec):
            return leaf
        if not isinstance(leaf, keras.KerasTensor):
            raise InputError(f"{what} has a {type(leaf).__name__} among its inputs. {remedy}")
        if getattr(leaf, "ragged", False):
            return tf.RaggedTensorSpec(leaf.shape, leaf.dtype, leaf.ragged_rank)
        if leaf.sparse:
            return tf.SparseTensorSpec(leaf.shape, leaf.dtype)
        is_numbered = leaf.name.startswith(("keras_tensor", "input_layer"))  # By Keras's counter.
        return tf.TensorSpec(leaf.shape, leaf.dtype, None if is_numbered else leaf.name)

    return tf.nest.map_structure(as_spec, inputs)
