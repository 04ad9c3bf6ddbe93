"""The facts of each TPU chip, from Google Cloud's TPU pages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

_GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    """One kind of TPU. Memory, arithmetic and bandwidth are those of the whole chip.

    Attributes:
        devices: How many devices a program sees for each chip. They share it evenly.
        flops_per_second: The peak of bfloat16 operations a second.
        hbm_bytes_per_second: The peak of memory traffic, in bytes a second.
        topology: A host's four chips, as libtpu names them.
        megacore: Whether two cores are joined into one device.
        runs_tensorflow: Whether TensorFlow can drive it.
    """

    name: str
    devices: int
    hbm_bytes: int
    flops_per_second: float
    hbm_bytes_per_second: float
    topology: str
    megacore: bool = False
    runs_tensorflow: bool = True


CHIPS: Mapping[str, Chip] = MappingProxyType(
    {
        chip.name: chip
        for chip in (
            Chip("v2", 2, 16 * _GIB, 46e12, 716e9, "v2:2x2"),
            Chip("v3", 2, 32 * _GIB, 123e12, 900e9, "v3:2x2"),
            Chip("v4", 1, 32 * _GIB, 275e12, 1200e9, "v4:2x2x1", megacore=True),
            Chip("v5e", 1, 16 * _GIB, 197e12, 819e9, "v5e:2x2"),
            Chip("v5p", 1, 95 * _GIB, 459e12, 2765e9, "v5p:2x2x1", megacore=True),
            Chip("v6e", 1, 32 * _GIB, 918e12, 1638e9, "v6e:2x2"),
            Chip("v7x", 2, 192 * _GIB, 2307e12, 7380e9, "tpu7x:2x2x1", runs_tensorflow=False),
        )
    }
)
