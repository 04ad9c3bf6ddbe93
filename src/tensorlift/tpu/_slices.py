"""What the name of a slice type, such as `v5e-16`, says about it."""

from __future__ import annotations

import functools
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorlift._errors import InputError
from tensorlift._records.base import Record
from tensorlift.tpu._chips import CHIPS, Chip
from tensorlift.tpu._topology import Topology


class _Pod(NamedTuple):
    """`cores` is for one chip, and is also what each chip adds to the number in a name."""

    axes: int
    cores: int
    fewest_chips: int
    most_chips: int


_PODS = {
    "v2": _Pod(2, 2, 4, 256),
    "v3": _Pod(2, 2, 4, 1024),
    "v4": _Pod(3, 2, 4, 4096),
    "v5e": _Pod(2, 1, 1, 256),
    "v5p": _Pod(3, 2, 4, 8960),
    "v6e": _Pod(2, 1, 1, 256),
    "v7x": _Pod(3, 2, 1, 9216),
}
_ALIASES = {"v5litepod": "v5e", "tpu7x": "v7x"}
_TYPE = re.compile(rf"({'|'.join([*_PODS, *_ALIASES])})-([0-9]{{1,9}})")
_HOSTS = {1: (1, 1, 1), 4: (2, 2, 1), 8: (2, 4, 1)}  # The block of chips on a host.
_EDGE = 4  # Large 3-D slices are made of cubes of chips with this edge.
_CUBE = _EDGE**3


@dataclass(frozen=True, init=False)
class Slice(Record):
    """A type of TPU slice, worked out from its name with no TPU and no TensorFlow.

        Slice("v5e-16").mesh  # (4, 4, 1)

    Attributes:
        chips_per_host: Four, or one where there is one chip. Pass 8 for a `v5e-8` or `v6e-8` that
            is a single machine.
    """

    name: str
    chips_per_host: int

    def __init__(self, name: str, *, chips_per_host: int | None = None) -> None:
        object.__setattr__(self, "name", name)
        allowed = [min(self.chips, 4), *([8] if self.chips == 8 and self._pod.cores == 1 else [])]
        if chips_per_host not in (None, *allowed):
            raise InputError(
                f"A host of a {name} has {' or '.join(map(str, allowed))} chips, "
                f"not {chips_per_host}."
            )
        object.__setattr__(self, "chips_per_host", chips_per_host or allowed[0])

    @functools.cached_property
    def chip(self) -> Chip:
        if chip := chip_of(self.name):
            return chip
        raise InputError(
            f"{self.name!r} is not a slice type. Give a chip and a size, such as v5e-16. "
            f"The chips are {', '.join([*_PODS, *_ALIASES])}."
        )

    @functools.cached_property
    def chips(self) -> int:
        pod, (kind, _, number) = self._pod, self.name.strip().partition("-")
        sizes = [chips * pod.cores for chips in _sizes(pod)]
        if int(number) not in sizes:
            nearest = sorted(sorted(sizes, key=lambda size: abs(size - int(number)))[:2])
            raise InputError(
                f"There is no slice type {self.name}. "
                f"The nearest are {' and '.join(f'{kind}-{size}' for size in nearest)}."
            )
        return int(number) // pod.cores

    @property
    def cores(self) -> int:
        """TensorCores. On a v4 or v5p, two of them make one device."""
        return self.chips * self._pod.cores

    @property
    def devices(self) -> int:
        """What TensorFlow lists, and what a topology or an assignment calls cores."""
        return self.chips * self.chip.devices

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @functools.cached_property
    def mesh(self) -> tuple[int, ...]:
        """The number of chips along x, y and z. Where there is a choice, the most compact."""
        if self.chips <= 4:
            return _HOSTS[self.chips]
        if self._pod.axes == 2:
            return (*_most_even(self.chips, 2), 1)
        if self.chips < _CUBE:
            return _most_even(self.chips, 3)
        return tuple(_EDGE * cubes for cubes in _most_even(self.chips // _CUBE, 3))

    @property
    def wraps(self) -> tuple[bool, ...]:
        """For x, y and z, whether the last chip is linked to the first."""
        if self._pod.axes == 3:
            return (self.chips >= _CUBE,) * 3
        return tuple(size * size == self._pod.most_chips for size in self.mesh)

    @property
    def hbm_bytes(self) -> int:
        return self.chips * self.chip.hbm_bytes

    @property
    def flops_per_second(self) -> float:
        """The peak of bfloat16 operations a second."""
        return self.chips * self.chip.flops_per_second

    @property
    def hbm_bytes_per_second(self) -> float:
        """The peak of memory traffic, in bytes a second."""
        return self.chips * self.chip.hbm_bytes_per_second

    @functools.cached_property
    def topology(self) -> Topology:
        """Hosts are assumed to run along x, then y, then z, as libtpu has them offline."""
        block = _HOSTS[self.chips_per_host]
        coordinates = tuple(
            tuple(
                (x + right, y + down, z, core)
                for right, down, _ in _points(block, (1, 1, 1))
                for core in range(self.chip.devices)
            )
            for x, y, z in _points(self.mesh, block)
        )
        mesh = (*self.mesh, self.chip.devices)
        return Topology(mesh, coordinates, host_order_assumed=True, source="the slice type")

    def to_dict(self) -> dict[str, Any]:
        figures = ("chips", "cores", "devices", "hosts", "hbm_bytes")
        rates = ("flops_per_second", "hbm_bytes_per_second")
        return {
            **super().to_dict(),
            "chip": self.chip.name,
            "mesh": list(self.mesh),
            "wraps": list(self.wraps),
            **{figure: getattr(self, figure) for figure in figures + rates},
        }

    @property
    def _pod(self) -> _Pod:
        return _PODS[self.chip.name]


def chip_of(name: str) -> Chip | None:
    """The chip, if `name` has the form of a slice type."""
    found = _TYPE.fullmatch(name.strip().lower())
    return CHIPS[_ALIASES.get(found[1], found[1])] if found else None


def _sizes(pod: _Pod) -> list[int]:
    """In chips. They double, and in three dimensions they then grow a cube at a time."""
    sizes = {1, *(4 << doublings for doublings in range(pod.most_chips.bit_length()))}
    if pod.axes == 3:
        sizes.update(range(_CUBE, pod.most_chips + 1, _CUBE))
    return sorted(size for size in sizes if pod.fewest_chips <= size <= pod.most_chips)


def _most_even(number: int, parts: int) -> tuple[int, ...]:
    """The factors, in rising order, with the least sum."""
    divisors = [divisor for divisor in range(1, number + 1) if number % divisor == 0]
    shapes = itertools.combinations_with_replacement(divisors, parts)
    return min((shape for shape in shapes if math.prod(shape) == number), key=sum)


def _points(sizes: tuple[int, ...], steps: tuple[int, ...]) -> list[tuple[int, ...]]:
    """With x changing fastest."""
    axes = [range(0, size, step) for size, step in zip(sizes, steps, strict=True)]
    return [point[::-1] for point in itertools.product(*axes[::-1])]
