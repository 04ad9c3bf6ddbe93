"""TensorFlow's types. NumPy is imported only for one who wants values."""

from __future__ import annotations

import functools
from typing import Any

# TensorFlow's number, its name, and the bytes of one element. Types under 8 bits take a byte each.
_TYPES = [
    (1, "float32", 4),
    (2, "float64", 8),
    (3, "int32", 4),
    (4, "uint8", 1),
    (5, "int16", 2),
    (6, "int8", 1),
    (7, "string", None),
    (8, "complex64", 8),
    (9, "int64", 8),
    (10, "bool", 1),
    (11, "qint8", 1),
    (12, "quint8", 1),
    (13, "qint32", 4),
    (14, "bfloat16", 2),
    (15, "qint16", 2),
    (16, "quint16", 2),
    (17, "uint16", 2),
    (18, "complex128", 16),
    (19, "float16", 2),
    (21, "variant", None),
    (22, "uint32", 4),
    (23, "uint64", 8),
    (24, "float8_e5m2", 1),
    (25, "float8_e4m3fn", 1),
    (26, "float8_e4m3fnuz", 1),
    (27, "float8_e4m3b11fnuz", 1),
    (28, "float8_e5m2fnuz", 1),
    (29, "int4", 1),
    (30, "uint4", 1),
    (31, "int2", 1),
    (32, "uint2", 1),
    (33, "float4_e2m1fn", 1),
]
NUMBERS = {name: number for number, name, _ in _TYPES}
SIZES = {name: size for _, name, size in _TYPES if size}
_NAMES = {number: name for number, name, _ in _TYPES}
BYTES = ("string", "variant")


def name(number: int) -> str:
    return _NAMES.get(number, f"type {number}")


def is_inexact(dtype: str) -> bool:
    """Whether it is a type of real or complex floats."""
    return "float" in dtype or "complex" in dtype


@functools.cache
def to_numpy(dtype: str) -> Any:
    import numpy as np

    if dtype in BYTES:
        return np.dtype(object)
    plain = dtype.removeprefix("q")
    if hasattr(np, plain) or plain == "bool":
        return np.dtype(plain)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, plain))


def widen(block: Any) -> Any:
    """An array of numbers as float64 or complex128."""
    import numpy as np

    with np.errstate(invalid="ignore"):  # Casting a signalling NaN is no fault.
        return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)
