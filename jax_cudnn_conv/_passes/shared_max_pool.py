"""Max pooling with `reduce_max`'s rule for ties: a window's largest values share its gradient equally.

The windows cover each pixel once, as those of a `reshape` do.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .pool import MaxPool, MaxPoolBackward

MOST_SHARED_TAPS = 8  # Each takes a bit of the winners' byte.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedMaxPool(MaxPool):
    """`winners` has a bit for each tap that equals the largest value. None equals a NaN."""

    name = "shared_max_pool"

    def backward(self) -> "SharedMaxPoolBackward":
        return SharedMaxPoolBackward(geometry=self.geometry, options=self.options)

    def _contest(self, taps: Sequence[Array]) -> list[Array]:
        # XLA may work the taps out twice with different rounding, so they are never compared with y itself.
        best, winners = jnp.full_like(taps[0], -np.inf), jnp.zeros_like(taps[0], np.uint8)
        for tap, values in enumerate(taps):
            kept = jnp.where(best >= values, winners, np.uint8(0))
            winners = jnp.where(values >= best, kept | np.uint8(1 << tap), kept)
            best = jnp.maximum(best, values)
        return [jnp.stack(taps).max(0), winners]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedMaxPoolBackward(MaxPoolBackward):
    """A window that holds a NaN has no winner and gets zeros, as it does from XLA."""

    name = "shared_max_pool_backward"

    def _by_tap(self, dy: Array, winners: Array) -> list[Array]:
        share = dy / jnp.maximum(lax.population_count(winners).astype(dy.dtype), 1)
        return [jnp.where(winners & np.uint8(1 << tap) != 0, share, 0) for tap in range(self.geometry.taps)]
