"""tf2onnx's command, taught one more op: it refuses the `Erfc` in Keras 3's GELU."""

import serving  # noqa: F401  (It keeps TensorFlow off the network.)

import numpy as np  # isort: skip
from tf2onnx import convert, utils
from tf2onnx.handler import tf_op


@tf_op("Erfc")
class Erfc:
    @classmethod
    def version_9(cls, graph, node, **_):
        one = graph.make_const(utils.make_name("one"), np.array(1, np.float32))
        erf = graph.make_node("Erf", node.input)
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


if __name__ == "__main__":
    convert.main()
