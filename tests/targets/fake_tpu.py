"""Take the TPU out of a TPU graph, so that all else in it can be compared and run."""

import hashlib
import shutil
from pathlib import Path

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

_COPIES = ("Identity", "TPUReplicatedInput", "TPUReplicatedOutput")


def with_cpu_calls(path, destination):
    """A copy with only the TPU graph, in which each cluster is compiled for the CPU."""
    saved = SavedModel.FromString((Path(path) / "saved_model.pb").read_bytes())
    del saved.meta_graphs[:-1]
    library = saved.meta_graphs[0].graph_def.library
    for function in library.function:
        leaving = {node.name for node in function.node_def if node.op == _COPIES[2]}
        for node in function.node_def:
            if node.op == "TPUPartitionedCall":
                node.op = "StatefulPartitionedCall"
                node.input.remove(next(text for text in node.input if "Ordinal" in text))
                node.attr["_XlaMustCompile"].b = True
                node.attr.pop("autotuner_thresh", None)
            elif node.op in _COPIES[1:]:
                node.op, dtype = "Identity", node.attr["T"].type
                node.ClearField("attr")
                node.attr["T"].type = dtype
            elif node.op.startswith("TPU"):
                node.op = "NoOp"
                node.ClearField("attr")
            node.input[:] = [
                t.replace(":outputs:", ":output:") if t.split(":")[0] in leaving else t
                for t in node.input
            ]
            for key in [key for key in node.attr if key.startswith(("_tpu", "_pivot"))]:
                del node.attr[key]
    shutil.copytree(path, destination)
    (Path(destination) / "saved_model.pb").write_bytes(saved.SerializeToString())
    return destination


def computations(meta_graph, is_call):
    """A digest of what each called function computes, through copies and whatever the names."""
    functions = {f.signature.name: f for f in meta_graph.graph_def.library.function}

    def of_function(name):
        function = functions[name]
        nodes = {node.name: node for node in function.node_def}
        known = {a.name: f"{i} {a.type}" for i, a in enumerate(function.signature.input_arg)}

        def of_tensor(text):
            node = nodes.get(text.split(":")[0])
            if node and node.op in _COPIES:
                return of_tensor(node.input[0])
            if text not in known:
                attrs = [
                    (key, of_function(value.func.name) if value.func.name else str(value))
                    for key, value in sorted(node.attr.items())
                    if key[0] != "_"
                ]
                inputs = [of_tensor(given) for given in node.input if given[0] != "^"]
                content = repr((node.op, attrs, inputs, text.split(":")[1:]))
                known[text] = hashlib.sha256(content.encode()).hexdigest()
            return known[text]

        return [of_tensor(function.ret[output.name]) for output in function.signature.output_arg]

    calls = (node for f in functions.values() for node in f.node_def if is_call(node))
    return sorted(of_function(node.attr["f"].func.name) for node in calls)
