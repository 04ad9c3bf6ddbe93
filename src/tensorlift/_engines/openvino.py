"""Run a stage on the CPU with OpenVINO, through its reader of frozen graphs."""

from __future__ import annotations

import functools
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorlift._engines import openvino_limits as limits
from tensorlift._engines.base import Arrays, Program, Task
from tensorlift._engines.rows import Rows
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
    streams: int = 1,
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
        "NUM_STREAMS": streams,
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


def compile_in_streams(
    task: Task, rows: Rows, each: int, streams: int, precision: str, threads: int | None
) -> Program:
    """Run `each` rows in each stream. Cores then wait for each other once, and not at each op."""
    program = compile_stage(task, rows.guard(each), precision, threads, streams)

    def run(arrays: Arrays) -> Arrays | None:
        parts = program.together(
            [rows.window(arrays, n * each, each, each) for n in range(streams)]
        )
        return rows.gather(parts, [each] * streams) if parts else None

    return run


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


class _Request:
    """One for each run in hand, with views of its buffers."""

    def __init__(self, compiled: Any, inputs: Mapping[str, int], outputs: Sequence[str]) -> None:
        self.request = request = compiled.create_infer_request()
        used = ((x, inputs[name]) for x in compiled.inputs for name in x.names & inputs.keys())
        self._inputs = [(request.get_tensor(x).data, port) for x, port in used]
        self._outputs = [request.get_tensor(name).data for name in outputs]

    def fill(self, arrays: Arrays) -> bool:
        for buffer, port in self._inputs:
            buffer[...] = arrays[port]
            if not limits.admits(buffer):
                return False
        return True

    def results(self) -> Arrays | None:
        if any(map(limits.has_nan, self._outputs)):
            return None
        return [buffer.copy() for buffer in self._outputs]


class _Program:
    def __init__(self, compiled: Any, inputs: Mapping[str, int], outputs: Sequence[str]) -> None:
        self._new = functools.partial(_Request, compiled, inputs, outputs)
        self._idle = [self._new()]

    def __call__(self, arrays: Arrays) -> Arrays | None:
        held = self._take()
        results = None
        if held.fill(arrays):
            held.request.infer(share_outputs=True)
            results = held.results()
        self._idle.append(held)
        return results

    def together(self, pieces: Sequence[Arrays]) -> list[Arrays] | None:
        requests = [self._take() for _ in pieces]
        results: list[Arrays | None] = [None]
        if all(map(_Request.fill, requests, pieces)):
            for held in requests:
                held.request.start_async()
            for held in requests:
                held.request.wait()
            results = [held.results() for held in requests]
        self._idle += requests  # Not after an error, since some may still be running.
        return list(filter(None, results)) if all(results) else None

    def _take(self) -> _Request:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new()
