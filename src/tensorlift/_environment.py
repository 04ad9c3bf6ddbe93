"""Process settings that must be in place before TensorFlow, JAX or OpenVINO is imported."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorlift import _pci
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
}
_ALSO_ON_A_TPU = ("ENABLE_RUNTIME_UPTIME_TELEMETRY",)
_OWN_THREAD_POOLS = "TF_OVERRIDE_GLOBAL_THREADPOOL"


def keep_offline() -> None:
    """Stop JAX and libtpu from calling out, without hiding an accelerator that is here."""
    settings = dict(OFFLINE)
    if _pci.tpus():  # Its driver must learn the real slice, and not these stand-ins.
        settings = {name: OFFLINE[name] for name in _ALSO_ON_A_TPU}
    elif is_installed("jax_plugins"):  # As for a GPU.
        del settings["JAX_PLATFORMS"]
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require(package: str, extra: str, purpose: str) -> None:
    if not is_installed(package):
        raise InputError(
            f"{purpose} needs {package}. Install it: pip install 'tensorlift[{extra}]'"
        )


def import_openvino() -> Any:
    if "openvino" not in sys.modules:  # Importing it sends telemetry.
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    return importlib.import_module("openvino")


def import_jax() -> Any:
    if "jax" not in sys.modules:
        keep_offline()
    return importlib.import_module("jax")


def cache_folder(name: str) -> Path:
    import platformdirs

    return Path(
        os.environ.get("TENSORLIFT_CACHE") or platformdirs.user_cache_dir("tensorlift"), name
    )


def import_tensorflow(*, for_training: bool = False) -> None:
    """Import TensorFlow with no network probe and no start-up noise, unless it is loaded.

    A training script keeps TensorFlow's errors, and its way to the credentials for `gs://` paths.
    """
    if "tensorflow" in sys.modules:
        return
    if not is_installed("tensorflow"):
        raise InputError("This needs TensorFlow. Install it: pip install 'tensorlift[cpu]'")
    keep_offline()
    if not for_training:  # A path inside a model is not the user asking for the cloud.
        os.environ.setdefault("NO_GCE_CHECK", "true")
    # Verification sends requests that are meant to fail, and TensorFlow logs each failure.
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2" if for_training else "3") != "0"
    with held_stderr() if quiet else contextlib.nullcontext():
        _apply_log_level(importlib.import_module("tensorflow"))


def _apply_log_level(tf: Any) -> None:
    """TensorFlow 2.20 logs partly through Abseil, and never tells it `TF_CPP_MIN_LOG_LEVEL`."""
    import ctypes

    level = os.environ["TF_CPP_MIN_LOG_LEVEL"]
    if level not in ("1", "2", "3") or not tf.__version__.startswith("2.20."):
        return
    with contextlib.suppress(OSError, AttributeError):  # Another build is only more talkative.
        library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
        library["_ZN4absl12lts_2025012714SetMinLogLevelENS0_18LogSeverityAtLeastE"](int(level))


def allow_thread_counts() -> bool:
    """Let each session size its own thread pool. False if it may be too late for that."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault(_OWN_THREAD_POOLS, "1")
    return os.environ.get(_OWN_THREAD_POOLS, "").lower() in ("1", "true")


@contextlib.contextmanager
def held_stderr() -> Iterator[None]:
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
