import math

import numpy as np
import pytest
from tpu.stand_in import wired

from tensorlift import InputError
from tensorlift.tpu import Slice, Topology, assign

POD = wired("v3-32")


def test_by_default_each_core_is_a_replica():
    assert assign(POD).cores == tuple((core,) for core in range(32))


@pytest.mark.parametrize(
    "options",
    [
        {"cores": [[31, 0], [9, 8]]},
        {"cores": np.array([[31, 0], [9, 8]]), "replicas": 2, "cores_per_replica": 2},
        {"cores": [31, 0, 9, 8], "cores_per_replica": 2},
        {"cores": iter([31, 0, 9, 8]), "replicas": 2},
    ],
)
def test_core_ids_run_across_all_hosts(options):
    placed = assign(POD, **options)
    assert placed.cores == ((31, 0), (9, 8))
    assert placed.replicas_by_task == {0: {1: [0]}, 1: {0: [1], 1: [1]}, 3: {0: [0]}}
    theirs = placed.to_tensorflow()
    assert theirs.tpu_device(0, 0) == "/task:3/device:TPU:7"
    assert theirs.tpu_device(1, 1) == "/task:1/device:TPU:0"


@pytest.mark.parametrize(("replicas", "size"), [(None, 1), (5, 2), (3, 3), (2, 12), (None, 16)])
def test_the_map_of_replicas_is_tensorflows(replicas, size):
    placed = assign(POD, replicas=replicas, cores_per_replica=size)
    theirs = placed.to_tensorflow()
    assert (theirs.num_replicas, theirs.num_cores_per_replica) == (replicas or 32 // size, size)
    assert placed.replicas_by_task == theirs._task_and_cores_to_replicas


@pytest.mark.parametrize(
    ("name", "size", "box"),
    [
        ("v3-32", 4, [2, 1, 1, 2]),
        ("v3-128", 32, [4, 4, 1, 2]),
        ("v5e-256", 16, [4, 4, 1, 1]),
        ("v4-512", 8, [2, 2, 2, 1]),
        ("v5p-384", 24, [2, 2, 6, 1]),
    ],
)
def test_a_replicas_cores_fill_a_box_whatever_the_order_of_the_hosts(name, size, box):
    topology = wired(name)
    places = np.array(assign(topology, cores_per_replica=size).coordinates)
    assert len(places) * math.prod(box) == topology.cores
    assert (np.ptp(places, axis=1) + 1 == box).all()


def test_a_mesh_with_holes_is_filled_in_the_order_of_the_ids():
    holed = Topology(POD.mesh, POD.coordinates[1:])
    assert assign(holed, cores_per_replica=12).cores == (tuple(range(12)), tuple(range(12, 24)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cores": [0, 1, 0]}, "Core 0 is given 2 times"),
        ({"cores": [[0, 1], [2, 1]]}, "Core 1 is given 2 times"),
        ({"cores": [32]}, "no core 32. The ids run from 0 to 31"),
        ({"cores": [-1]}, "no core -1"),
        ({"cores": []}, "No core was given"),
        ({"cores": [[]]}, "No core was given"),
        ({"cores": [[0, 1], [2]]}, "equally many"),
        ({"cores": [0, [1]]}, "whole numbers"),
        ({"cores": [0.5]}, "whole numbers"),
        ({"cores": [0, 1, 2], "cores_per_replica": 2}, "multiple of 2"),
        ({"cores": [0, 1], "replicas": 2, "cores_per_replica": 2}, "not 2 of 2"),
        ({"replicas": 0}, "at least 1"),
        ({"replicas": 5, "cores_per_replica": 8}, "needs 40 cores, and the TPU has 32"),
        ({"cores_per_replica": 64}, "needs 64 cores"),
    ],
)
def test_an_impossible_assignment_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        assign(POD, **options)


def test_a_slice_in_place_of_its_topology_is_refused():
    with pytest.raises(InputError, match=r"Slice's \.topology"):
        assign(Slice("v2-8"))
