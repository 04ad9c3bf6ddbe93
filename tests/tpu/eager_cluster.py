"""Connect to real workers, which changes a process for good, and print what happened as JSON."""

import json

from tpu import stand_in

from tensorlift import InputError, tpu
from tensorlift._environment import import_tensorflow
from tensorlift.tpu._system import strategy

import_tensorflow()

import tensorflow as tf  # noqa: E402


def refusal(call, name):
    try:
        return f"accepted: {call(name)}"
    except InputError as error:
        return str(error)


def refusals(name):
    """Of both calls, in both modes, with nothing faked."""
    with tf.Graph().as_default():
        in_graph = [refusal(tpu.initialize, name), refusal(tpu.metadata, name)]
    return [*in_graph, refusal(tpu.initialize, name), refusal(tpu.metadata, name)]


seen = {}
for case, chip in (("no chip", None), ("chip", "v5e")):
    with stand_in.fake_bus(chip):
        seen[case] = refusals("local")
ports = stand_in.start_workers(2)
seen["workers"] = refusals([f"grpc://127.0.0.1:{port}" for port in ports])

with stand_in.cloud_tpu("pod", "v3-32") as (_, hardware), stand_in.fake_bus():
    tpu.initialize("pod")
    variable = tf.Variable(3.0)
    made = strategy("pod", timeout=30)
    tpu.metadata("pod")
    seen["strategy"] = [type(made).__name__, made.num_replicas_in_sync]
    seen["variable"] = [float(variable.numpy()), variable.device]
    tpu.shutdown()
    seen["local afterwards"] = refusal(tpu.initialize, "local")
    seen["wipes"] = [hardware.initialized, hardware.shut_down]
print(json.dumps(seen))
