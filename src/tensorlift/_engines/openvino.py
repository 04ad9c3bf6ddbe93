"""Run a stage on the CPU with OpenVINO, through its reader of frozen graphs."""

from __future__ import annotations

import functools
import re
import tempfile
from pathlib import Path
from typing import Any

from tensorlift._engines import openvino_limits as limits
from tensorlift._engines.base import Arrays, Task
from tensorlift._environment import import_openvino
from tensorlift._graph.editor import Editor
from tensorlift._graph.encode import Encoder
from tensorlift._graph.ir import Graph, ancestors, apply
from tensorlift._graph.tensorflow import GraphDef
from tensorlift._lowering.guard import Guard, compilable
from tensorlift._lowering.specialise import specialise
from tensorlift._passes import weights_first
from tensorlift._passes.pipeline import Pipeline
from tensorlift._targets.tracing import RefusedError

_MAX_WEIGHTS = 1 << 30  # A GraphDef ends at 2 GiB.
_OPTIONS = ("hoist_from_loops", "unroll_loops")  # Its own loops copy their state at each turn.
_PRECISIONS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


@functools.cache
def _core() -> Any:
    return import_openvino().Core()


def compile_stage(
    task: Task,
    guard: Guard,
    precision: str,
    threads: int | None,
) -> _Program:
    graph, ports = specialise(task.body, guard)
    pipeline = Pipeline({})
    weights_first.undo(Editor(graph))
    graph = pipeline.tidy(graph)
    for option in _OPTIONS:
        graph = pipeline.apply(option, graph) or graph
    if why := limits.objection(graph):
        raise RefusedError("OpenVINO", why)
    # Left alone, it lowers the precision wherever the processor is faster for that.
    config = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[precision],
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        **({"INFERENCE_NUM_THREADS": threads} if threads else {}),
    }
    with tempfile.TemporaryDirectory(prefix="tensorlift-") as scratch:
        inputs, outputs = _freeze(graph, task, Path(scratch, "stage.pb"))
        try:
            compiled = _core().compile_model(
                _core().read_model(f"{scratch}/stage.pb"), "CPU", config
            )
            return _Program(compiled, dict(zip(inputs, ports, strict=True)), outputs)
        except Exception as error:  # Its frontend's errors have no base of their own.
            raise RefusedError("OpenVINO", _gist(error)) from error


def _freeze(graph: Graph, task: Task, path: Path) -> tuple[list[str], list[str]]:
    """Write the graph, and return the names of its input and output tensors."""
    graph = compilable(graph)
    weights = {node.value.digest: node.value.nbytes for node in graph.all_nodes() if node.value}
    if sum(weights.values()) > _MAX_WEIGHTS:
        raise RefusedError("OpenVINO", "its weights are too large for one frozen graph")
    for node, shape in zip(graph.inputs, graph.input_shapes or (), strict=True):
        node.attrs["shape"] = shape
    results = [apply("Identity", tensor).node for tensor in graph.outputs]
    proto = GraphDef(versions={"producer": task.model.producer})
    encoder = Encoder(proto, task.model.library, lambda _: None)
    ends = [*graph.inputs, *results]
    named = {node: encoder.names.take(f"edge_{index}") for index, node in enumerate(ends)}
    names = encoder.add(ancestors(ends), named)
    path.write_bytes(proto.SerializeToString())
    return [f"{names[n]}:0" for n in graph.inputs], [f"{names[n]}:0" for n in results]


def _gist(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if not re.search(r"src/\S+:\d+|^\W*$", line)]
    telling = [line for line in lines if "No translator" in line or "No conversion" in line]
    return " ".join(telling or lines[-2:]) or repr(error)


class _Program:
    def __init__(self, compiled: Any, inputs: dict[str, int], outputs: list[str]) -> None:
        self._compiled, self._outputs = compiled, outputs
        self._inputs = [
            (x, inputs[name]) for x in compiled.inputs for name in x.names & inputs.keys()
        ]
        self._idle = [self._request()]

    def _request(self) -> tuple[Any, list[tuple[Any, int]], list[Any]]:
        """One for each call in hand, with views of its buffers."""
        request = self._compiled.create_infer_request()
        inputs = [(request.get_tensor(x).data, port) for x, port in self._inputs]
        return request, inputs, [request.get_tensor(name).data for name in self._outputs]

    def __call__(self, arrays: Arrays) -> Arrays | None:
        try:
            held = self._idle.pop()
        except IndexError:
            held = self._request()
        request, inputs, outputs = held
        try:
            for buffer, port in inputs:
                if not limits.admits(arrays[port]):
                    return None
                buffer[...] = arrays[port]
            request.infer(share_outputs=True)
            return [buffer.copy() for buffer in outputs]
        finally:
            self._idle.append(held)
