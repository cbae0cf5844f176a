"""Group normalisation with an activation."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.options import current_options
from .._fusion.chain import Chain, Operands
from .._fusion.norms import GroupNorm, Vectors
from .._fusion.strategies import run_chain
from .._passes.base import accumulator_type
from .._primitive.sharding import reshard_like
from . import arguments
from .arguments import ActivationLike
from .norm_arguments import checked_eps


def _per_sample(name: str, value: Any, default: float, x: Array) -> Array:
    """(1, C) or (N, C), for channels-last x."""
    samples, channels, dtype = x.shape[0], x.shape[-1], accumulator_type(x.dtype)
    if value is None:
        return jnp.full((1, channels), default, dtype)
    value = arguments.array(name, value)
    if value.shape not in ((channels,), (1, channels), (samples, channels)):
        raise ValueError(
            f"{name} must have shape {(channels,)}, one value per channel, or {(samples, channels)}, one per "
            f"sample and channel; got {value.shape}"
        )
    return jnp.atleast_2d(value).astype(dtype)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    groups: int,
    eps: float = 1e-5,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    alpha: float | None = None,
    channels_first: bool = False,
    implementation: str | None = None,
) -> Array:
    """`activation((x - mean) / sqrt(var + eps) * scale + bias + residual)`, of x's shape and type.

    The mean and the biased variance are taken for each sample, over the pixels and a group of channels.

    Args:
        x: (N, *spatial, C), or (N, C, *spatial) channels first, with at least one spatial dimension.
        scale: (C,), or (N, C) for a modulation by time step or class; 1 if left out.
        bias: (C,) or (N, C); 0 if left out.
        groups: how many groups of adjacent channels there are. C makes it instance norm.
        eps: added to the variance.
        residual: an array of x's shape, added before the activation.
        activation: a name or a function, as for `conv`.
        alpha: leaky ReLU's slope or ELU's scale.
        channels_first: the channels are axis 1.
        implementation: None for the fastest, or "cuda" or "xla".
    """
    x = arguments.array("x", x)
    dtype, axis = arguments.float_type("x", x), 1 if channels_first else -1
    if x.ndim < 3:
        raise ValueError(
            f"x must have at least 3 dimensions: a batch, space and channels; got shape {x.shape}"
        )
    groups = arguments.integer("groups", groups, 1)
    if x.shape[axis] % groups:
        order = "first" if channels_first else "last"
        raise ValueError(
            f"groups must divide x's {x.shape[axis]} channels (read as channels {order}), got {groups}"
        )
    residual = arguments.shaped("residual", residual, x.shape, "x's")
    if residual is not None:
        residual = jnp.moveaxis(residual.astype(dtype), axis, -1)
    x = jnp.moveaxis(x.astype(dtype), axis, -1)
    vectors = Vectors(_per_sample("scale", scale, 1, x), _per_sample("bias", bias, 0, x))
    fused, after = arguments.activation(activation, alpha)
    chain = Chain(current_options(implementation), norm=GroupNorm(groups, checked_eps(eps)), activation=fused)
    y = run_chain(chain, Operands([x], norm=vectors, residual=residual)).y
    return after(jnp.moveaxis(reshard_like(y, x), -1, axis))
