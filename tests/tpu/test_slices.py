import ast
import csv
import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf
from helpers import PUBLIC_DATA, needs_public_data
from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto

from tensorlift import InputError
from tensorlift._environment import OFFLINE
from tensorlift._targets import tpu_compiler
from tensorlift.tpu import Slice, Topology


@pytest.mark.parametrize(
    ("name", "chips", "cores", "devices", "hosts", "mesh"),
    [
        ("v2-8", 4, 8, 8, 1, (2, 2, 1)),
        ("v2-32", 16, 32, 32, 4, (4, 4, 1)),
        ("v3-1024", 512, 1024, 1024, 128, (16, 32, 1)),
        ("v4-64", 32, 64, 32, 8, (2, 4, 4)),
        ("v4-8192", 4096, 8192, 4096, 1024, (16, 16, 16)),
        ("v5e-1", 1, 1, 1, 1, (1, 1, 1)),
        ("v5litepod-16", 16, 16, 16, 4, (4, 4, 1)),
        ("v5p-768", 384, 768, 384, 96, (4, 8, 12)),
        ("V6E-32", 32, 32, 32, 8, (4, 8, 1)),
        ("v7x-16", 8, 16, 16, 2, (2, 2, 2)),
    ],
)
def test_a_name_gives_the_shape(name, chips, cores, devices, hosts, mesh):
    kind = Slice(name)
    assert (kind.chips, kind.cores, kind.devices, kind.hosts) == (chips, cores, devices, hosts)
    assert kind.mesh == mesh
    topology = kind.topology
    assert (topology.chips, topology.cores, topology.hosts) == (chips, devices, hosts)
    assert topology.host_order_assumed


def test_memory_and_rates_are_those_of_all_chips():
    kind = Slice("v3-32")
    assert (kind.hbm_bytes, kind.flops_per_second, kind.hbm_bytes_per_second) == (
        512 << 30,
        16 * 123e12,
        16 * 900e9,
    )


def test_only_whole_cubes_and_whole_sides_of_a_pod_wrap():
    wraps = [Slice(name).wraps for name in ("v4-64", "v4-128", "v5e-128", "v3-512")]
    assert wraps == [(False,) * 3, (True,) * 3, (False, True, False), (False,) * 3]


def test_eight_chips_may_share_a_host():
    assert Slice("v5e-8", chips_per_host=8).topology.hosts == 1
    with pytest.raises(InputError, match="has 4 chips, not 8"):
        Slice("v5e-16", chips_per_host=8)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5e-17", "nearest are v5e-8 and v5e-16"),
        ("v5p-200", "nearest are v5p-128 and v5p-256"),
        ("v2-1024", "nearest are v2-256 and v2-512"),
        ("v4-0", "no slice type v4-0"),
        ("v9-8", "not a slice type.*v5litepod"),
        ("v5e", "a chip and a size"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        Slice(name)


@needs_public_data
def test_slices_agree_with_maxtext():
    with (PUBLIC_DATA / "topology" / "maxtext_slices.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 223
    for row in rows:
        kind = Slice(row["name"])
        sizes = tuple(map(int, row["topology"].partition(":")[2].split("x")))
        x, y, z = ast.literal_eval(row["chips_per_host_bounds"])
        assert kind.mesh == (*sizes, 1)[:3], row
        assert kind.devices == int(row["devices_per_slice"]), row
        assert kind.chips_per_host == x * y * z, row
        assert kind.wraps == ast.literal_eval(row["wrap"]), row
        assert kind.chip.megacore == (row["chip_config"] == "megacore"), row


_ASK_LIBTPU = """
import json, os, sys
from jax.experimental.topologies import get_topology_desc
answers = []
for name, options in json.load(sys.stdin):
    hosts = {}
    for device in sorted(get_topology_desc(name, "tpu", **options).devices, key=lambda d: d.id):
        hosts.setdefault(device.process_index, []).append([*device.coords, device.core_on_chip])
    answers.append([hosts[index] for index in sorted(hosts)])
print(json.dumps(answers), flush=True)
os._exit(0)
"""


@pytest.mark.skipif(not tpu_compiler.versions(), reason="needs tensorlift[tpu-compiler]")
def test_slices_have_the_coordinates_that_libtpu_gives_offline():
    names = "v2-8 v2-32 v3-64 v3-512 v4-16 v4-384 v5e-1 v5e-8 v5e-256 v5p-64 v5p-768 v6e-32"
    kinds = [
        *map(Slice, [*names.split(), "tpu7x-2", "tpu7x-256"]),
        Slice("v6e-8", chips_per_host=8),
    ]
    questions = []
    for kind in kinds:
        family, _, example = kind.chip.topology.partition(":")
        shape = "x".join(map(str, kind.mesh[: example.count("x") + 1]))
        options = {"chip_config_name": "megacore"} if kind.chip.megacore else {}
        if kind.hosts == 1:
            options["chips_per_host_bounds"] = kind.mesh
        questions.append((f"{family}:{shape}", options))
    done = subprocess.run(
        [sys.executable, "-c", _ASK_LIBTPU],
        input=json.dumps(questions),
        env={**os.environ, **OFFLINE, "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    for kind, hosts in zip(kinds, json.loads(done.stdout), strict=True):
        assert kind.topology.to_dict()["coordinates"] == hosts, kind


def test_a_topology_passes_through_tensorflow_with_its_features():
    proto = TopologyProto.FromString(Slice("v4-16").topology.to_bytes())
    proto.tpu_hardware_feature.embedding_feature = 1
    ours = Topology.from_bytes(proto.SerializeToString())
    theirs = ours.to_tensorflow()
    assert theirs.mesh_shape.tolist() == [2, 2, 2, 1]
    assert theirs.device_coordinates.tolist() == ours.to_dict()["coordinates"]
    assert TopologyProto.FromString(theirs.serialized()) == proto


@needs_public_data
@pytest.mark.parametrize("name", ["tf_2x2x1x2_hwfeature", "tf_2x2x1x1_2tasks_hwfeature"])
def test_public_topologies_are_read_as_tensorflow_reads_them(name):
    data = (PUBLIC_DATA / "topology" / f"{name}.pb").read_bytes()
    ours, theirs = Topology.from_bytes(data), tf.tpu.experimental.Topology(data)
    assert ours.to_dict()["coordinates"] == theirs.device_coordinates.tolist()
    assert ours.to_bytes() == data


def _proto(mesh, hosts, each, coordinates):
    return TopologyProto(
        mesh_shape=mesh,
        num_tasks=hosts,
        num_tpu_devices_per_task=each,
        device_coordinates=coordinates,
    ).SerializeToString()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xff\xff", "not a serialised"),
        (b"", "not a whole"),
        (_proto([1, 1, 1, 2], 1, 2, [0] * 7), "7 coordinates"),
        (_proto([1, 1, 1, 2], 0, 2, []), "needs hosts"),
        (_proto([1, 1, 1, 2], 1, 2, [0] * 8), "same place"),
        (_proto([1, 1, 1, 2], 1, 1, [0, -1, 0, 0]), "outside the mesh"),
        (_proto([1, 0, 1, 2], 1, 1, [0] * 4), "four positive sizes"),
    ],
)
def test_a_broken_topology_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        Topology.from_bytes(data)
