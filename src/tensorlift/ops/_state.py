"""Find what a traced function needs saved with it: variables, tables, assets and regularizers."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorlift.ops._tensors import tensorflow


@dataclasses.dataclass(frozen=True)
class State:
    """The fields of a reusable SavedModel, and what else its functions capture."""

    variables: list[Any]
    trainable_variables: list[Any]
    regularization_losses: list[Any]
    hidden: list[Any]


def find_state(fn: Callable[..., Any], traces: Sequence[Any]) -> State:
    """The state behind the concrete functions `traces` of the user's `fn`.

    Only what they capture is kept, so no optimizer, metric or unused head is saved.
    """
    import keras

    owner = getattr(fn, "__self__", fn)
    objects = list(_reachable(fn))
    wrappers = [item for item in objects if isinstance(item, keras.Variable)]
    stored = [item for item in map(_bare, objects) if isinstance(item, tensorflow().Variable)]
    frozen = _ids(getattr(owner, "variables", ())) - _ids(getattr(owner, "trainable_variables", ()))
    frozen |= _ids(wrapper for wrapper in wrappers if not wrapper.trainable)
    variables = _variables(traces, stored)
    trainable = [v for v in variables if v.trainable and id(v) not in frozen]
    tunable = _ids(trainable)

    declared = getattr(owner, "regularization_losses", None)
    if declared is None:
        declared = [functools.partial(w.regularizer, w) for w in wrappers if w.regularizer]
    losses, loss_traces = [], []
    for loss in map(_as_function, declared):
        trace = loss.get_concrete_function()
        if _ids(_variables([trace], stored)) & tunable:
            losses.append(loss)
            loss_traces.append(trace)

    hidden = [*_variables(loss_traces, stored), *_resources([*traces, *loss_traces], objects)]
    return State(variables, trainable, losses, hidden)


def _bare(variable: Any) -> Any:
    """The `tf.Variable` inside a Keras variable; anything else as it is."""
    import keras

    return variable.value if isinstance(variable, keras.Variable) else variable


def _ids(variables: Iterable[Any]) -> set[int]:
    return {id(_bare(variable)) for variable in variables}


def _variables(traces: Iterable[Any], stored: Iterable[Any]) -> list[Any]:
    """The variables that traces use, in the model's order. Their own differs from run to run."""
    used = {id(variable): variable for trace in traces for variable in trace.variables}
    found = []
    for variable in stored:
        # Under a strategy, a trace lists each replica's copy in place of the variable.
        copies = [used.pop(id(copy), None) for copy in (variable, *getattr(variable, "values", ()))]
        if any(copy is not None for copy in copies):
            found.append(variable)
    return found + sorted(used.values(), key=lambda variable: variable.name)


def _resources(traces: Iterable[Any], objects: Iterable[Any]) -> Iterator[Any]:
    """The tables and asset files that traces use."""
    saving = tensorflow().saved_model
    captured = {id(handle) for trace in traces for handle in trace.captured_inputs}
    for item in objects:
        if isinstance(item, saving.Asset) and id(item.asset_path) in captured:
            yield item
        if isinstance(item, saving.experimental.TrackableResource):
            if id(item.resource_handle) in captured:
                yield item


def _as_function(loss: Callable[[], Any]) -> Any:
    return tensorflow().function(lambda: loss())


def _reachable(root: object) -> Iterator[Any]:
    """Objects that `root` holds. TensorFlow's own walk misses closures and Keras 3's lists."""
    seen, pending = {}, [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item  # Kept alive, so that no id is used again.
            yield item
            pending.extend(reversed(_children(item, is_root=item is root)))


def _children(item: Any, *, is_root: bool) -> list[Any]:
    import keras

    tf = tensorflow()
    if isinstance(item, tf.Variable | keras.Variable):
        return []
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, list | tuple | set):
        return list(item)
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, tf.types.experimental.PolymorphicFunction):
        return [item.python_function]
    if inspect.ismethod(item):
        return [item.__self__, item.__func__]
    if inspect.isfunction(item):
        return _named_by(item)
    if isinstance(item, keras.layers.Layer):
        return [*item.variables, *vars(item).values()]
    if is_root or isinstance(item, tf.__internal__.tracking.Trackable):
        return list(getattr(item, "__dict__", {}).values())
    return []


def _named_by(function: Any) -> list[Any]:
    """What a function wraps and closes over, and the globals it names that are not more code."""
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # It closes over a name that is not bound yet.
        return []
    data = [value for value in found.globals.values() if not inspect.isfunction(value)]
    return [getattr(function, "__wrapped__", None), *found.nonlocals.values(), *data]
