"""Process settings that must be in place before TensorFlow is imported."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator

from tensorlift._errors import InputError

# Importing TensorFlow imports JAX and libtpu where they are installed. Left alone, those call a
# cloud metadata address and send telemetry.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
    "NO_GCE_CHECK": "true",
}
_OWN_THREAD_POOLS = "TF_OVERRIDE_GLOBAL_THREADPOOL"


def import_tensorflow() -> None:
    """Import TensorFlow with no network probe and no start-up noise, unless it is loaded."""
    if "tensorflow" in sys.modules:
        return
    if importlib.util.find_spec("tensorflow") is None:
        raise InputError("This needs TensorFlow. Install it: pip install 'tensorlift[cpu]'")
    for name, value in OFFLINE.items():
        os.environ.setdefault(name, value)
    # Verification sends requests that are meant to fail, and TensorFlow logs each failure.
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    with _held_stderr() if quiet else contextlib.nullcontext():
        importlib.import_module("tensorflow")


def allow_thread_counts() -> bool:
    """Let each session size its own thread pool. False if it may be too late for that."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(_OWN_THREAD_POOLS, "1")
    return os.environ.get(_OWN_THREAD_POOLS, "").lower() in ("1", "true")


@contextlib.contextmanager
def _held_stderr() -> Iterator[None]:
    """Drop what C++ prints before it reads its log level, and show it only after a failure."""
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
