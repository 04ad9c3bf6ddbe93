"""Initialise a TPU once, remember that, and answer questions without initialising it again.

Initialising wipes every variable on a TPU. A process uses one TPU at a time, because connecting
to a second cluster would lose the tensors on the first.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorlift._errors import InputError
from tensorlift._records.base import Record
from tensorlift.tpu._address import VARIABLES, Address, find
from tensorlift.tpu._cache import Entry
from tensorlift.tpu._connection import Connection, hardware_in_sight
from tensorlift.tpu._slices import Slice, chip_of
from tensorlift.tpu._topology import Topology

_Tpu = str | Sequence[str] | None
_TIMEOUT = 30.0


@dataclass(frozen=True)
class Metadata(Record):
    """What TensorFlow sees of a TPU.

    Attributes:
        devices: The name of each core, in the order of their ids.
    """

    hosts: int
    cores: int
    cores_per_host: int
    devices: tuple[str, ...]


class _Live(NamedTuple):
    connection: Connection
    topology: Topology


_live: _Live | None = None  # What this process initialised. The cache never sets it.
_lock = threading.RLock()


def initialize(tpu: _Tpu = None, *, force: bool = False, timeout: float = _TIMEOUT) -> Topology:
    """Connect to a TPU and initialise it, unless an earlier call did. Returns its topology.

        topology = tensorlift.tpu.initialize("local")

    It works in eager and in graph mode.

    Args:
        tpu: `"local"`, a name, or one or more `grpc://` addresses. By default the TPU that is
            already initialised, or else the environment's, or else this machine's.
        force: Initialise it again, which wipes its variables.
        timeout: The seconds allowed for looking up a name, and for each worker to answer.
    """
    global _live
    with _lock:
        address = _address(tpu)
        connection = _connect(address, timeout, afresh=force)
        if force or _live is None:
            _live = None  # An attempt that fails may have wiped it too.
            _live = _Live(connection, connection.initialize())
        Entry(address).write(connection.hardware, _live.topology)
        return _live.topology


def shutdown(tpu: _Tpu = None, *, timeout: float = _TIMEOUT) -> None:
    """Shut a TPU down, which wipes its variables.

        tensorlift.tpu.shutdown()

    By default that is the TPU which this process initialised, and if there is none nothing is done.
    """
    global _live
    with _lock:
        if tpu or _live:
            connection = _connect(_address(tpu), timeout)
            _live = None  # Even if it has gone away, and cannot be told.
            connection.shutdown()


def metadata(tpu: _Tpu = None, *, timeout: float = _TIMEOUT) -> Metadata:
    """Ask a TPU for its hosts, cores and devices. This never initialises it.

        tensorlift.tpu.metadata("local").cores

    A cached topology that the answer contradicts is dropped.
    """
    with _lock:
        address = _address(tpu)
        connection = _connect(address, timeout)
        devices = connection.devices()
        hosts, cores = len({device.task for device in devices}), len(devices)
        Entry(address).drop_unless(connection.hardware, hosts, cores)
    return Metadata(hosts, cores, cores // hosts, tuple(device.to_string() for device in devices))


def topology(name: _Tpu = None, *, refresh: bool = False, timeout: float = _TIMEOUT) -> Topology:
    """The topology of a TPU, from the cache if it is there, or of a slice type.

        tensorlift.tpu.topology("v5e-16").mesh  # (4, 4, 1, 1)

    A TPU tells its topology only as it is initialised. So a miss calls `initialize`, which wipes
    whatever another process has on that TPU. A hit needs neither the TPU nor TensorFlow, and
    initialises nothing.

    Args:
        name: A TPU, as `initialize` takes it. One that looks like a slice type is taken for that,
            unless a TPU of that name is cached.
        refresh: Treat a hit as a miss.
    """
    address = _address(name)
    if (live := _live) and live.connection.address == address and not refresh:
        return live.topology
    entry, hardware = Entry(address), hardware_in_sight(address)
    cached = entry.read(hardware)
    if cached and not refresh:
        return cached
    if isinstance(name, str) and chip_of(name) and not cached:
        return Slice(name).topology
    with _lock, entry.locked():  # Of processes that miss together, only the first initialises.
        cached = None if refresh else entry.read(hardware)
        return cached or initialize(name, timeout=timeout)


def strategy(tpu: _Tpu, *, timeout: float) -> Any:
    """A `tf.distribute.TPUStrategy` over all cores. Its constructor initialises nothing."""
    with _lock:
        initialize(tpu, timeout=timeout)
        assert _live
        return _live.connection.strategy()


def _address(tpu: _Tpu) -> Address:
    if not tpu and (live := _live):
        return live.connection.address
    if address := find(tpu):
        return address
    raise InputError(
        f"No TPU was found: there is none on the PCI bus, and none of {', '.join(VARIABLES)} "
        "is set. Give a TPU's name or its grpc:// addresses."
    )


def _connect(address: Address, timeout: float, *, afresh: bool = False) -> Connection:
    """`afresh` looks a live TPU up again: after a preemption it may have other workers."""
    held = _live.connection if _live else None
    if held and held.address != address and Connection(address, timeout).workers != held.workers:
        raise InputError(
            f"This process is using the TPU {held.address}, and cannot also use {address}. "
            "Call tensorlift.tpu.shutdown() first, or use another process."
        )
    connection = held if held and not afresh else Connection(address, timeout)
    connection.join()
    return connection
