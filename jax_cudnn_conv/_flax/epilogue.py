"""For the calls that Flax accepts and the fused operations do not, such as complex ones."""

from typing import Any

import jax
import jax.numpy as jnp

from .._api import arguments


def unfused_epilogue(
    y: jax.Array, addend: jax.Array | None, activation: Any, alpha: float | None
) -> jax.Array:
    if addend is not None:
        y = y + jnp.broadcast_to(addend, y.shape)
    named, custom = arguments.activation(activation, alpha)
    return custom(named(y))
