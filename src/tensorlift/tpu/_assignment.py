"""Which cores each replica runs on."""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorlift._errors import InputError
from tensorlift._records.base import Record
from tensorlift.tpu._topology import Place, Topology, in_groups

_Replicas = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Assignment(Record):
    """Replicas placed on a topology. `assign` makes one.

    Attributes:
        cores: For each replica, the ids of its cores. A core's position there is its logical core.
    """

    topology: Topology = field(repr=False)
    cores: _Replicas

    def __post_init__(self) -> None:
        if not self.cores or not self.cores[0]:
            raise InputError("No core was given. Give at least one, or leave `cores` out for all.")
        if len(sizes := sorted({len(replica) for replica in self.cores})) > 1:
            raise InputError(
                f"Replicas need equally many cores, but these have from {sizes[0]} to {sizes[-1]}."
            )
        for core, uses in Counter(core for replica in self.cores for core in replica).items():
            if not 0 <= core < self.topology.cores:
                raise InputError(
                    f"There is no core {core}. The ids run from 0 to {self.topology.cores - 1}, "
                    f"with {self.topology.cores_per_host} on each host."
                )
            if uses > 1:
                raise InputError(f"Core {core} is given {uses} times. Give each core only once.")

    @property
    def replicas(self) -> int:
        return len(self.cores)

    @property
    def cores_per_replica(self) -> int:
        return len(self.cores[0])

    @property
    def coordinates(self) -> tuple[tuple[Place, ...], ...]:
        """For each replica, the places of its cores in the mesh."""
        hosts, each = self.topology.coordinates, self.topology.cores_per_host
        return tuple(tuple(hosts[i // each][i % each] for i in replica) for replica in self.cores)

    @property
    def replicas_by_task(self) -> dict[int, dict[int, list[int]]]:
        """`[task][logical core]` lists the replicas that have that logical core on that host."""
        found: dict[int, dict[int, list[int]]] = {}
        for replica, cores in enumerate(self.cores):
            for logical, core in enumerate(cores):
                task = core // self.topology.cores_per_host
                found.setdefault(task, {}).setdefault(logical, []).append(replica)
        return dict(sorted(found.items()))

    def to_tensorflow(self) -> Any:
        """The `tf.tpu.experimental.DeviceAssignment`, as `TPUStrategy` takes it."""
        topology = self.topology.to_tensorflow()
        import tensorflow as tf

        return tf.tpu.experimental.DeviceAssignment(topology, self.coordinates)

    def to_dict(self) -> dict[str, Any]:
        return {
            "replicas": self.replicas,
            "cores_per_replica": self.cores_per_replica,
            "cores": [list(replica) for replica in self.cores],
            "replicas_by_task": {
                str(task): {str(logical): replicas for logical, replicas in cores.items()}
                for task, cores in self.replicas_by_task.items()
            },
        }


def assign(
    topology: Topology,
    *,
    cores: Iterable[int] | Iterable[Iterable[int]] | None = None,
    replicas: int | None = None,
    cores_per_replica: int | None = None,
) -> Assignment:
    """Place replicas on the cores that are given, or else on cores that lie close together.

        assign(Slice("v3-32").topology, replicas=4, cores_per_replica=2).to_tensorflow()

    Args:
        cores: Core ids across all hosts: a list for each replica, or one list to be cut up.
        replicas: By default, as many as there is room for.
        cores_per_replica: By default one, unless `cores` and `replicas` imply more.
    """
    if not isinstance(topology, Topology):
        raise InputError(
            f"assign needs a tensorlift.tpu.Topology, not a {type(topology).__name__}. Use a "
            "Slice's .topology, or for TensorFlow's, Topology.from_bytes(topology.serialized())."
        )
    for name, count in (("replicas", replicas), ("cores for a replica", cores_per_replica)):
        if count is not None and _whole(count) < 1:
            raise InputError(f"The number of {name} must be at least 1, not {count}.")
    if cores is None:
        return Assignment(topology, _choose(topology, replicas, cores_per_replica or 1))
    made = Assignment(topology, _cut(list(cores), replicas, cores_per_replica))
    wanted = (replicas or made.replicas, cores_per_replica or made.cores_per_replica)
    if wanted != (made.replicas, made.cores_per_replica):
        raise InputError(
            f"The cores given make {made.replicas} replicas of {made.cores_per_replica}, "
            f"not {wanted[0]} of {wanted[1]}. Change one to match the other."
        )
    return made


def _whole(number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InputError(f"Core ids and counts are whole numbers, not {number!r}.") from None


def _cut(cores: list[Any], replicas: int | None, size: int | None) -> _Replicas:
    if all(isinstance(replica, Iterable) for replica in cores):
        return tuple(tuple(map(_whole, replica)) for replica in cores)
    if uneven := [count for count in (size, replicas) if count and len(cores) % count]:
        raise InputError(
            f"{len(cores)} cores do not make equal replicas. Give a multiple of {uneven[0]}."
        )
    size = size or (len(cores) // replicas if replicas else 1)
    return in_groups([_whole(core) for core in cores], size)


def _choose(topology: Topology, replicas: int | None, size: int) -> _Replicas:
    if (needed := (replicas or 1) * size) > topology.cores:
        raise InputError(
            f"That needs {needed} cores, and the TPU has {topology.cores}. "
            "Ask for fewer replicas or fewer cores for each."
        )
    # Ids that follow each other are neighbours within a host, but not from one host to the next.
    tiles = topology.cores == math.prod(topology.mesh) and topology.cores % size == 0
    if size <= topology.cores_per_host or not tiles:
        return in_groups(range(topology.cores), size)[:replicas]
    box, boxes = _box(topology.mesh, size), defaultdict(list)
    for core, place in enumerate(place for host in topology.coordinates for place in host):
        boxes[tuple(map(operator.floordiv, place, box))].append(core)
    return tuple(map(tuple, boxes.values()))[:replicas]


def _box(mesh: tuple[int, ...], size: int) -> list[int]:
    """A compact box of `size` cores that tiles the mesh. It takes whole chips where it can."""
    box = [1, 1, 1, math.gcd(size, mesh[3])]
    while (left := size // math.prod(box)) > 1:
        factor = next(n for n in range(2, left + 1) if left % n == 0)
        with_room = [axis for axis in range(3) if mesh[axis] % (box[axis] * factor) == 0]
        box[min(with_room, key=box.__getitem__)] *= factor
    return box
