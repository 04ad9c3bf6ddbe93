"""Files on local disks, `gs://`, `s3://` and `hdfs://`, with Python's ordinary file errors.

Paths are ``str`` or ``Path``. Spaces and ``[ ]`` in them are plain characters, and so is ``*``
anywhere but in a pattern.
"""

from tensorlift.storage._copying import copy, copy_side_files, fetch
from tensorlift.storage._dated import MissingPartitionsWarning, list_dated_files
from tensorlift.storage._files import (
    exists,
    is_dir,
    open_file,
    read_bytes,
    read_json,
    read_text,
    size,
    touch,
    write_bytes,
    write_json,
    write_text,
)
from tensorlift.storage._listing import glob, list_dir, list_files
from tensorlift.storage._paths import join
from tensorlift.storage._publish import publish_dir
from tensorlift.storage._removing import remove, reset_dir

__all__ = [
    "MissingPartitionsWarning",
    "copy",
    "copy_side_files",
    "exists",
    "fetch",
    "glob",
    "is_dir",
    "join",
    "list_dated_files",
    "list_dir",
    "list_files",
    "open_file",
    "publish_dir",
    "read_bytes",
    "read_json",
    "read_text",
    "remove",
    "reset_dir",
    "size",
    "touch",
    "write_bytes",
    "write_json",
    "write_text",
]
