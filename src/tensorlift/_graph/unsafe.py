"""Find what loading and calling a model would do outside itself.

This reads the protos, since they are what TensorFlow runs. A decoded graph leaves out the nodes
that reach no output, and every part of the restore op that fills no variable.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from tensorlift._graph import meta_graph as protos
from tensorlift._graph.calls import callees, functions_of
from tensorlift._graph.decode import constant_behind
from tensorlift._graph.model import Signature

_DEEDS = {
    "runs Python": re.compile(r"(Eager)?PyFunc(Stateless)?"),
    "runs a graph that cannot be checked": re.compile(r"DatasetFromGraph"),
    "writes files": re.compile(
        r"WriteFile|Save(V2|Slices|Dataset.*)?|MergeV2Checkpoints|CreateSummary(File|Db)Writer"
        r"|(Experimental)?DatasetToTFRecord|Snapshot.*Dataset.*|CacheDataset(V2)?|DumpTensor"
        r"|Debug(Identity.*|NanCount|NumericSummary)|FileSystemSetConfiguration"
        r"|(Experimental)?SqlDataset"
    ),
    "opens connections": re.compile(r"(Try)?Rpc.*|DataServiceDataset.*|RegisterDataset.*"),
}
_CONSOLE = {b"stdout", b"stderr", b"log(info)", b"log(warning)", b"log(error)"}

_Scope = Mapping[str, Any]  # The NodeDefs of the graph or of one function, by name.


def deed_of(op: str) -> str | None:
    return next((deed for deed, pattern in _DEEDS.items() if pattern.fullmatch(op)), None)


def unsafe_ops(meta_graph: Any, signatures: Iterable[Signature]) -> list[str]:
    """A phrase for each such op that loading the model, or calling these signatures, may run."""
    found: dict[str, str] = {}
    deeds: dict[str, str | None] = {"PrintV2": "writes files"}
    for node, scope in _reached(meta_graph, signatures):
        if node.op not in deeds:
            deeds[node.op] = deed_of(node.op)
        if deeds[node.op] and not _stays_in_process(node, scope):
            found.setdefault(node.op, f"{node.op} (node {node.name!r}) {deeds[node.op]}")
    return list(found.values())


def _reached(meta_graph: Any, signatures: Iterable[Signature]) -> Iterator[tuple[Any, _Scope]]:
    graph = {node.name: node for node in meta_graph.graph_def.node}
    loading = [meta_graph.saver_def.restore_op_name, *protos.init_ops(meta_graph)]
    needed = _needed(graph, loading, fed=())
    for signature in signatures:
        needed |= _needed(graph, signature.fetches.values(), set(signature.feeds.values()))
    functions = functions_of(meta_graph.graph_def)
    pending = [(node, graph) for node in needed.values()]
    for node, scope in pending:
        yield node, scope
        for name in callees(node, functions):
            if function := functions.pop(name, None):
                inner = {node.name: node for node in function.node_def}
                pending += [(node, inner) for node in function.node_def]


def _needed(graph: _Scope, roots: Iterable[str], fed: Collection[str]) -> dict[str, Any]:
    needed, pending = {}, list(roots)
    for text in pending:
        name, _, port = text.lstrip("^").partition(":")
        is_fed = not text.startswith("^") and f"{name}:{port or 0}" in fed
        if name in graph and name not in needed and not is_fed:
            needed[name] = graph[name]
            pending += graph[name].input
    return needed


def _stays_in_process(node: Any, scope: _Scope) -> bool:
    """Whether it prints to the console, or caches in memory."""
    if node.op == "PrintV2":
        return "output_stream" not in node.attr or node.attr["output_stream"].s in _CONSOLE
    if node.op.startswith("CacheDataset") and len(node.input) > 1:
        path = constant_behind(node.input[1], scope)
        return path is not None and not path.shape and not path.array().any()
    return False
