"""The outcome of choosing how a pass runs."""

import dataclasses
from collections.abc import Callable, Sequence

from jax import Array


@dataclasses.dataclass(frozen=True)
class Route:
    name: str  # "cudnn", "cuda" or "xla"
    run: Callable[..., Sequence[Array]]
    engine: str = ""
    workspace: int = 0
    reason: str = ""
