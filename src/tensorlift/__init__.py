"""Convert a TensorFlow SavedModel into a faster one that gives the same answers."""

from typing import TYPE_CHECKING, Any

from tensorlift import checkpoint, ops, storage, tpu
from tensorlift._api import convert, load, plan, verify
from tensorlift._errors import (
    InputError,
    OverloadedError,
    PlacementError,
    TensorliftError,
    VerificationError,
)
from tensorlift._records.placement import Placement
from tensorlift._records.plan import Plan
from tensorlift._records.report import Report, Verification
from tensorlift._stage import stage

if TYPE_CHECKING:
    from tensorlift._serve.model import LoadedModel

__all__ = [
    "InputError",
    "LoadedModel",
    "OverloadedError",
    "Placement",
    "PlacementError",
    "Plan",
    "Report",
    "TensorliftError",
    "Verification",
    "VerificationError",
    "checkpoint",
    "convert",
    "load",
    "ops",
    "plan",
    "stage",
    "storage",
    "tpu",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name != "LoadedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tensorlift._serve.model import LoadedModel  # It imports TensorFlow.

    return LoadedModel
