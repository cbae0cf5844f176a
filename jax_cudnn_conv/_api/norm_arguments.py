"""Checks of batch norm's arguments, shared with conv_batch_norm."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._base.options import Options
from .._fusion.chain import Chain
from .._fusion.norms import BatchNorm, Vectors
from .._passes.activations import IDENTITY
from .._passes.base import accumulator_type
from .._passes.geometry import Shape
from .._primitive.collectives import Peers
from . import arguments

_LEAST_SCALE = 1e-30  # Keeps the division by scale finite when eps is 0.


def _peers(axis_name: Any, groups: Any) -> Peers | None:
    if isinstance(axis_name, list):
        axis_name = tuple(axis_name)
    if axis_name is None or axis_name == ():
        if groups is not None:
            raise ValueError(f"axis_index_groups={groups!r} needs an axis_name")
        return None
    if groups is None:
        return Peers(axis_name)
    return Peers(
        axis_name, tuple(arguments.full_shape("each of axis_index_groups", group) for group in groups)
    )


def checked_eps(eps: Any) -> float:
    eps = arguments.number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    return eps


def floored_scale(scale: Array, eps: float) -> Array:
    """The scale with its sign, and at least eps in magnitude. Its gradient is untouched, so 0 can learn."""
    floor = max(eps, _LEAST_SCALE)
    lifted = jnp.where(scale < 0, -floor, floor) + (scale - lax.stop_gradient(scale))
    return jnp.where(jnp.abs(scale) < floor, lifted, scale)


def checked_norm(
    *,
    eps: Any,
    activation: Any,
    alpha: Any,
    inplace: bool,
    has_residual: bool,
    is_given: bool,
    axis_name: Any,
    axis_index_groups: Any,
    options: Options,
) -> tuple[Chain, Callable[[Array], Array]]:
    """A chain of the norm, and the activation to apply afterwards if it cannot be fused."""
    eps = checked_eps(eps)
    fused, after = arguments.activation(activation, alpha)
    if inplace and (after is not IDENTITY or not fused.invertible):
        raise ValueError(
            "inplace=True needs an activation that can be inverted: none, or 'leaky_relu' or 'elu' with "
            f"alpha > 0; got activation={activation!r} and alpha={alpha!r}"
        )
    if inplace and has_residual:
        raise ValueError("inplace=True takes no residual: add it afterwards, or use inplace=False")
    norm = BatchNorm(eps, not is_given, bool(inplace), _peers(axis_name, axis_index_groups))
    return Chain(options, norm=norm, activation=fused), after


def checked_vectors(channels: int, dtype: Any, scale: Any, bias: Any, mean: Any, var: Any) -> Vectors:
    if (mean is None) != (var is None):
        given, missing = ("var", "mean") if mean is None else ("mean", "var")
        raise ValueError(f"{given} was given without {missing}: give both, or neither to compute them")

    def vector(name: str, value: Any, default: float | None = None) -> Any:
        if value is None and default is not None:
            return jnp.full(channels, default, accumulator_type(dtype))
        value = arguments.shaped(name, value, (channels,), "one value per channel")
        return None if value is None else value.astype(accumulator_type(dtype))

    return Vectors(
        vector("scale", scale, 1), vector("bias", bias, 0), vector("mean", mean), vector("var", var)
    )


def checked_mask(mask: Any, shape: Shape, channel_axis: int) -> Array | None:
    """The mask with the given shape, except that it may keep one channel for all."""
    if mask is None:
        return None
    mask = arguments.array("mask", mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    padded = (1,) * (len(shape) - mask.ndim) + mask.shape
    if mask.ndim > len(shape) or any(got not in (1, size) for got, size in zip(padded, shape)):
        raise ValueError(f"mask must broadcast to shape {shape}, got {mask.shape}")
    target = list(shape)
    target[channel_axis] = padded[channel_axis]
    return jnp.broadcast_to(mask, target)
