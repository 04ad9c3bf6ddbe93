"""Open a SavedModel's proto, and find in it what loaders look for."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from tensorlift._errors import InputError
from tensorlift._graph.limits import MAX_BYTES, size_text
from tensorlift._graph.tensorflow import AssetFileDef, SavedModel
from tensorlift.checkpoint._locate import MODEL_FILES

_INIT_SIGNATURE = "__saved_model_init_op"
_NOT_SERVED = (_INIT_SIGNATURE, "__saved_model_train_op")


def parse_file(path: Path, proto: Any) -> Any:
    """Fill `proto` from a binary or, if the name says so, a text file."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(
            f"{path} has {size_text(size)}, and no graph is over {size_text(MAX_BYTES)}. "
            "Check that it is the model's file."
        )
    data = path.read_bytes()
    try:
        if path.suffix.lower() == ".pbtxt":
            wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
            text_format.Parse(data.decode("utf-16" if wide else "utf-8-sig"), proto)
        else:
            proto.ParseFromString(data)
    except (DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Run: git lfs pull") from error
        raise InputError(
            f"{path} is truncated or damaged, or is no {proto.DESCRIPTOR.name}. Copy it again."
        ) from error
    return proto


def graph_file(folder: Path) -> Path:
    return next(folder / name for name in MODEL_FILES if (folder / name).exists())


def read_meta_graph(folder: Path, tags: Collection[str] | None) -> tuple[Any, list[str]]:
    """The graph with these tags (by default the only one, or `serve`), and the other tag sets."""
    path = graph_file(folder)
    graphs = parse_file(path, SavedModel()).meta_graphs
    if not graphs:
        raise InputError(f"{path} is empty or holds no graph. Copy or export it again.")
    offered = [",".join(graph.meta_info_def.tags) for graph in graphs]
    wanted = set(tags or (graphs[0].meta_info_def.tags if len(graphs) == 1 else ["serve"]))
    for index, graph in enumerate(graphs):
        if set(graph.meta_info_def.tags) == wanted:
            return graph, offered[:index] + offered[index + 1 :]
    raise InputError(
        f"The model has no graph tagged {','.join(sorted(wanted))}. "
        f"Pass one of: {'; '.join(f'--tags {text}' for text in offered)}"
    )


def signature_defs(meta_graph: Any) -> dict[str, Any]:
    names = sorted(name for name in meta_graph.signature_def if name not in _NOT_SERVED)
    return {name: meta_graph.signature_def[name] for name in names}


def init_ops(meta_graph: Any) -> list[str]:
    """The nodes to run after restoring, from wherever the writer's version put them."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name]
    # Without any of the first two, `tf.saved_model.load` falls back on the last.
    for key in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
        if key in meta_graph.collection_def:
            return list(meta_graph.collection_def[key].node_list.value)
    return []


def asset_files(meta_graph: Any) -> dict[str, str]:
    """The file name for each tensor that is fed an asset's path."""
    files = list(meta_graph.asset_file_def)
    if not files and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        files = [AssetFileDef.FromString(item.value) for item in packed]
    return {file.tensor_info.name: file.filename for file in files}
