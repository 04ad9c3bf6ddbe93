"""Mark a function in the user's own code as a device stage."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def stage(fn: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have the planner put all of `fn` into one device stage, or name the op that prevents it.

        @tensorlift.stage
        def network(pixels, *, top=5):
            return model(pixels / 255)[:, :top]

    The function runs as before, anywhere. Its ops only gain an attribute, which
    `tf.saved_model.save` keeps and TensorFlow ignores.
    """

    name = getattr(fn, "__qualname__", type(fn).__name__).rpartition("<locals>.")[2]

    @functools.wraps(fn)
    def marked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        from tensorlift._graph import ops
        from tensorlift._graph.tensorflow import marking_ops, tf

        if tf.executing_eagerly():
            return fn(*args, **kwargs)
        autograph = tf.__internal__.autograph  # As if the caller had called `fn` itself.
        converted = autograph.tf_convert(fn, autograph.control_status_ctx())
        with marking_ops(ops.MARKED, name):
            return cast(_Result, converted(*args, **kwargs))

    # AutoGraph would otherwise rewrite this wrapper, and not only the function inside it.
    marked.autograph_info__ = None  # type: ignore[attr-defined]
    return marked
