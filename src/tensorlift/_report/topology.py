"""A TPU's mesh in the terminal: a grid of hosts for each plane, with the replicas on each host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.text import Text

from tensorlift._records.base import Record
from tensorlift._report.text import many, plain

if TYPE_CHECKING:
    from tensorlift.tpu import Assignment, Slice, Topology

_MOST_CHIPS = 256  # A larger mesh is drawn host by host.
_MOST_LINES = 48  # Beyond them, the middle planes of a larger mesh are left out.
_COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_IDLE, _MISSING = Text("-", "dim"), Text("?", "dim")
_BETWEEN_PLANES = 4

_Block = list[Text]  # Lines that belong together.


@dataclass(frozen=True)
class Layout(Record):
    """What `tensorlift tpu topology` shows. `slice` is None for a real TPU."""

    name: str | None
    slice: Slice | None
    topology: Topology
    assignment: Assignment


def show_layout(layout: Layout, *, width: int, planes: Sequence[int] = ()) -> Iterator[Text]:
    yield from _summary(layout)
    by_chip = bool(planes) or layout.topology.chips <= _MOST_CHIPS
    drawing = _Drawing(layout.assignment, by_chip, width)
    shown = list(dict.fromkeys(planes or range(layout.topology.mesh[2])))
    left_out: list[int] = []
    if not by_chip:
        kept = drawing.planes_within(_MOST_LINES)
        left_out, shown[kept - 1 : -1] = shown[kept - 1 : -1], []
    yield plain(_legend(layout, by_chip), "dim")
    yield from drawing.lines(shown)
    if not by_chip:
        gap = f"Left out: {many(len(left_out), 'plane')} before the last. " if left_out else ""
        yield plain(f"\n{gap}--plane Z draws a plane chip by chip.", "dim")


def _summary(layout: Layout) -> Iterator[Text]:
    topology, kind, placed = layout.topology, layout.slice, layout.assignment
    mesh = "x".join(map(str, topology.mesh[: 2 if topology.mesh[2] == 1 else 3]))
    yield plain(
        f"{layout.name or 'TPU'}: {many(topology.chips, 'chip')} in a {mesh} mesh, "
        f"{many(topology.cores, 'core')}, {many(topology.hosts, 'host')}",
        "bold",
    )
    if kind:
        yield plain(
            f"{kind.hbm_bytes >> 30:,} GiB of HBM. "
            f"Peaks of {kind.flops_per_second / 1e12:,.0f} bf16 TFLOP/s "
            f"and {kind.hbm_bytes_per_second / 1e9:,.0f} GB/s."
        )
        if kind.chip.megacore:
            yield plain("Each core is a chip's two TensorCores, joined.")
    if topology.host_order_assumed:
        yield plain("The order of the hosts is assumed. A real TPU's may differ.", "yellow")
    else:
        yield plain(f"Read from {topology.source}.")
    idle = topology.cores - placed.replicas * placed.cores_per_replica
    yield plain(
        f"{many(placed.replicas, 'replica')} of {many(placed.cores_per_replica, 'core')}"
        + (f", and {many(idle, 'idle core')} (-)." if idle else ".")
    )


def _legend(layout: Layout, by_chip: bool) -> str:
    if not by_chip:
        return "Under each host (h) is the first of its replicas."
    what = "replica.logical core" if layout.assignment.cores_per_replica > 1 else "replica"
    return f"Under each host are its chips, with the {what} of each core."


class _Drawing:
    """The mesh, cut into tiles that are as large as the first host."""

    def __init__(self, assignment: Assignment, by_chip: bool, width: int) -> None:
        topology = assignment.topology
        self._mesh, self._by_chip, self._width = topology.mesh, by_chip, width
        self._hosts = {
            place: host for host, places in enumerate(topology.coordinates) for place in places
        }
        self._replicas = {
            place: (replica, logical)
            for replica, places in enumerate(assignment.coordinates)
            for logical, place in enumerate(places)
        }
        self._is_split = assignment.cores_per_replica > 1
        xs, ys, *_ = zip(*topology.coordinates[0], strict=True)
        self._wide, self._tall = max(xs) - min(xs) + 1, max(ys) - min(ys) + 1
        # The widest labels set the width of all tiles, so that the planes line up.
        core = self._label(assignment.replicas - 1, assignment.cores_per_replica - 1)
        self._core_width = len(core)
        chip = self._mesh[3] * (len(core) + 1) - 1
        row = self._wide * (chip + 2) - 2 if by_chip else len(core)
        self._tile_width = max(
            row, len(self._heading([topology.hosts - 1])), len(f"x={self._mesh[0]}")
        )
        self._margin = len(f"y={self._mesh[1] - 1}")
        self._gap = 3 if by_chip else 1

    def planes_within(self, lines: int) -> int:
        """At least the first and the last."""
        counts = range(3, self._mesh[2] + 1)
        fit = itertools.takewhile(lambda n: len(list(self.lines(range(n)))) <= lines, counts)
        return max(fit, default=2)

    def lines(self, planes: Sequence[int]) -> Iterator[Text]:
        """Narrow planes stand side by side, and a wide one is cut into strips."""
        columns = range(0, self._mesh[0], self._wide)
        step = self._tile_width + self._gap
        cuts = math.ceil(len(columns) / max(1, (self._width - self._margin) // step))
        fit = math.ceil(len(columns) / cuts)
        strips = [columns[i : i + fit] for i in range(0, len(columns), fit)]
        panels = [self._panel(z, strip) for z in planes for strip in strips]
        panel_width = self._margin + fit * step
        abreast = max(1, (self._width + _BETWEEN_PLANES) // (panel_width + _BETWEEN_PLANES))
        for i in range(0, len(panels), abreast):
            yield Text()
            yield from _beside(panels[i : i + abreast], panel_width + _BETWEEN_PLANES)

    def _panel(self, z: int, columns: range) -> _Block:
        step = self._tile_width + self._gap
        lines = [Text(f"z={z}", "bold")] if self._mesh[2] > 1 else []
        labels = [Text()]
        tiles = [[Text(f"x={x}", "dim")] for x in columns]
        for y in range(0, self._mesh[1], self._tall):
            ys = range(y, min(y + self._tall, self._mesh[1]))
            labels += [Text(), *(Text(f"y={row}", "dim") for row in (ys if self._by_chip else [y]))]
            for tile, x in zip(tiles, columns, strict=True):
                tile += self._tile(range(x, min(x + self._wide, self._mesh[0])), ys, z)
        return lines + _beside([labels, _beside(tiles, step)], self._margin + self._gap)

    def _tile(self, xs: range, ys: range, z: int) -> _Block:
        places = list(itertools.product(xs, ys, [z], range(self._mesh[3])))
        hosts = sorted({self._hosts[place] for place in places if place in self._hosts})
        heading = Text(self._heading(hosts), "bold")
        if self._by_chip:
            return [heading, *(Text("  ").join(self._chip(x, y, z) for x in xs) for y in ys)]
        used = [self._replicas[place] for place in places if place in self._replicas]
        return [heading, self._label(*min(used)) if used else _IDLE]

    def _chip(self, x: int, y: int, z: int) -> Text:
        labels = []
        for place in ((x, y, z, core) for core in range(self._mesh[3])):
            absent = _IDLE if place in self._hosts else _MISSING
            label = self._label(*self._replicas[place]) if place in self._replicas else absent
            labels.append(_padded(label, self._core_width))
        return Text(" ").join(labels)

    def _heading(self, hosts: list[int]) -> str:
        return ("host " if self._by_chip else "h") + (",".join(map(str, hosts)) or "?")

    def _label(self, replica: int, logical: int) -> Text:
        text = f"{replica}.{logical}" if self._is_split and self._by_chip else str(replica)
        return Text(text, _COLOURS[replica % len(_COLOURS)])


def _beside(blocks: Sequence[_Block], step: int) -> _Block:
    lines = [Text().join(_padded(part, step) for part in row) for row in zip(*blocks, strict=True)]
    for line in lines:
        line.rstrip()
    return lines


def _padded(text: Text, width: int) -> Text:
    return Text.assemble(text, " " * (width - len(text)))
