"""The `checkpoint` state file, which says which of a folder's checkpoints is the latest."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Sequence
from typing import Any

from tensorlift import storage
from tensorlift._messages import declare
from tensorlift.checkpoint._format import CheckpointError

FILE = "checkpoint"
_MAX_SIZE = 16 << 20
State = declare(
    "tensorlift.state",
    {
        "State": {
            1: "string model_checkpoint_path",
            2: "repeated string all_model_checkpoint_paths",
            3: "repeated double all_model_checkpoint_timestamps",
            4: "double last_preserved_timestamp",
        }
    },
)["State"]


def read(folder: str) -> Any:
    """The state of a folder, which is empty if there is no file."""
    path = storage.join(folder, FILE)
    try:
        data = storage.read_bytes(path) if storage.size(path) <= _MAX_SIZE else None
    except (FileNotFoundError, NotADirectoryError):
        return State()
    except IsADirectoryError:
        data = None
    from google.protobuf import text_format

    try:
        if data is not None:
            return text_format.Merge(data.decode(json.detect_encoding(data)), State())
    except (text_format.ParseError, ValueError):
        pass
    raise CheckpointError(f"{path} is not a state file that TensorFlow can read.")


def last_part(path: str) -> str:
    """The name at the end of a path that any system wrote."""
    return re.split(r"[/\\]", path)[-1]


def render(latest: str, others: Sequence[str], old: Any) -> bytes:
    """A state file of relative paths, with the times that `old` has for them."""
    from google.protobuf import text_format

    names = [*dict.fromkeys(name for name in others if name != latest), latest]
    state = State(model_checkpoint_path=latest, all_model_checkpoint_paths=names)
    paths, times = old.all_model_checkpoint_paths, old.all_model_checkpoint_timestamps
    if times and len(times) == len(paths):
        known = dict(zip(map(last_part, paths), times, strict=True))
        now = time.time()
        state.all_model_checkpoint_timestamps.extend(known.get(last_part(n), now) for n in names)
    state.last_preserved_timestamp = old.last_preserved_timestamp
    return text_format.MessageToString(state, as_utf8=False).encode()
