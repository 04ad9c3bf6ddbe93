"""The result of `predict`."""

from __future__ import annotations

from dataclasses import dataclass

from tensorlift._records.base import Record


@dataclass(frozen=True)
class Prediction(Record):
    """What the output holds.

    Attributes:
        records: Its lines, errors included.
        resumed: How many of those an earlier run had left.
        first_error: The message of the first bad record.
    """

    output: str
    records: int
    errors: int
    resumed: int
    seconds: float
    first_error: str | None
    notes: tuple[str, ...]
