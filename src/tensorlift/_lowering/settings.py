"""How device stages are to be lowered. This needs no TensorFlow."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from tensorlift.tpu import Chip

PRECISIONS = ("float32", "bfloat16", "float16")
# The passes, by the names that reports give them.
SPACE_TO_DEPTH, PRECISION, FULL_PRECISION = "space_to_depth", "precision", "full_precision"
BYTE_PACKING, LAYOUT, BATCHING = "byte_packing", "layout", "batching"
LENGTH_BUCKETS = "length_buckets"
PASSES = (SPACE_TO_DEPTH, FULL_PRECISION, BYTE_PACKING, LAYOUT, BATCHING, PRECISION)


@dataclass(frozen=True)
class Settings:
    """The options of a conversion, with the target's defaults filled in.

    Attributes:
        accelerator: Weights then stay on the device between calls, as variables.
        compiled: Whether XLA compiles the stage.
        passes: Those that are on.
    """

    accelerator: bool
    chip: Chip | None
    compiled: bool
    precision: str
    passes: frozenset[str]
    batch_sizes: tuple[int, ...]
    batch_timeout_ms: float
    batch_threads: int

    def without(self, names: Collection[str]) -> Settings:
        return replace(self, passes=self.passes.difference(names))

    @property
    def lowers(self) -> bool:
        """False for a plain conversion for the CPU."""
        return self.accelerator or bool(self.passes)

    @property
    def checks(self) -> bool:
        """Whether a stage may hold ops that have to be checked on the device."""
        return self.accelerator and self.compiled

    @property
    def needs_shapes(self) -> bool:
        return self.compiled or bool(self.passes - {PRECISION})
