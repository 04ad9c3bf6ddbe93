"""The GPU target.

Device stages name no device. TensorFlow then puts them on a GPU where there is one, and the same
file still runs where there is none. All else is pinned to the CPU.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tensorlift._graph import ops
from tensorlift._graph.ir import Graph
from tensorlift._graph.tensorflow import tf


def is_present() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def pin_host(graph: Graph) -> bool:
    """Pin what is outside the stages and their fallbacks. Returns whether the graph holds any."""
    found = False
    for node in graph.nodes():
        if ops.PROGRAM in node.attrs or ops.FALLBACK in node.attrs:
            found = True
        elif any([pin_host(body) for body in node.bodies if not node.compiled]):  # noqa: C419
            found = True  # Pinned, it would pull the stage's variables to the CPU with it.
        elif not node.pinned:
            node.attrs[ops.ON_HOST] = True
    return found


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Turn TensorFloat-32 off, so that the original is a float32 reference on a GPU too."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
