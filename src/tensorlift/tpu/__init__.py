"""Finding and initialising a TPU, its topology, and placing replicas on its cores.

TensorFlow is imported only to reach a TPU, or to return one of its own objects.
"""

from typing import TYPE_CHECKING

from tensorlift import _lazy

if TYPE_CHECKING:
    from tensorlift.tpu._assignment import Assignment, assign
    from tensorlift.tpu._call import partitioned_call
    from tensorlift.tpu._chips import CHIPS, Chip
    from tensorlift.tpu._slices import Slice
    from tensorlift.tpu._system import Metadata, initialize, metadata, shutdown, topology
    from tensorlift.tpu._topology import Topology

__all__ = [
    "CHIPS",
    "Assignment",
    "Chip",
    "Metadata",
    "Slice",
    "Topology",
    "assign",
    "initialize",
    "metadata",
    "partitioned_call",
    "shutdown",
    "topology",
]

_HOMES = {
    "_assignment": "Assignment assign",
    "_call": "partitioned_call",
    "_chips": "CHIPS Chip",
    "_slices": "Slice",
    "_system": "Metadata initialize metadata shutdown topology",
    "_topology": "Topology",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.on_first_use(__name__, _HOMES), __all__.copy
