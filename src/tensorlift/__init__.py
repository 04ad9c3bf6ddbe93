"""Convert a TensorFlow SavedModel into a faster one that gives the same answers."""

from tensorlift import checkpoint, ops, storage, tpu
from tensorlift._api import convert, plan, verify
from tensorlift._errors import InputError, PlacementError, TensorliftError, VerificationError
from tensorlift._records.plan import Plan
from tensorlift._records.report import Report, Verification
from tensorlift._stage import stage

__all__ = [
    "InputError",
    "PlacementError",
    "Plan",
    "Report",
    "TensorliftError",
    "Verification",
    "VerificationError",
    "checkpoint",
    "convert",
    "ops",
    "plan",
    "stage",
    "storage",
    "tpu",
    "verify",
]
