"""What this machine has, read without TensorFlow."""

from __future__ import annotations

import os
from importlib import metadata

from tensorlift import _pci


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def why_no_gpu(built_with_cuda: bool) -> str:
    """The cause and the remedy, where TensorFlow lists no GPU."""
    if not (count := _pci.nvidia_gpus()):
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
