"""Set TensorFlow up for the hardware that is there, so that one script trains anywhere."""

from typing import TYPE_CHECKING

from tensorlift import _lazy

if TYPE_CHECKING:
    from tensorlift.runtime._job import Job
    from tensorlift.runtime._runtime import Runtime
    from tensorlift.runtime._setup import setup

__all__ = ["Job", "Runtime", "setup"]

_HOMES = {"_job": "Job", "_runtime": "Runtime", "_setup": "setup"}

if not TYPE_CHECKING:
    __getattr__, __dir__ = _lazy.on_first_use(__name__, _HOMES), __all__.copy
