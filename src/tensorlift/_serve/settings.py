"""What the user asked of `load`, checked once. This needs no TensorFlow."""

from __future__ import annotations

from dataclasses import dataclass

from tensorlift._environment import is_installed, require
from tensorlift._errors import InputError

AUTO, TENSORFLOW, OPENVINO, JAX = "auto", "tensorflow", "openvino", "jax"
ENGINES = (AUTO, TENSORFLOW, OPENVINO, JAX)
MAX_PENDING = 1024


@dataclass(frozen=True)
class Serving:
    """The arguments of `load` that `convert` does not have.

    Attributes:
        climbs: Whether to try larger batches than those asked for. A short job would not repay it.
    """

    engine: str = AUTO
    batching: bool = True
    max_pending: int = MAX_PENDING
    retune: bool = False
    climbs: bool = True

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f"The engine is {self.engine!r}. Choose from: {', '.join(ENGINES)}")
        if self.engine in (OPENVINO, JAX):
            require(self.engine, self.engine, "This engine")
        if not self.max_pending >= 1:
            raise InputError(f"max_pending is {self.max_pending}. Give 1 or more.")

    @property
    def insists(self) -> bool:
        """Whether the engine is to be used wherever it can be, even if it is slower."""
        return self.engine in (OPENVINO, JAX)

    def uses(self, engine: str) -> bool:
        return self.engine == engine or (self.engine == AUTO and is_installed(engine))
