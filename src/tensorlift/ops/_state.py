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

    tf = tensorflow()
    objects = list(_reachable(fn))
    wrappers = [item for item in objects if isinstance(item, keras.Variable)]
    frozen = {id(wrapper.value) for wrapper in wrappers if not wrapper.trainable}
    variables = used_variables(traces)
    trainable = [v for v in variables if v.trainable and id(v) not in frozen]

    declared = getattr(getattr(fn, "__self__", fn), "regularization_losses", None)
    if declared is None:
        declared = [functools.partial(w.regularizer, w) for w in wrappers if w.regularizer]
    losses, loss_traces = [], []
    for loss in map(_as_function, declared):
        trace = loss.get_concrete_function()
        if set(map(id, trace.variables)) & set(map(id, trainable)):
            losses.append(loss)
            loss_traces.append(trace)

    captured = {id(handle) for trace in [*traces, *loss_traces] for handle in trace.captured_inputs}
    hidden = used_variables(loss_traces)
    for item in objects:
        if isinstance(item, tf.saved_model.Asset):
            hidden += [item] if id(item.asset_path) in captured else []
        elif isinstance(item, tf.saved_model.experimental.TrackableResource):
            hidden += [item] if id(item.resource_handle) in captured else []
    return State(variables, trainable, losses, hidden)


def used_variables(traces: Iterable[Any]) -> list[Any]:
    """The variables of concrete functions, in the order of first use."""
    found = {}
    for trace in traces:
        # `trace.variables` comes from a set, so its order differs from run to run.
        order = {id(handle): index for index, handle in enumerate(trace.captured_inputs)}
        for variable in sorted(trace.variables, key=lambda v: order.get(id(v.handle), len(order))):
            found[id(variable)] = variable
    return list(found.values())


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
