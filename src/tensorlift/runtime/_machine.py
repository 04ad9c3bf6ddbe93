"""What this machine has, read without TensorFlow."""

from __future__ import annotations

import contextlib
import os
from importlib import metadata

from tensorlift.tpu import _address

_NVIDIA, _DISPLAY_CLASS = 0x10DE, 0x03


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def nvidia_gpus() -> int:
    count = 0
    for device in _address.BUS.glob("*"):
        with contextlib.suppress(OSError, ValueError):
            vendor, kind = (int((device / name).read_text(), 16) for name in ("vendor", "class"))
            count += vendor == _NVIDIA and kind >> 16 == _DISPLAY_CLASS
    return count


def why_no_gpu(built_with_cuda: bool) -> str:
    """The cause and the remedy, where TensorFlow lists no GPU."""
    if not (count := nvidia_gpus()):
        return "The PCI bus shows no NVIDIA GPU either. Use another machine, or hardware='auto'."
    found = f"The PCI bus shows {count} from NVIDIA, but"
    if not built_with_cuda:
        return (
            f"{found} this TensorFlow was built without CUDA. "
            "In an environment with no other TensorFlow, pip install 'tensorlift[gpu]'."
        )
    if (hidden := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1", "NoDevFiles"):
        return (
            f"{found} CUDA_VISIBLE_DEVICES is {hidden!r}. Unset it, or ask the scheduler for GPUs."
        )
    return f"{found} CUDA does not load. Check nvidia-smi, and pip install 'tensorlift[gpu]'."
