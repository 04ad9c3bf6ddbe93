"""TPU chips, and the graph form that runs a function on one."""

from tensorlift.tpu._call import partitioned_call
from tensorlift.tpu._chips import CHIPS, Chip

__all__ = ["CHIPS", "Chip", "partitioned_call"]
