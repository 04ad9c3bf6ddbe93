"""Make a stage for one case alone."""

from __future__ import annotations

from tensorlift._graph.inline import instantiate
from tensorlift._graph.ir import Graph, constant, inputs_like
from tensorlift._lowering.guard import Guard


def specialise(stage: Graph, guard: Guard) -> tuple[Graph, list[int]]:
    """The stage with the guard's shapes and values, and the inputs that it still takes."""
    ports = [port for port in range(len(stage.inputs)) if port not in guard.values]
    inputs = dict(zip(ports, inputs_like(stage.parameters[port] for port in ports), strict=True))
    arguments = [
        inputs.get(port) or constant(guard.array(port, tensor.dtype))
        for port, tensor in enumerate(stage.parameters)
    ]
    outputs, effects = instantiate(stage, arguments)
    core = Graph([tensor.node for tensor in inputs.values()], outputs, effects, stage.name)
    core.input_shapes = [guard.shapes[port] for port in ports]
    return core, ports
