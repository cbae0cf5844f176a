"""What Flax's `GroupNorm` and `InstanceNorm` compute, as a call to `group_norm`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype

from .._api.group_norm import group_norm
from .normalization import open_unless_activated


def groups_of(layer: Any, x: jax.Array, mask: jax.Array | None) -> int | None:
    """None for a call that `group_norm` does not cover, and for a wrong one. Flax's own layer takes those."""
    if (
        mask is not None
        or layer.axis_name is not None
        or x.ndim < 3
        or not jnp.issubdtype(x.dtype, jnp.floating)
    ):
        return None
    channels = x.shape[-1]
    if hasattr(layer, "feature_axes"):
        return channels if np.atleast_1d(layer.feature_axes).tolist() in ([-1], [x.ndim - 1]) else None
    return None if layer.reduction_axes is not None else _dividing(layer, channels)


def _dividing(layer: Any, channels: int) -> int | None:
    count, size = layer.num_groups, layer.group_size
    if count is None:
        return channels // size if size and size > 0 and channels % size == 0 else None
    return count if count > 0 and channels % count == 0 and size in (None, channels // count) else None


def normalize(
    layer: Any,
    x: jax.Array,
    groups: int,
    scale: jax.Array | None,
    bias: jax.Array | None,
    residual: jax.Array | None,
) -> jax.Array:
    result_type = canonicalize_dtype(x, scale, bias, dtype=layer.dtype)
    with open_unless_activated(layer, residual):
        y = group_norm(
            x.astype(jnp.promote_types(x.dtype, result_type)),
            scale,
            bias,
            groups=groups,
            eps=layer.epsilon,
            residual=residual,
            activation=layer.activation,
            alpha=layer.alpha,
        )
    return y.astype(result_type)
