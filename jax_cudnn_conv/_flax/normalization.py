"""What Flax's `BatchNorm` computes, alone or after a convolution, as calls to this package's operations."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype
from jax import lax

from .._api.batch_norm import batch_norm_with_count
from .._api.conv_batch_norm import conv_batch_norm_with_count
from .._fusion.chain import open_ends
from . import convolution
from .epilogue import unfused_epilogue

# A batch's mean, biased variance and count of values, for each feature. Inference has no count.
Statistics = tuple[jax.Array, jax.Array, Any]


@dataclass(frozen=True)
class NormCall:
    """The operands of one call of a `BatchNorm` layer. `mean` and `var` are given in inference only."""

    scale: jax.Array | None
    bias: jax.Array | None
    mean: jax.Array | None
    var: jax.Array | None
    mask: jax.Array | None
    residual: jax.Array | None
    axis_name: Any


def feature_axes(axis: Any, rank: int) -> tuple[int, ...]:
    axes = np.atleast_1d(axis).tolist()
    if not all(isinstance(item, int) and -rank <= item < rank for item in axes):
        raise ValueError(f"axis must be one or more of the input's {rank} axes, got {axis!r}")
    return tuple(sorted({item % rank for item in axes}))


def open_unless_activated(layer: Any, residual: jax.Array | None) -> contextlib.AbstractContextManager[Any]:
    """A norm that is used as Flax's is, leaves XLA free to join it with the activation that comes next."""
    return open_ends(True) if layer.activation is None and residual is None else contextlib.nullcontext()


def normalize(layer: Any, x: jax.Array, call: NormCall) -> tuple[jax.Array, Statistics]:
    """A `BatchNorm` layer's output, in Flax's type, and the statistics that it used."""
    result_type = canonicalize_dtype(x, call.scale, call.bias, dtype=layer.dtype)
    # Flax rounds once, at the end, so neither the input nor the output may pass through a narrower type.
    input_type = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.float32
    x = x.astype(jnp.promote_types(input_type, result_type))
    if call.residual is not None and call.residual.shape != x.shape:
        raise ValueError(f"residual must have the output's shape {x.shape}, got {call.residual.shape}")
    axes = feature_axes(layer.axis, x.ndim)
    keywords = _keywords(layer, call)
    with open_unless_activated(layer, call.residual):
        if x.ndim > 1 and axes in ((x.ndim - 1,), (1,)) and not jnp.iscomplexobj(x):
            y, mean, var, count = batch_norm_with_count(x, channels_first=axes != (x.ndim - 1,), **keywords)
        else:
            y, mean, var, count = _normalize_any_axes(x, axes, keywords)
    return y.astype(result_type), (mean, var, count)


def is_per_channel(layer: Any, x: jax.Array) -> bool:
    return feature_axes(layer.axis, x.ndim) == (x.ndim - 1,)


def convolve_and_normalize(
    layer: Any, inputs: jax.Array, kernel: jax.Array, call: NormCall
) -> tuple[jax.Array, Statistics]:
    """A `ConvBatchNorm` layer in one piece. The operation casts `kernel` to the type of `inputs`."""
    if canonicalize_dtype(inputs, call.scale, call.bias, dtype=layer.dtype) != inputs.dtype:
        # The norm's variables widen the result, which one operation of one type cannot do.
        return normalize(
            layer, convolution.convolve(layer, inputs, kernel.astype(inputs.dtype), None, None), call
        )
    x, conv_keywords = convolution.conv_arguments(layer, inputs)
    keywords = _keywords(layer, call)
    batch = inputs.shape[: 1 - x.ndim]
    if len(batch) != 1:
        for name in ("mask", "residual"):
            keywords[name] = _merge_broadcast_batch(name, keywords[name], batch, x.ndim - 2)
    y, mean, var, count = conv_batch_norm_with_count(x, kernel, **conv_keywords, **keywords)
    return convolution.split_batch(y, inputs), (mean, var, count)


def running_averages(
    layer: Any, old_mean: jax.Array, old_var: jax.Array, batch: Statistics, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """The new running mean and variance, from statistics rounded to `dtype` as Flax's are."""
    mean, var, count = batch
    if layer.unbiased_running_var:
        var = var * (count / jnp.maximum(count - 1, 1))

    def blend(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(count > 0, layer.momentum * old + (1 - layer.momentum) * new, old)

    return blend(old_mean, mean.astype(dtype)), blend(old_var, var.astype(jnp.finfo(dtype).dtype))


def _keywords(layer: Any, call: NormCall) -> dict[str, Any]:
    keywords = {
        "scale": call.scale,
        "bias": call.bias,
        "mean": call.mean,
        "var": call.var,
        "eps": layer.epsilon,
        "residual": call.residual,
        "activation": layer.activation,
        "alpha": layer.alpha,
        "inplace": layer.inplace,
        "mask": None,
        "axis_name": None,
        "axis_index_groups": None,
    }
    if call.mean is None and call.mask is not None:
        keywords["mask"] = jnp.asarray(call.mask, bool)
    if call.mean is None and call.axis_name is not None:
        keywords |= {"axis_name": call.axis_name, "axis_index_groups": layer.axis_index_groups}
    return keywords


def _merge_broadcast_batch(
    name: str, array: jax.Array | None, batch: tuple[int, ...], rank: int
) -> jax.Array | None:
    if array is None:
        return None
    tail = ((1,) * (rank + 1) + array.shape)[-rank - 1 :]
    if name == "residual" and array.shape != batch + tail:
        raise ValueError(f"residual must have the output's batch dimensions {batch}, got shape {array.shape}")
    return convolution.merge_batch(jnp.broadcast_to(array, batch + tail), rank)


def _normalize_any_axes(x: jax.Array, axes: tuple[int, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Batch norm with the feature axes moved to the end and merged into one."""
    features = tuple(x.shape[axis] for axis in axes)
    others = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    last = tuple(range(len(others), x.ndim))

    def fold(array: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(jnp.broadcast_to(array, x.shape), axes, last)
        return moved.reshape(*(others or (1,)), math.prod(features))

    folded = {name: keywords[name] for name in ("mask", "residual")}
    flat = {name: keywords[name] for name in ("scale", "bias", "mean", "var")}
    operation: Callable = _complex_batch_norm if jnp.iscomplexobj(x) else batch_norm_with_count
    y, *statistics = operation(
        fold(x), **keywords | jax.tree.map(fold, folded) | jax.tree.map(jnp.ravel, flat)
    )
    statistics = jax.tree.map(lambda vector: vector.reshape(features), statistics)
    return jnp.moveaxis(y.reshape(others + features), last, axes), *statistics


def _complex_batch_norm(x: jax.Array, **keywords: Any) -> tuple[Any, ...]:
    """Flax takes complex input, whose variance is that of the distance from the mean."""
    if keywords["inplace"]:
        raise ValueError(f"inplace=True needs real input, got {x.dtype}")

    def total(values: jax.Array) -> jax.Array:
        local = values.sum(range(x.ndim - 1), where=keywords["mask"])
        if keywords["axis_name"] is None:
            return local
        return lax.psum(local, keywords["axis_name"], axis_index_groups=keywords["axis_index_groups"])

    mean, var, count = keywords["mean"], keywords["var"], None
    if mean is None:
        count = total(jnp.ones_like(x.real))
        mean = total(x) / jnp.maximum(count, 1)
        var = total(((x - mean) * (x - mean).conj()).real) / jnp.maximum(count, 1)
    y = (x - mean) * lax.rsqrt(var + keywords["eps"])
    y = y if keywords["scale"] is None else y * keywords["scale"]
    y = y if keywords["bias"] is None else y + keywords["bias"]
    return (
        unfused_epilogue(y, keywords["residual"], keywords["activation"], keywords["alpha"]),
        mean,
        var,
        count,
    )
